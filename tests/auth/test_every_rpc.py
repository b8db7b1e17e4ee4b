"""Walks the service's descriptor, so that a new RPC cannot be left open."""

from contextlib import closing, suppress
from types import SimpleNamespace

import httpx
import pytest
from google.protobuf.message_factory import GetMessageClass

from runcontrol import Client, errors
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, SERVICE, Denied, OverConnect, OverGrpc, token_of, write_callers
from tests.harness import new_id

# Any other RPC is taken to change something.
READS = {
    "Watch",
    "WatchEndings",
    "GetRun",
    "ListRuns",
    "ListMessages",
    "GetSession",
    "ListSessions",
    "ReadBlob",
    "ListFiles",
    "ReadFile",
    "ListFileChanges",
    "ListAgents",
    "SearchSessions",
    "ListInbox",
    "GetCaller",
}
# These make the session if there is none.
MAKERS = {"StartRun", "ExecuteRun", "CreateSession"}
CALLERS = {
    "backend": {"tenant": "acme"},
    "auditor": {"tenant": "acme", "read_only": True},
    "alice": {"tenant": "acme", "user_id": "alice"},
    "bob": {"tenant": "acme", "user_id": "bob"},
    "rival": {"tenant": "other"},
    "rivals_alice": {"tenant": "other", "user_id": "alice"},
    "tenantless": {},
}
# Connect cannot carry LiveRun, so tests/live/test_callers.py makes these checks for it.
METHODS = [method for method in SERVICE.methods if method.name != "LiveRun"]
every_rpc = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)


@pytest.fixture(scope="module", params=[OverGrpc, OverConnect])
def edge_type(request):
    return request.param


@pytest.fixture(scope="module")
def server(serve_agents, tmp_path_factory, edge_type):
    """Each edge has its own, since the bad tokens of both would pass the limit on failed sign-ins."""
    callers = write_callers(tmp_path_factory.mktemp(edge_type.__name__) / "callers.toml", **CALLERS)
    return serve_agents(SCRIPTED, "--auth-file", callers, "--http", "0")


@pytest.fixture(scope="module")
def edge(edge_type, server):
    with closing(edge_type(server)) as edge:
        yield edge


@pytest.fixture(scope="module")
def backend(server):
    with Client(server.address, token=token_of("backend")) as client:
        yield client


@pytest.fixture
def target(backend):
    """A session of Alice's, with an ended run, an artifact and an active run."""
    session_id = new_id()
    ended = backend.run(script(["save", "note", "private"]), session_id=session_id, user_id="alice")
    # A test may delete the session.
    with suppress(errors.NotFound), backend.stream(script(["hang"]), session_id=session_id):
        before = backend.get_session(session_id)
        yield SimpleNamespace(
            session_id=session_id, run_id=ended.run_id, blob_id=before.artifacts[0].blob_id, before=before
        )


def request_for(method, target, session_id=None):
    """A valid request that names as much of the target as it can."""
    session_id = session_id or target.session_id
    start = api.StartRunRequest(session_id=session_id, input=pb.Input(text="hi"), on_busy=api.ON_BUSY_CANCEL)
    if method.name in ("StartRun", "ExecuteRun"):
        return start if method.name == "StartRun" else api.ExecuteRunRequest(start=start)
    values = {"session_id": session_id, "blob_id": target.blob_id, "before_run_id": target.run_id}
    values |= {"path": "note", "query": "private", "title": "taken", "all": True}
    if method.name != "Cancel":
        values["run_id"] = target.run_id
    known = method.input_type.fields_by_name
    return GetMessageClass(method.input_type)(
        **{name: value for name, value in values.items() if name in known}
    )


def outcome(edge, method, request, caller):
    try:
        return edge.call(method, request, f"Bearer {token_of(caller)}")
    except Denied as denied:
        # This server has no workspaces, so that is as far as a caller who is let in can get.
        return None if "has no file" in denied.message else denied


@every_rpc
def test_an_rpc_needs_a_known_token(edge, backend, target, method):
    token = token_of("backend")
    for header in "", "Bearer", f"Bearer {token}x", f"Bearer {token[:-1]}", f"Basic {token}", token:
        with pytest.raises(Denied) as denied:
            edge.call(method, request_for(method, target), header)
        assert denied.value.code == "UNAUTHENTICATED"
    assert backend.get_session(target.session_id) == target.before


@every_rpc
def test_a_read_only_caller_can_read_and_change_nothing(edge, backend, target, method):
    answer = outcome(edge, method, request_for(method, target), "auditor")
    if method.name in READS:
        assert not isinstance(answer, Denied)
    else:
        assert answer.code == "PERMISSION_DENIED"
    assert backend.get_session(target.session_id) == target.before


@every_rpc
def test_a_user_reaches_their_own_session(edge, target, method):
    session_id = new_id() if method.name == "CreateSession" else None
    assert not isinstance(outcome(edge, method, request_for(method, target, session_id), "alice"), Denied)


@every_rpc
def test_the_session_of_another_looks_like_one_that_does_not_exist(edge, backend, target, method):
    for caller in "bob", "rival", "rivals_alice", "tenantless":
        unused = new_id()
        answer = outcome(edge, method, request_for(method, target), caller)
        if method.name in MAKERS and caller in ("bob", "rivals_alice"):
            # An id is unique in its tenant, and `rival` has just taken this one in the other.
            assert answer.code == ("ALREADY_EXISTS" if method.name == "CreateSession" else "NOT_FOUND")
        elif isinstance(answer, Denied):
            absent = outcome(edge, method, request_for(method, target, unused), caller)
            assert answer.code == absent.code == "NOT_FOUND"
            assert answer.message == absent.message.replace(unused, target.session_id)
        else:
            assert method.name in MAKERS or "session_id" not in method.input_type.fields_by_name
            assert target.run_id not in str(answer)
            assert method.name in MAKERS or target.session_id not in str(answer)
    assert backend.get_session(target.session_id) == target.before


def test_health_over_http_is_open(server):
    assert httpx.get(f"{server.http}/healthz", trust_env=False).text == "SERVING"


def over_agui(server, target, caller, text):
    """With no `text`, it asks for the thread as it stands."""
    messages = [{"id": new_id(), "role": "user", "content": text}] if text else []
    body = {
        "threadId": target.session_id,
        "runId": new_id(),
        "messages": messages,
        "tools": [],
        "context": [],
    }
    headers = {"authorization": f"Bearer {token_of(caller)}"} if caller else {}
    return httpx.post(f"{server.http}/agui/agent", json=body, headers=headers, trust_env=False, timeout=60)


def test_ag_ui_makes_the_same_checks(server, backend):
    target = backend.run("private words", user_id="alice")
    before = backend.get_session(target.session_id)
    for caller, status in (None, 401), ("unknown", 401), ("auditor", 403), ("bob", 404), ("rival", 200):
        for text in "", "hi":
            answer = over_agui(server, target, caller, text)
            assert answer.status_code == status or (not text and answer.status_code == 200 and status != 401)
            assert ("private words" in answer.text) == (caller == "auditor" and not text)
    assert backend.get_session(target.session_id) == before
    assert "private words" in over_agui(server, target, "alice", "").text
    assert "echo: again" in over_agui(server, target, "alice", "again").text
