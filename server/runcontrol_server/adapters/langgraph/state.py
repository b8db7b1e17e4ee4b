"""How a graph's channels meet the session's state."""

from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic_core import PydanticSerializationError, to_json

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.thread import Journal, Shown
from runcontrol_server.agent import Run

# Each change of state is an event with the whole value, so one that keeps growing must stop being shown.
_LARGEST_SHOWN = 16 * 1024
_NOT_STATE = ("messages", "structured_response", "tools", "__interrupt__")


def set_by_caller(run: Run, shape: Shape, journal: Journal) -> dict[str, Any]:
    """The keys of the session's state that are not as the graph left them."""
    values = {name: value for name, value in run.state.snapshot().items() if name in shape.inputs}
    return {
        name: shape.overwrite(name, values[name], name in journal.thread.shown)
        for name in _changed(run, journal, values)
    }


def show(run: Run, shape: Shape, journal: Journal, values: Any) -> None:
    """Copies the channels that have changed to the session's state."""
    if shape.inputs and isinstance(values, Mapping) and (changed := _changed(run, journal, values)):
        for name in changed:
            if 0 < len(text := _json(values[name])) <= _LARGEST_SHOWN:
                run.state[name] = msgspec.json.decode(text)
            elif name in run.state:
                del run.state[name]
        journal.write(Shown(changed))


def _changed(run: Run, journal: Journal, values: Mapping[str, Any]) -> dict[str, bytes]:
    mirror = StateMirror(run, encode=_json, fingerprints=journal.thread.shown)
    return mirror.changed({name: value for name, value in values.items() if name not in _NOT_STATE})


def _json(value: Any) -> bytes:
    """Empty for a value that JSON cannot hold."""
    try:
        return to_json(value, inf_nan_mode="null")
    except PydanticSerializationError:
        return b""
