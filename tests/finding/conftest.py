from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from runcontrol import Client
from runcontrol_server.testing import Server
from tests.auth.support import SCRIPTED, token_of, write_callers
from tests.harness import new_id

CALLERS = {
    "olga": {"tenant": "acme"},
    "otto": {"tenant": "acme"},
    "auditor": {"tenant": "acme", "read_only": True},
    "alice": {"tenant": "acme", "user_id": "alice"},
    "rival": {"tenant": "other"},
}


@pytest.fixture(scope="package")
def servers(new_ledger, tmp_path_factory):
    """Two replicas where the ledger allows it."""
    callers, db = write_callers(tmp_path_factory.mktemp("finding") / "callers.toml", **CALLERS), new_ledger()
    arguments = SCRIPTED, "--auth-file", callers, "--user-setting", "tone"
    with ExitStack() as stack:
        yield [
            stack.enter_context(Server(*arguments, db=db)) for _ in range(1 + db.startswith("postgresql:"))
        ]


@pytest.fixture(scope="package")
def callers(servers):
    """A client for each. Olga has the first replica, and the others the last."""
    with ExitStack() as stack:
        yield SimpleNamespace(
            **{
                name: stack.enter_context(Client(servers[-(name != "olga")].address, token=token_of(name)))
                for name in CALLERS
            }
        )


@pytest.fixture
def olga(callers):
    return callers.olga


@pytest.fixture
def otto(callers):
    return callers.otto


@pytest.fixture
def user():
    """Tests share their servers, so each keeps to the sessions of a user of its own."""
    return new_id()
