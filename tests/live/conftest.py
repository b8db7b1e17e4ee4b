import pytest

from runcontrol_server.testing import Server
from tests.harness import Api
from tests.live.support import TARGETS


@pytest.fixture(scope="package")
def server():
    with Server(*TARGETS, "--http", "127.0.0.1:0") as server:
        yield server


@pytest.fixture(scope="package")
def api(server):
    return Api(server.address, "agent")
