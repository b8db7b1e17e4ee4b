"""What lasts in a worker from one run of a Pydantic AI agent to the next."""

import os
import signal

import psutil
import pytest

from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    lines,
    outcomes,
    results,
    until_text,
)
from tests.harness import eventually

pytestmark = pytest.mark.xdist_group("pydantic-ai")


def pid_from(talk, tool):
    return int(talk.run(script([call(tool)])).of("tool_result")[0].result_json)


def test_a_worker_serves_the_next_session_after_a_turn_and_a_stop_in_a_stream(talk_to, provider):
    first, stopped, second = (talk_to(f"on_{provider}") for _ in range(3))
    worker = pid_from(first, "worker")
    until_text(stopped.start(script([["say", "token"], ["hang"]])), "token")
    stopped.cancel()
    assert pid_from(second, "worker") == worker


def test_an_mcp_server_serves_later_sessions_and_is_started_again_if_it_dies(talk_to):
    server = pid_from(talk_to("with_mcp"), "pid")
    talk = talk_to("with_mcp")
    assert pid_from(talk, "pid") == server
    os.kill(server, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(server))
    assert pid_from(talk, "pid") != server


def test_an_mcp_error_is_a_failed_call(talk_to):
    assert outcomes(talk_to("with_mcp").run(script([call("refuse")]))) == {"refuse": FAILED}


def test_an_mcp_server_is_told_of_a_cancel(talk_to, mcp_log, path):
    talk = talk_to("with_mcp")
    talk.start(script([call("wait", path=path)]))
    eventually(lambda: lines(path))
    talk.cancel()
    eventually(lambda: "notifications/cancelled" in mcp_log.read_text())
    assert "may or may not" in results(talk.next_prompt())[0]
