import pytest

from tests.acts import UNRULY
from tests.agents.scripted import script
from tests.core.conftest import SCRIPTED, custom
from tests.harness import Api, eventually, new_id


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(SCRIPTED, UNRULY)


@pytest.fixture(scope="module")
def api(server):
    return Api(server.address, "agent")


def waiting_run(api, file, session=None, **fields):
    """A run that ends well once the file exists. The id of its worker is `worker`."""
    stream = api.start(
        session or new_id(), script(["pid"], ["wait_for", str(file)], ["say", "unharmed"]), **fields
    )
    stream.worker = int(stream.until("custom").custom.value_json)
    return stream


def wait_until_free(api, worker, file):
    """Runs get the worker that was used last, so each other one is kept busy until a run gets this one."""
    streams = []

    def takes_a_run():
        streams.append(waiting_run(api, file))
        return streams[-1].worker == worker

    eventually(takes_a_run)
    file.touch()
    for stream in streams:
        stream.until("run_ended")


def worker_of_next_run(api, session=None):
    return custom(api.run(session or new_id(), script(["pid"])), "pid")[0]
