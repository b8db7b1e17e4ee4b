"""ADK's `temp:` state, which must last as long as its invocation and must never be stored."""

import json
from typing import Any

from google.adk.auth import AuthCredential
from google.adk.sessions import State

from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.records import task_number
from runcontrol_server.agent import AgentError, LimitExceeded, Run

_SECRET = "adk:temp"


def lasting(delta: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in delta.items() if not key.startswith(State.TEMP_PREFIX)}


class TempState:
    """Keeps the latest values in the server's memory, for a later attempt on that server."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._task = task_number(run)
        task, values = json.loads(run.secrets.get(_SECRET) or "[null, {}]")
        self._values: dict[str, Any] = values if task == self._task else {}
        if values and task != self._task:
            run.secrets.set(_SECRET, "")

    def keep(self, delta: dict[str, Any]) -> list[str]:
        """Gives the `temp:` keys of a change to the state."""
        keys = [key for key, value in delta.items() if _is_the_apps(key, value)]
        if keys:
            self._run.stay()
            for key in keys:
                self._values.pop(key, None)
                if _is_json(delta[key]):
                    self._values[key] = jsonable(delta[key])
            try:
                self._run.secrets.set(_SECRET, json.dumps([self._task, self._values]))
            except LimitExceeded:
                self._values = {}
                self._run.secrets.set(_SECRET, "")
        return keys

    def values(self, keys: list[str]) -> dict[str, Any]:
        if lost := [key for key in keys if key not in self._values]:
            raise AgentError(
                f"The run cannot go on, since the value of {lost[0]!r} in its state is gone. A `temp:` value "
                "is never stored, and only its server keeps it, if it is JSON. Send a new message instead"
            )
        return {key: self._values[key] for key in keys}


def _is_the_apps(key: str, value: Any) -> bool:
    """ADK's own entries only serve the step that sets them, or are credentials, which it asks for again."""
    is_adks = key.startswith(f"{State.TEMP_PREFIX}_adk") or isinstance(value, AuthCredential)
    return key.startswith(State.TEMP_PREFIX) and not is_adks


def _is_json(value: Any) -> bool:
    """Code that expects an object must not be given its description."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
