import httpx
import pytest

from runcontrol_server.testing import Server
from tests.adk_rest.support import APPS, Conversation, obey
from tests.harness import Api, new_id
from tests.providers import StandIn


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """These tests share a server."""
    item.add_marker(pytest.mark.xdist_group("adk_rest"))


@pytest.fixture(scope="package")
def stand_in():
    with StandIn(obey) as stand_in:
        yield stand_in


@pytest.fixture(scope="package")
def server(stand_in):
    with Server(APPS, "--http", "127.0.0.1:0", env=stand_in.env()) as server:
        yield server


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.http, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def api(server):
    return Api(server.address, "shop")


@pytest.fixture
def shop(http):
    return Conversation(http, "shop", new_id(), "s").create()
