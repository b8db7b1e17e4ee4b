"""The ids of tool calls. Some providers give every call one id, or count from 0 in each reply."""

from collections.abc import MutableSet
from uuid import uuid4


def unique_call_id(call_id: str, taken: MutableSet[str] | MutableSet[str | None]) -> str:
    """Gives a new id in place of one that is taken. The id that it gives is then taken too."""
    if call_id in taken:
        call_id = new_call_id()
    taken.add(call_id)
    return call_id


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"
