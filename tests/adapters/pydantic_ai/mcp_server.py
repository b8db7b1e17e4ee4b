"""An MCP stdio server."""

import asyncio
import os
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("tests")


@server.tool()
async def pid() -> int:
    return os.getpid()


@server.tool()
async def refuse() -> str:
    raise ValueError("No.")


@server.tool()
async def wait(path: str) -> None:
    Path(path).write_text("waiting")
    await asyncio.Event().wait()


server.run()
