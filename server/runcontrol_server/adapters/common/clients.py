"""Keeps what a library under several frameworks starts on first use from belonging to one run."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from runcontrol_server.adapters.common.lasting import lasting, lasting_task
from runcontrol_server.adapters.common.patches import Patcher

_fastmcp = Patcher("fastmcp-slim", "4.2.12")


@functools.cache
def start_litellm_logging() -> None:
    """LiteLLM would start this task for the run that calls it first, and never end it."""
    logging = importlib.import_module("litellm.litellm_core_utils.logging_worker")
    lasting(logging.GLOBAL_LOGGING_WORKER.start)


@functools.cache
def share_fastmcp_servers() -> None:
    """FastMCP is optional and slow to import, so call this only once an agent has imported it."""
    _fastmcp.replace("fastmcp.client.transports:StdioTransport.connect", "self", _connect_for_worker)


def _connect_for_worker(connect: Callable[..., Any]) -> Callable[..., Any]:
    """The transport keeps its server between runs, and starts it again if it has died."""

    async def connect_for_worker(self: Any, **options: Any) -> Any:
        connecting = connect(self, **options)
        return await (lasting_task(connecting) if self.keep_alive else connecting)

    return connect_for_worker
