"""The session's state, to and from the client."""

import json
from collections.abc import Mapping
from typing import Any, Final

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext
from runcontrol_server.edges.agui.thread import Thread
from runcontrol_server.edges.agui.transcript import Comparison

# The state key in which the agent finds the input's `context`. The client's state does not show it.
CONTEXT: Final = "agui_context"


def _as_javascript(text: str) -> str:
    """A value that has been through a browser has lost digits, which is no change."""
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True)


def _changes(given: Mapping[str, Any], current: Mapping[str, str]) -> dict[str, str]:
    """The keys that the client has changed. Other sessions write shared keys, so its copy proves nothing."""
    changed = {}
    for key, value in given.items():
        if key != CONTEXT and not key.startswith(("user:", "app:")):
            text, old = jsontext.dumps(value), current.get(key)
            if old is None or (text != old and _as_javascript(text) != _as_javascript(old)):
                changed[key] = text
    return changed


async def for_run(
    thread: Thread, input: ag.RunAgentInput, comparison: Comparison
) -> tuple[dict[str, str], list[str]]:
    """The keys to set before the agent starts, and why any others of the client's are not set."""
    current, session = thread.state, thread.session
    values, warnings = {}, []
    if comparison.replaced:
        # The client's state is from after the turn, so the turn gets what it was first given.
        values = jsontext.split((await thread.accepted(comparison.replaced)).state_json)
    elif isinstance(input.state, dict):
        values = _changes(input.state, current)
        if values and comparison.missed != set():
            # The client missed some runs, so a value that differs may be old rather than changed. If it
            # missed only one, that run's events say which keys are old. Otherwise all are taken to be.
            stale = set(values)
            if comparison.missed == {session.head_run_id} and not session.active_run_id:
                stale &= await thread.keys_written(
                    session.head_run_id, {message.id for message in input.messages}
                )
            values = {key: text for key, text in values.items() if key not in stale}
            if stale:
                warnings.append(f"The thread has moved on, so it keeps its own {', '.join(sorted(stale))}")
    elif input.state is not None:
        warnings.append("State must be a JSON object")
    context = jsontext.dumps(
        [{"description": item.description, "value": item.value} for item in input.context or []]
    )
    if context != current.get(CONTEXT, "[]") or (comparison.replaced and CONTEXT in current):
        values[CONTEXT] = context
    return values, warnings


class SharedState:
    """What the client's state is, after the events that this has made."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def snapshot(self, texts: Mapping[str, str]) -> ag.Event:
        self._texts = {key: text for key, text in texts.items() if key != CONTEXT}
        return ag.StateSnapshotEvent(
            snapshot={key: jsontext.loads(text) for key, text in self._texts.items()}
        )

    def delta(self, changed: pb.StateChanged) -> list[ag.Event]:
        patch: list[Any] = []
        for key, text in jsontext.split(changed.set_json).items():
            if key != CONTEXT and self._texts.get(key) != text:
                self._texts[key] = text
                patch.append({"op": "add", "path": _pointer(key), "value": jsontext.loads(text)})
        for key in changed.removed_keys:
            if self._texts.pop(key, None):
                patch.append({"op": "remove", "path": _pointer(key)})
        return [ag.StateDeltaEvent(delta=patch)] if patch else []


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
