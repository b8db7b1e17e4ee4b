"""How a graph's channels meet the session's state."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from pydantic_core import PydanticSerializationError, to_json

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.langgraph.records import Shown
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import Run, encodable

# Each change of state is an event with the whole value, so one that keeps growing must stop being shown.
_LARGEST_SHOWN = 16 * 1024
_NOT_STATE = ("messages", "structured_response", "tools", "__interrupt__")


def set_by_caller(run: Run, shape: Shape, recorder: Recorder) -> dict[str, Any]:
    """The keys of the session's state that are not as the graph left them."""
    values = {name: value for name, value in run.state.snapshot().items() if name in shape.inputs}
    return {
        name: shape.overwrite(name, values[name], name in recorder.thread.shown)
        for name in _changed(run, recorder, values)
    }


def show(run: Run, shape: Shape, recorder: Recorder, values: Any) -> None:
    """Copies the channels that have changed to the session's state."""
    if shape.inputs and isinstance(values, Mapping) and (changed := _changed(run, recorder, values)):
        # A value without its digest would be taken for the caller's.
        with run.together():
            for name in changed:
                if 0 < len(text := _json(values[name])) <= _LARGEST_SHOWN:
                    run.state[name] = msgspec.json.decode(text)
                elif name in run.state:
                    del run.state[name]
            recorder.write(Shown(changed))


def _changed(run: Run, recorder: Recorder, values: Mapping[str, Any]) -> dict[str, bytes]:
    mirror = StateMirror(run, encode=_json, fingerprints=recorder.thread.shown)
    return mirror.changed({name: value for name, value in values.items() if name not in _NOT_STATE})


def _json(value: Any) -> bytes:
    """Empty for a value that JSON cannot hold."""
    with suppress(PydanticSerializationError):
        return to_json(value, inf_nan_mode="null")
    with suppress(PydanticSerializationError):
        return to_json(encodable(value), inf_nan_mode="null")
    return b""
