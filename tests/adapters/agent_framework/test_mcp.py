from tests.adapters.mcp_tests import McpTests


class TestMcp(McpTests):
    agent = "connected"
