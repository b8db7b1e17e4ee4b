"""What an author can say of a tool or of a plain agent, without changing how its framework calls it."""

from typing import Literal, TypeVar

T = TypeVar("T")
Safety = Literal["read_only", "safe_to_repeat"]

# `functools.wraps` and copies carry an attribute along.
_SAFETY, _REPLAYABLE = "__runcontrol_safety__", "__runcontrol_replayable__"


def read_only(tool: T) -> T:
    """The tool changes nothing outside the session. It is safe to repeat, and is not listed as an effect."""
    vars(tool)[_SAFETY] = "read_only"
    return tool


def safe_to_repeat(tool: T) -> T:
    """A second call with the same arguments changes nothing more, so one that was cut off runs again."""
    vars(tool)[_SAFETY] = "safe_to_repeat"
    return tool


def safety_of(*parts: object) -> Safety | None:
    """The first mark on any of these, such as a framework's tool and the function in it."""
    for part in parts:
        if mark := getattr(part, "__dict__", {}).get(_SAFETY):
            safety: Safety = mark
            return safety
    return None


def replayable(agent: T) -> T:
    """A plain agent that can be called again from its start, and given its finished tool calls back."""
    vars(agent)[_REPLAYABLE] = True
    return agent


def is_replayable(agent: object) -> bool:
    parts = agent, getattr(agent, "func", None), type(agent).__call__
    return any(getattr(part, _REPLAYABLE, False) for part in parts)
