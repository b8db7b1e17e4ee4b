"""An MCP stdio server that tells which process it is, and notes a call that its client cancels."""

import asyncio
import os
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tests", log_level="ERROR")


@server.tool()
async def pid() -> str:
    """Gives the server's process id."""
    return f"pid {os.getpid()}."


@server.tool()
async def refuse() -> str:
    """Gives an error."""
    raise ToolError("no such order")


@server.tool()
async def wait(path: str) -> str:
    """Never returns."""
    Path(path).write_text("waiting")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        Path(path).write_text("cancelled")
        raise


server.run()
