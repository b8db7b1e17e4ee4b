"""The Python client of RunControl."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runcontrol import errors
    from runcontrol.aio import AsyncClient, AsyncLiveCall, AsyncRunStream
    from runcontrol.client import Client, LiveCall, RunStream
    from runcontrol.errors import RunControlError
    from runcontrol.history import assistant_message, tool_message, user_message
    from runcontrol.inputs import answer, approve, client_tool, decline, deny
    from runcontrol.result import Result
    from runcontrol.security import Tls
    from runcontrol.signals import AbortController, AbortError, AbortSignal

__all__ = [
    "AbortController",
    "AbortError",
    "AbortSignal",
    "AsyncClient",
    "AsyncLiveCall",
    "AsyncRunStream",
    "Client",
    "LiveCall",
    "Result",
    "RunControlError",
    "RunStream",
    "Tls",
    "answer",
    "approve",
    "assistant_message",
    "client_tool",
    "decline",
    "deny",
    "errors",
    "tool_message",
    "user_message",
]

# Names load on first use: workers import this package, and must not pay for gRPC or fork with it.
_EXPORTS = {
    "aio": ("AsyncClient", "AsyncLiveCall", "AsyncRunStream"),
    "client": ("Client", "LiveCall", "RunStream"),
    "errors": ("RunControlError",),
    "history": ("assistant_message", "tool_message", "user_message"),
    "inputs": ("answer", "approve", "client_tool", "decline", "deny"),
    "result": ("Result",),
    "security": ("Tls",),
    "signals": ("AbortController", "AbortError", "AbortSignal"),
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _EXPORTS:
            return import_module(f"{__name__}.{name}")
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
