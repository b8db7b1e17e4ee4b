import pytest
from langchain_core.tools import tool
from mcp.types import Tool, ToolAnnotations

from runcontrol_server.adapters.langgraph.outputs import safety_of_tool
from tests.adapters.mcp_tests import McpTests
from tests.conformance import tools


class TestMcp(McpTests):
    agent = "with_mcp"


@pytest.mark.filterwarnings("ignore:.*is in beta")
@pytest.mark.parametrize(
    ("hint", "safety"),
    [("readOnlyHint", "read_only"), ("idempotentHint", "safe_to_repeat"), ("openWorldHint", None)],
)
def test_the_hints_of_a_tool_count_as_marks(hint, safety):
    from langchain.mcp.tools import _tool_metadata

    listed = Tool(name="note", input_schema={}, annotations=ToolAnnotations.model_validate({hint: True}))
    # The second is how langchain-mcp-adapters gives them.
    for metadata in _tool_metadata(listed, None), {hint: True}:
        assert safety_of_tool(tool(tools.note).model_copy(update={"metadata": metadata})) == safety
