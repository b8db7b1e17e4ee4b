import pytest

from tests.agents.scripted import script
from tests.harness import AGENTS, Postgres
from tests.relay import Relay
from tests.robustness.cluster import Database, replicas

AGENT = f"{AGENTS / 'scripted.py'}:agent"
TALK = script(["say", "word ", 100_000, 0.002])


def talking(api, session, text=TALK, **fields):
    stream = api.start(session, text, **fields)
    stream.until("text_delta")
    return stream


def worker_of(stream):
    """For a script that begins with the step "pid"."""
    return int(stream.of("custom")[0].value_json)


@pytest.fixture(scope="module")
def database():
    """On a PostgreSQL of the module's own, since some tests crash it."""
    postgres = Postgres()
    yield Database(postgres)
    postgres.close()


@pytest.fixture(scope="module")
def pair(database):
    with replicas(2, AGENT, db=database.url) as both:
        yield both


@pytest.fixture
def here(pair):
    return pair[0].api


@pytest.fixture
def there(pair):
    return pair[1].api


@pytest.fixture
def relayed(database):
    """Another replica, and the relay through which it reaches the database."""
    direct = f"127.0.0.1:{database.postgres.port}"
    with (
        Relay(direct) as relay,
        replicas(1, AGENT, db=database.url.replace(direct, relay.address)) as (replica,),
    ):
        yield replica, relay
