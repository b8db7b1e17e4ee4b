"""A stdio server behind LangChain's `MCPAdapter`."""

import re

import psutil
import pytest

from tests.conformance.script import script
from tests.conformance.talk import FAILED, call, lines, outcomes
from tests.harness import eventually

pytestmark = pytest.mark.xdist_group("langgraph")


def server_pid(talk):
    (result,) = talk.run(script([call("pid")])).of("tool_result")
    return int(re.search(r"pid (\d+)", result.result_json)[1])


def test_a_server_serves_later_sessions_and_is_started_again_if_it_dies(talk_to):
    talk = talk_to("with_mcp")
    first = server_pid(talk)
    assert server_pid(talk_to("with_mcp")) == first
    psutil.Process(first).kill()
    eventually(lambda: not psutil.pid_exists(first))
    assert server_pid(talk) != first


def test_an_error_result_is_a_failed_call(talk_to):
    assert outcomes(talk_to("with_mcp").run(script([call("refuse")]))) == {"refuse": FAILED}


def test_the_server_hears_of_a_cancel(talk_to, path):
    talk = talk_to("with_mcp")
    talk.start(script([call("wait", path=path)]))
    eventually(lambda: lines(path) == ["waiting"])
    talk.cancel()
    eventually(lambda: lines(path) == ["cancelled"])
    talk.next_prompt()
