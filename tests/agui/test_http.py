"""The HTTP server: its checks on requests, its start and its end."""

import json
import signal
import socket
from pathlib import Path

import httpx
import pytest

from runcontrol_server.contract import limits
from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.agui.fronts import body, events_of, user
from tests.auth.support import token_of, write_callers
from tests.harness import AGENTS, eventually

pytestmark = pytest.mark.xdist_group("agui")
AGENT = f"main={AGENTS}/scripted.py:agent"
JSON = {"content-type": "application/json"}


@pytest.fixture
def status(http, api, session):
    """Of a request with these headers. It must have run the agent if and only if it was let in."""

    def send(**headers):
        headers = {**JSON, **{name.replace("_", "-"): value for name, value in headers.items()}}
        response = http.post("/agui/main", content=json.dumps(body(session, user("hi"))), headers=headers)
        assert (session in [found.session_id for found in api.ListSessions().sessions]) == response.is_success
        return response.status_code

    return send


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:80", "agents.test:8443"])
def test_its_own_names_are_let_in(status, host):
    assert status(host=host) == 200


@pytest.mark.parametrize(
    "host", ["other.test", "localhost.other.test", "other.test@localhost", "127.0.0.1.test"]
)
def test_a_name_rebound_to_it_is_refused(status, host):
    assert status(host=host, origin=f"http://{host}") == 403


@pytest.mark.parametrize(
    "origin", ["https://other.test", "null", "", "http://127.0.0.1:1", "http://app.test"]
)
def test_another_sites_page_is_refused(status, origin):
    assert status(origin=origin) == 403


def test_its_own_pages_are_let_in(status, server):
    assert status(origin=server.http, content_type="Application/JSON; charset=utf-8") == 200


@pytest.mark.parametrize(
    "kind", ["", "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"]
)
def test_what_a_form_could_post_is_refused(status, kind):
    assert status(content_type=kind) == 415


@pytest.mark.parametrize("path", ["/", "/runcontrol.v1.RunControl/ListAgents", "/nothing"])
def test_the_guard_stands_before_every_route(http, path):
    response = http.get(path, headers={"host": "other.test"})
    assert response.status_code == 403
    assert "--allow-host" in response.json()["message"]


def test_cors_is_only_for_an_allowed_origin(http, session):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in ("https://app.test", "https://app.test"), ("https://other.test", None):
        preflight = http.options("/agui/main", headers={"origin": origin, **asking})
        response = http.post("/agui/main", json=body(session), headers={"origin": origin})
        for answer in preflight, response:
            assert answer.is_success == bool(allowed)
            assert answer.headers.get("access-control-allow-origin") == allowed
            assert "access-control-allow-credentials" not in answer.headers


def test_a_body_that_is_declared_too_large_is_refused_unread(server):
    url = httpx.URL(server.http)
    with socket.create_connection((url.host, url.port)) as connection:
        size = limits.HTTP_REQUEST + 1
        head = f"content-type: application/json\r\ncontent-length: {size}\r\nconnection: close"
        connection.sendall(f"POST /agui/main HTTP/1.1\r\nhost: localhost\r\n{head}\r\n\r\n".encode())
        answer = connection.makefile().read()
    assert answer.startswith("HTTP/1.1 413") and "over 48 MiB" in answer


def test_a_chunked_body_is_refused_past_the_limit(http):
    chunks = (b" " * limits.MIB for _ in range(limits.HTTP_REQUEST // limits.MIB + 1))
    assert http.post("/agui/main", content=chunks, headers=JSON).status_code == 413


def test_a_taken_port_is_refused(server):
    with pytest.raises(RuntimeError, match=r"Cannot listen on .*: the port is taken"):
        Server(AGENT, "--http", server.http.removeprefix("http://"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--http", "0.0.0.0:0"], "--trust-network"), (["--allow-origin", "*"], "is not SCHEME://HOST")],
)
def test_an_unsafe_setting_is_refused(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        Server(AGENT, *arguments)


def test_without_the_extra_it_gives_the_install_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['uvicorn'] = None")
    with pytest.raises(RuntimeError, match=r"--http needs uvicorn: pip install 'runcontrol\[http\]'"):
        Server(AGENT, "--http", "127.0.0.1:0", env={"PYTHONPATH": str(tmp_path)})


def test_a_stream_lasts_through_the_drain_and_a_second_signal_cancels_its_run(tmp_path):
    go = tmp_path / "go"
    message = user(script(["say", "a"], ["wait_for", str(go)], ["emit", "draining"], ["hang"]))
    with (
        Server(AGENT, "--http", "127.0.0.1:0", "--drain", "100") as server,
        httpx.stream(
            "POST", f"{server.http}/agui/main", json=body("t", message), trust_env=False, timeout=60
        ) as streaming,
    ):
        for event in (json.loads(line[6:]) for line in streaming.iter_lines() if line.startswith("data: ")):
            if event["type"] == "TEXT_MESSAGE_CONTENT":
                server.process.send_signal(signal.SIGTERM)
                eventually(lambda: "Draining" in server.log)
                go.touch()
            elif event["type"] == "CUSTOM":
                server.process.send_signal(signal.SIGTERM)
        assert (event["outcome"], event["metadata"]["runcontrol"]["cause"]) == (
            {"type": "cancelled"},
            "SHUTDOWN",
        )
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_a_caller_reaches_only_what_its_token_allows(tmp_path):
    roles = {"ann": {"user_id": "ann"}, "bob": {"user_id": "bob"}, "auditor": {"read_only": True}}
    callers = write_callers(tmp_path / "callers.toml", **roles)
    with Server(AGENT, "--http", "127.0.0.1:0", "--auth-file", callers) as server:

        def post(name, *messages):
            url, headers = f"{server.http}/agui/main", {"authorization": f"Bearer {token_of(name)}"}
            return httpx.post(url, json=body("t", *messages), headers=headers, trust_env=False, timeout=60)

        assert events_of(post("ann", user("private"))).text == "echo: private"
        assert [post(name, user("hi")).status_code for name in ("nobody", "auditor", "bob")] == [
            401,
            403,
            404,
        ]
        assert ["private" in post(name).text for name in ("nobody", "auditor", "bob")] == [False, True, False]


def test_the_kernel_probes_a_quiet_caller(server):
    port = int(server.http.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port)) as quiet:
        ends = f":{port:04X}", f":{quiet.getsockname()[1]:04X}"
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    [timer] = [row[5] for row in rows if (row[1][-5:], row[2][-5:]) == ends]
    kind, ticks = (int(number, 16) for number in timer.split(":"))
    # proc(5) gives the keep-alive timer as 2, in hundredths of a second.
    assert kind == 2 and ticks <= 1500
