"""Connects MCP servers, which the SDK leaves to its caller. A worker's runs share each connection."""

import asyncio

from agents.mcp import MCPServer

from runcontrol_server.adapters.common.lasting import lasting_task

# JSON-RPC's code for a method that a server does not have, as newer ones do not have "ping".
_METHOD_NOT_FOUND = -32601


class _Connection:
    """It has a task of its own, since the task that opens an MCP session must also close it."""

    def __init__(self, server: MCPServer, previous: "_Connection | None") -> None:
        self.ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._replaced = asyncio.Event()
        self._task = lasting_task(self._hold(server, previous))

    async def _hold(self, server: MCPServer, previous: "_Connection | None") -> None:
        if previous:
            previous._replaced.set()
            await asyncio.wait([previous._task])
        try:
            await server.connect()  # type: ignore[no-untyped-call]
        except Exception as error:
            self.ready.set_exception(error)
            return
        self.ready.set_result(None)
        try:
            await self._replaced.wait()
        finally:
            await server.cleanup()  # type: ignore[no-untyped-call]


_connections: dict[MCPServer, _Connection] = {}


async def connect(server: MCPServer) -> None:
    """Starts the server again if it has died since an earlier run used it."""
    known = _connections.get(server)
    if known is None and getattr(server, "session", None):
        # The agent's own code connected it, and will close it.
        return
    is_lost = known is None or (
        known.ready.done() and (known.ready.exception() or not await _answers(server))
    )
    # Another run may have replaced it while this one waited for an answer.
    if is_lost and _connections.get(server) is known:
        _connections[server] = _Connection(server, known)
    await asyncio.shield(_connections[server].ready)


async def _answers(server: MCPServer) -> bool:
    """A listing of its tools would not tell, since that may come from a cache."""
    if not hasattr(server, "session"):
        return True
    try:
        await server.session.send_ping()
    except Exception as error:
        return getattr(getattr(error, "error", None), "code", None) == _METHOD_NOT_FOUND
    return True
