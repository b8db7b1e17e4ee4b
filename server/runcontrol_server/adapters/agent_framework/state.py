"""Joins a session's or a workflow's state to the run's."""

from collections.abc import Collection, Mapping
from math import isfinite
from typing import Any

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.agent import Run, clone


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return isfinite(value) if type(value) is float else value is None or type(value) in (str, int, bool)


class PublicState:
    """Plain JSON values are the session's state. Other values, and the framework's own keys, are not."""

    def __init__(self, run: Run, private_keys: Collection[str] = ()) -> None:
        self._private_keys = private_keys
        self._values: dict[str, Any] = {
            key: value for key, value in run.state.snapshot().items() if self._is_public(key)
        }
        self._mirror = StateMirror(run, self._values)

    def values(self) -> dict[str, Any]:
        return dict(clone(self._values))

    def store(self, state: Mapping[str, Any]) -> None:
        """Stores what has changed."""
        # The framework may yet put what is not JSON into its own lists and dicts.
        self._values = clone(self._public(state))
        self._mirror.replace(self._values)

    def private(self, state: Mapping[str, Any]) -> dict[str, Any]:
        public = self._public(state)
        return {key: value for key, value in state.items() if key not in public}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes back the changes since the last `store`."""
        for key in self._public(state):
            del state[key]
        state.update(self.values())

    def _public(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in list(state.items()) if self._is_public(key) and _is_json(value)}

    def _is_public(self, key: str) -> bool:
        return not key.startswith("_") and key not in self._private_keys
