"""Authentication and tenants."""

import time
from functools import partial
from types import SimpleNamespace

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.auth.support import replace, token_of, write_callers
from tests.auth.test_jwt import CHECKS, SERVICES, key_set, mint
from tests.harness import Api, eventually, new_id, refused
from tests.live.support import TARGETS, Call

CALLERS = {
    "backend": {"tenant": "acme"},
    "auditor": {"tenant": "acme", "read_only": True},
    "alice": {"tenant": "acme", "user_id": "alice"},
    "bob": {"tenant": "acme", "user_id": "bob"},
    "rival": {"tenant": "other"},
    "capped": {"tenant": "capped"},
}


@pytest.fixture(scope="module")
def bearer(serve_agents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("auth")
    callers, keys = (
        write_callers(folder / "callers.toml", **CALLERS),
        replace(folder / "keys", key_set("rsa")),
    )
    options = "--auth-file", callers, "--jwks", keys, *CHECKS, *SERVICES, "--max-tenant-runs", "2"
    server = serve_agents(*TARGETS, *options)

    def bearer(token):
        api, metadata = Api(server.address, "agent"), [("authorization", f"Bearer {token}")]
        api.stub = SimpleNamespace(
            **{method: partial(call, metadata=metadata) for method, call in vars(api.stub).items()}
        )
        return api

    return bearer


@pytest.fixture
def caller(bearer):
    return lambda name: bearer(token_of(name))


def test_a_call_needs_a_caller_that_may_write(caller, session):
    assert Call(caller("nobody"), session).refusal().reason == "UNAUTHENTICATED"
    assert Call(caller("auditor"), session).refusal().reason == "PERMISSION_DENIED"
    assert Call(caller("alice"), session, user_id="bob").refusal().reason == "PERMISSION_DENIED"
    assert Call(caller("alice"), session, settings={"model": "dear"}).refusal().reason == "PERMISSION_DENIED"


@pytest.mark.parametrize(("name", "untrusted"), [("backend", False), ("alice", True)])
def test_an_agent_knows_that_an_end_users_input_is_untrusted(caller, session, name, untrusted):
    with Call(caller(name), session) as call:
        assert call.look()["untrusted"] == [untrusted, untrusted]
        call.hang_up()


def test_others_can_neither_see_nor_disturb_a_call(caller, session):
    with Call(caller("alice"), session) as call:
        assert call.exchange(["say", "Private"]).user_id == "alice"
        assert Call(caller("bob"), session).refusal().reason == "SESSION_NOT_FOUND"
        for name in "bob", "rival":
            assert refused(caller(name).Cancel, session_id=session).reason == "SESSION_NOT_FOUND"
            assert refused(caller(name).DeleteSession, session_id=session).reason == "SESSION_NOT_FOUND"
        with Call(caller("rival"), session) as namesake:
            assert namesake.look()["history"] == []
        assert not call.look()["reconnected"]
        call.hang_up()


def test_a_call_ends_when_its_credential_expires(bearer, session):
    # A token is good for 30 s past its time, since clocks differ.
    with Call(bearer(mint(exp=time.time() - 27)), session) as call:
        call.hanging()
        assert call.refusal().reason == "UNAUTHENTICATED"
    api = bearer(mint())
    eventually(lambda: not api.session(session).live)
    assert api.ListRuns(session_id=session).runs[0].stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_a_call_counts_as_one_run_of_its_tenant_even_while_it_is_silent(caller):
    api, session = caller("capped"), new_id()
    with Call(api, session) as first, Call(api, new_id()) as second:
        assert Call(api, new_id()).refusal().reason == "TENANT_FULL"
        with Call(caller("rival"), new_id()) as other:
            other.look()
        second.hanging()
        first.hanging()
        api.Cancel(session_id=session)
        first.until("run_ended")
        assert first.look()["reconnected"]

        waiting = api.start(new_id(), "Hello")
        assert waiting.until("run_accepted").run_accepted.queued
        first.hang_up()
        assert waiting.finish().status == pb.RUN_STATUS_COMPLETED
