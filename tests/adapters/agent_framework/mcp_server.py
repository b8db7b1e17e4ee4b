"""An MCP stdio server whose tools tell which process it is, fail, and wait to be cancelled."""

import asyncio
import os
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("own")


@server.tool()
async def pid() -> str:
    return f"pid {os.getpid()}."


@server.tool()
async def refuse() -> str:
    raise ValueError("no")


@server.tool()
async def wait(path: str) -> str:
    Path(path).write_text("waiting")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        Path(path).write_text("cancelled")
        raise
    return "woke"


server.run()
