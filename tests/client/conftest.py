import subprocess

import pytest
from anyio.from_thread import start_blocking_portal

from runcontrol import AsyncClient, Client
from runcontrol_server.testing import Server
from tests.client.support import BOOKING, COMMAND, Bridged, Gate, environment, targets
from tests.relay import Relay


@pytest.fixture(scope="package")
def server():
    with Server(*targets(), BOOKING, "--heartbeat", "0.05") as server:
        yield server


@pytest.fixture(scope="package")
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, portal):
    """Makes clients. A test that uses it runs with Client, and again with AsyncClient."""
    clients = []

    def connect(*arguments, **options):
        if request.param == "blocking":
            clients.append(Client(*arguments, **options))
        else:
            clients.append(Bridged(AsyncClient(*arguments, **options), portal))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect, server):
    return connect(server.address)


@pytest.fixture(scope="package")
def control(server):
    """A second party, which sets things up and looks at what happened."""
    with Client(server.address) as client:
        yield client


@pytest.fixture
def relay(server):
    with Relay(server.address) as relay:
        yield relay


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def cli(server):
    """Runs the installed command against the server, and checks its exit code."""

    def cli(*arguments, code=0, input="", **variables):
        done = subprocess.run(
            [COMMAND, *map(str, arguments)],
            input=input,
            capture_output=True,
            text=True,
            env=environment(server, **variables),
        )
        assert done.returncode == code, done.stderr
        return done

    return cli
