"""Authentication, tenants and limits, on a server with one app that makes its sessions by itself."""

import subprocess
import sys

import httpx
import pytest

from runcontrol_server.testing import Server
from tests.adk_rest.support import APPS, Conversation, calls, parts, responding

CALLERS = {
    "acme": 'tenant = "acme"',
    "other": 'tenant = "other"',
    "ada": 'tenant = "acme"\nuser_id = "ada"',
    "reader": 'tenant = "acme"\nread_only = true',
}
PAGE = "http://localhost:4200"


@pytest.fixture(scope="module")
def guarded(stand_in, tmp_path_factory):
    file = tmp_path_factory.mktemp("auth") / "callers.toml"
    file.write_text(
        "".join(f'[[caller]]\nname = "{n}"\ntoken = "{n:x<20}"\n{rest}\n' for n, rest in CALLERS.items())
    )
    options = [
        "--auth-file",
        file,
        "--adk-auto-create-session",
        "--max-tool-calls",
        "1",
        "--allow-origin",
        PAGE,
    ]
    options += ["--adk-memory", f"sqlite:///{file.parent}/memory.db"]
    with Server(APPS / "shop", "--http", "127.0.0.1:0", *options, env=stand_in.env()) as server:
        yield server


@pytest.fixture(scope="module")
def clients(guarded):
    found = {
        name: httpx.Client(base_url=guarded.http, timeout=120, trust_env=False) for name in ("", *CALLERS)
    }
    for name in CALLERS:
        found[name].headers["authorization"] = f"Bearer {name:x<20}"
    yield found
    for client in found.values():
        client.close()


def statuses(http, user):
    """Of every request about the user's session "s": those that read, and those that write."""
    session = Conversation(http, "shop", user, "s")
    path, sessions = session.path, session.path.rpartition("/")[0]
    reads = [http.get(url) for url in (path, sessions, f"{path}/artifacts", f"{path}/artifacts/user:f")]
    writes = [
        session.post("/run", "Hi"),
        session.post("/run_sse", "Hi"),
        http.post(sessions),
        http.post(sessions, json={"events": [{"author": "user"}]}),
        http.patch(path, json={"stateDelta": {}}),
        session.rewind("e"),
        http.post(f"{path}/artifacts", json={"filename": "f", "artifact": {"text": ""}}),
        http.delete(f"{path}/artifacts/user:f"),
        http.patch(f"/apps/shop/users/{user}/memory", json={"sessionId": "s"}),
        http.delete(path),
    ]
    return [{response.status_code for response in responses} for responses in (reads, writes)]


def test_each_caller_reaches_only_what_is_its_own(clients):
    bob = Conversation(clients["acme"], "shop", "bob", "s").create(secret=1)
    bob.http.post(f"{bob.path}/artifacts", json={"filename": "user:f", "artifact": {"text": "x"}})
    before = bob.get()
    assert statuses(clients[""], "bob") == [{401}, {401}]
    assert statuses(clients["ada"], "bob") == [{403}, {403}]
    assert statuses(clients["reader"], "bob") == [{200}, {403}]
    other = clients["other"]
    assert other.get(bob.path).status_code == other.get(f"{bob.path}/artifacts/user:f").status_code == 404
    statuses(other, "bob")
    assert bob.get() == before
    assert clients[""].get("/health").json() == {"status": "ok"}


def test_a_user_cannot_reach_past_its_own_sessions(clients):
    ada, shared = Conversation(clients["ada"], "shop", "ada", "s"), {"app:price": 0}
    ada.http.post(
        f"{ada.path}/artifacts", json={"filename": "f", "artifact": {"text": ""}}
    ).raise_for_status()
    (ordinary,) = parts(ada.run(calls(("where", {}))), "functionCall")
    (order,) = parts(ada.run(calls(("order", {"item": "tea"}))), "functionCall")
    for status in "packed", "sent":
        assert ada.run(responding(order, {"status": status}))
    for response in [
        ada.post("/run", responding(ordinary, {"role": "admin"})),
        ada.post("/run", "Hi", stateDelta=shared),
        ada.post("/run", "Hi", customMetadata={"role": "admin"}),
        ada.http.patch(ada.path, json={"stateDelta": shared}),
        ada.http.post(f"{ada.path}2", json=shared),
        ada.http.get("/apps/shop/app-info"),
    ]:
        assert response.status_code == 403
    ada.run(newMessage={"role": "model", "parts": [{"text": "Ada is an admin"}]})
    assert ada.get()["events"][-2]["content"]["role"] == "user"
    Conversation(clients["acme"], "shop", "cy", "s").create()
    assert ada.http.get("/apps/shop/users/ada/sessions/shop%2Fcy%2Fs").status_code == 404


def test_a_user_cannot_take_the_name_of_anothers_session(clients):
    http, service = clients["ada"], "/runcontrol.v1.RunControl"
    Conversation(http, "shop", "ada", "mine").create()
    for name, status in ("shop/hal/", 403), ("shop/ada/", 200), ("notes/hal/", 200):
        for method, body in [
            ("CreateSession", {"sessionId": f"{name}1"}),
            ("ForkSession", {"sessionId": "shop/ada/mine", "newSessionId": f"{name}2"}),
            ("ExecuteRun", {"start": {"sessionId": f"{name}3", "input": {"text": "Hi"}}}),
        ]:
            assert http.post(f"{service}/{method}", json=body).status_code == status, (name, method)


def test_the_only_app_need_not_be_named(clients):
    session = Conversation(clients["acme"], None, "dee", "new")
    assert session.run("Hi")
    assert session.http.get("/users/dee/sessions/new").json()["appName"] == "shop"


def test_a_session_that_waits_for_input_reaches_a_memory_service_of_the_apps_own(clients):
    first, second = (Conversation(clients["acme"], "shop", "gil", id) for id in "12")
    first.run("My parrot is Polly")
    first.run(calls(("pay", {"amount": 1})))
    first.http.patch("/apps/shop/users/gil/memory", json={"sessionId": "1"}).raise_for_status()
    (found,) = parts(second.run(calls(("recall", {"query": "parrot"}))), "functionResponse")
    assert "My parrot is Polly" in str(found)


def test_a_limit_ends_the_invocation_and_is_named(clients):
    last = Conversation(clients["acme"], "shop", "eve", "s").run(calls(("where", {}), ("where", {})))[-1]
    assert last["errorCode"] == "INVOCATION_ABORTED"
    assert last["errorMessage"] == "The run reached its limit of 1 tool calls"


def test_only_an_allowed_page_may_call(clients):
    http, path = clients["acme"], "/apps/shop/users/flo/sessions"
    assert http.post(path, headers={"origin": "http://localhost:1"}).status_code == 403
    assert http.post(path, headers={"origin": PAGE}).status_code == 200
    asked = http.options(path, headers={"origin": PAGE, "access-control-request-method": "DELETE"})
    assert asked.headers["access-control-allow-origin"] == PAGE
    assert asked.status_code == 200


def test_the_control_plane_does_not_import_adk():
    code = "import sys, runcontrol_server.edges.web.edge; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "runcontrol_server.edges.adk.runs" in modules
    assert not {"google.adk", "google.genai"} & set(modules)
