"""What all adapters need to know of tool calls."""

from collections.abc import MutableSet
from uuid import uuid4

from runcontrol_server.agent import Safety


def unique_call_id(call_id: str, taken: MutableSet[str] | MutableSet[str | None]) -> str:
    """Gives a new id in place of one that is taken. The id that it gives is then taken too.

    Some providers give every call one id, or count from 0 in each reply.
    """
    if call_id in taken:
        call_id = new_call_id()
    taken.add(call_id)
    return call_id


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def safety_of_hints(read_only: bool | None, idempotent: bool | None) -> Safety | None:
    """From an MCP tool's `readOnlyHint` and `idempotentHint`."""
    return "read_only" if read_only else "safe_to_repeat" if idempotent else None
