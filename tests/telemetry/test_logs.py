import json
import socket

import httpx
import pytest
import uvloop

from runcontrol_server.telemetry.redaction import describe
from tests.harness import Api, eventually, free_port
from tests.telemetry.support import AGENT, PRIVATE, records

FORGERY = 'x\n{"level":"ERROR"}\r\x1b[2J\u2028\x9b\u202e'


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(AGENT)


@pytest.fixture(scope="module")
def api(server):
    return Api(server.address)


def test_each_run_leaves_one_line_with_its_ids_and_none_of_its_text(server, api, session):
    run_id = api.run(session, f"hello {PRIVATE}", labels={"note": PRIVATE}).run_id
    stream = api.start(session, "hang")
    stream.until("text_delta")
    api.Cancel(session_id=session, reason=PRIVATE)

    done, stopped = records(server, session_id=session, message="Run ended")
    assert (
        done.items() >= {"run_id": run_id, "agent": "agent", "status": "completed", "level": "INFO"}.items()
    )
    assert stopped.items() >= {"run_id": stream.run_id, "cause": "requested", "method": "cooperative"}.items()
    assert stopped["seconds"] > 0
    assert PRIVATE not in server.log


def test_a_traceback_keeps_its_frames_and_wording_but_not_its_values(server, api, session):
    run_id = api.run(session, f"raise {PRIVATE}").run_id
    (record,) = records(server, session_id=session, run_id=run_id, level="ERROR")
    for useful in "in look_up", "int(text)", "ValueError", "--log-content":
        assert useful in record["traceback"]
    assert "LookupError: No product matches [...] in the catalogue" in record["traceback"]
    assert PRIVATE not in server.log


def test_warnings_threads_lost_tasks_and_libraries_do_not_leak_either(server, api, session):
    assert [api.run(session, f"{how} {PRIVATE}").run.failure.code for how in ("scatter", "library")] == [
        "",
        "",
    ]
    messages = [record["message"] for record in records(server)]
    for expected in (
        "UserWarning: The field [...] is unknown",
        "Task exception was never",
        "in a thread",
        "Invalid key",
        "could not be written",
    ):
        assert any(expected in message for message in messages)
    assert PRIVATE not in server.log.lower()


def test_an_agents_own_line_gets_the_runs_ids_and_stays_one_line(server, api, session):
    run_id = api.run(session, f"log {FORGERY}").run_id
    own, threaded = records(server, session_id=session, run_id=run_id, logger="shop")
    assert (own["message"], own["level"], own["items"]) == (f"Asked for {FORGERY}", "WARNING", 3)
    assert threaded["message"] == "In a thread"
    assert server.log.isascii()


def test_text_logs_show_content_when_told_to_and_still_cannot_be_forged(serve_agents):
    server = serve_agents(AGENT, "--log-format", "text", "--log-content", "--log-level", "warning")
    api = Api(server.address)
    for text in f"raise {PRIVATE}", f"log {FORGERY}":
        api.run('a" status="forged\u2028', text)
    lines = server.log.split("\n")[1:-1]
    assert f"    LookupError: No product matches '{PRIVATE}' in the catalogue" in lines
    assert all(line.isprintable() and line.startswith(("20", "    ")) for line in lines)
    assert r' session_id="a\" status=\"forged\u2028"' in lines[0]
    assert "Run ended" not in server.log


def test_a_run_that_a_crash_left_is_logged_by_the_next_server(serve_agents, session):
    with_crash = serve_agents(AGENT)
    stream = Api(with_crash.address).start(session, "hang")
    stream.until("text_delta")
    with_crash.process.kill()
    with_crash.process.wait()
    with_crash.start()
    eventually(lambda: records(with_crash, run_id=stream.run_id, failure="SERVER_LOST"))


def raised(code):
    try:
        code()
    except Exception as error:
        return describe(error)


def fail_with(error):
    password = "hunter2"
    raise error(f"The login failed for {password}")


def rejected_by_provider():
    request = httpx.Request("POST", f"http://model.test/?key={PRIVATE}")
    httpx.Response(429, request=request).raise_for_status()


def fail_together():
    raise ExceptionGroup(PRIVATE, [KeyError(PRIVATE), ExceptionGroup("", [TimeoutError()])])


@pytest.mark.parametrize(
    ("code", "useful"),
    [
        (lambda: PRIVATE + 1, 'TypeError: can only concatenate str (not "int") to str'),
        (lambda: PRIVATE.titel, "AttributeError: 'str' object has no attribute 'titel'"),
        (lambda: fail_with(), "fail_with() missing 1 required positional argument: 'error'"),
        (lambda: getattr(json, PRIVATE), "AttributeError: [...]"),
        (lambda: {}[PRIVATE], "KeyError: [...]"),
        (lambda: json.loads(PRIVATE), "json.decoder.JSONDecodeError: Expecting value[...]"),
        (lambda: open(PRIVATE), "FileNotFoundError: [Errno 2] No such file or directory"),  # noqa: SIM115
        (lambda: socket.create_connection(("127.0.0.1", free_port())), "Connection refused"),
        (lambda: fail_with(TypeError), "TypeError: The login failed for [...]"),
        (lambda: uvloop.Loop.call_later(None, PRIVATE), "TypeError"),
        (rejected_by_provider, "(status 429)"),
        (fail_together, "KeyError: [...]\n\nException 2 of 2"),
    ],
)
def test_an_exception_still_says_what_went_wrong(code, useful):
    text = raised(code)
    assert useful in text
    assert PRIVATE not in text and "hunter2" not in text
