"""MCP servers, over stdio."""

import re

import psutil

from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    lines,
    outcomes,
)
from tests.harness import eventually


def server_pid(talk):
    (result,) = talk.run(script([call("pid")])).of("tool_result")
    return int(re.search(r"pid (\d+)", result.result_json)[1])


def test_a_server_serves_later_sessions_and_is_started_again_when_it_has_died(talk_to):
    first = server_pid(talk_to("connected"))
    talk = talk_to("connected")
    assert server_pid(talk) == first
    psutil.Process(first).kill()
    eventually(lambda: not psutil.pid_exists(first))
    second = server_pid(talk)
    assert first != second == server_pid(talk)


def test_a_result_that_is_an_error_is_a_failed_call(talk_to):
    assert outcomes(talk_to("connected").run(script([call("refuse")]))) == {"refuse": FAILED}


def test_the_server_hears_of_a_cancel(talk_to, path):
    talk = talk_to("connected")
    talk.start(script([call("wait", path=path)]))
    eventually(lambda: lines(path) == ["waiting"])
    assert talk.cancel().stopped
    eventually(lambda: lines(path) == ["cancelled"])
    assert server_pid(talk)
