"""An MCP server on stdio."""

import asyncio
import os
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="ERROR")


@server.tool()
async def hold(path: str) -> str:
    """Writes the server's process id to a file, and returns when the file is gone."""
    Path(path).write_text(f"{os.getpid()}\n")
    try:
        while Path(path).exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        Path(f"{path}.cancelled").touch()
        raise
    return "released"


@server.tool()
async def pid() -> int:
    """Gives the server's process id."""
    return os.getpid()


server.run()
