"""What lasts in a worker from one run of a Pydantic AI agent to the next."""

from tests.adapters.mcp_tests import McpTests
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
    until_text,
)


def pid_from(talk, tool):
    return int(talk.run(script([call(tool)])).of("tool_result")[0].result_json)


def test_a_worker_serves_the_next_session_after_a_turn_and_a_stop_in_a_stream(talk_to, provider):
    first, stopped, second = (talk_to(f"on_{provider}") for _ in range(3))
    worker = pid_from(first, "worker")
    until_text(stopped.start(script([["say", "token"], ["hang"]])), "token")
    stopped.cancel()
    assert pid_from(second, "worker") == worker


class TestMcp(McpTests):
    agent = "with_mcp"
