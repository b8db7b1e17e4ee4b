import multiprocessing
from contextlib import closing
from itertools import count

import grpc
import pytest

from runcontrol.v1.run_control_pb2_grpc import RunControlStub
from runcontrol_server.testing import Server
from tests.auth.support import token_of, write_callers
from tests.harness import Api
from tests.importing import unhosted
from tests.importing.model import reply
from tests.importing.stores import HERE
from tests.ledger.commands import ledger_command
from tests.providers import StandIn

_TENANTS = [f"tenant{number}" for number in range(64)]
_numbers = count()


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """These tests share a server, and ADK's process."""
    item.add_marker(pytest.mark.xdist_group("importing"))


@pytest.fixture(scope="session")
def provider():
    with StandIn() as stand_in, stand_in.script(reply, refusals_expected=True) as script:
        script.env = stand_in.env()
        yield script


@pytest.fixture(scope="session")
def adk(provider):
    """Calls a function of `unhosted`."""
    with multiprocessing.get_context("spawn").Pool(1, unhosted.prepare, [provider.env]) as pool:
        yield lambda *arguments: pool.apply(unhosted.call, arguments)


@pytest.fixture(scope="session")
def shop_server(provider, tmp_path_factory):
    callers = {name: {"tenant": name} for name in _TENANTS}
    auth = write_callers(tmp_path_factory.mktemp("auth") / "callers.toml", **callers)
    with Server(HERE / "apps", "--auth-file", auth, "--http", "127.0.0.1:0", env=provider.env) as server:
        yield server


class _Token(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, name):
        self._metadata = [("authorization", f"Bearer {token_of(name)}")]

    def intercept_unary_unary(self, proceed, details, request):
        return proceed(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_unary_unary


class Tenant(Api):
    def __init__(self, server, name):
        super().__init__(server.address, "shop")
        self.stub = RunControlStub(grpc.intercept_channel(self.channel, _Token(name)))
        self.server, self.name = server, name

    def attempt(self, uri, *options):
        return ledger_command("import-adk", uri, "--db", self.server.db, "--tenant", self.name, *options)

    def take(self, uri, *options, status=0):
        """Imports into the ledger of the running server, and gives what the command says."""
        result = self.attempt(uri, *options)
        assert result.exit_code == status, result.output
        return result.stdout

    def runs(self, session_id):
        """Oldest first."""
        return list(self.ListRuns(session_id=session_id, page_size=1000, include_rewound=True).runs)[::-1]


@pytest.fixture
def tenant(shop_server):
    tenant = Tenant(shop_server, _TENANTS[next(_numbers)])
    with closing(tenant.channel):
        yield tenant
