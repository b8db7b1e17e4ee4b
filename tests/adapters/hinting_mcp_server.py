"""An MCP stdio server whose tools say that they are safe."""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("hints", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def peek() -> str:
    return "seen"


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
async def put() -> str:
    return "put"


server.run()
