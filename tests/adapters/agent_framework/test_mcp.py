from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.mcp_tests import McpTests
from tests.conformance.script import script
from tests.conformance.talk import call


class TestMcp(McpTests):
    agent = "connected"


def test_the_hints_of_a_tool_count_as_marks(talk_to):
    calls = talk_to("hinted").run(script([call("peek")], [call("put")])).of("tool_call")
    assert [each.safety for each in calls] == [pb.TOOL_SAFETY_READ_ONLY, pb.TOOL_SAFETY_SAFE_TO_REPEAT]
