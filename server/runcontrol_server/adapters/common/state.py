"""Keeps the session's state in step with values that a framework holds in objects of its own."""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

from runcontrol_server.agent import Run, json_text


def _encode(value: Any) -> bytes:
    return json_text(value).encode()


class StateMirror:
    """Stores only what the agent changed, so that other keys, and other sessions' writes, stay.

    Two values are equal if their JSON is. Python's `==` would take 1, 1.0 and True for one value.
    """

    def __init__(
        self,
        run: Run,
        values: Mapping[str, Any] | None = None,
        *,
        encode: Callable[[Any], bytes] = _encode,
        fingerprints: Mapping[str, bytes] | None = None,
    ) -> None:
        """It starts from the framework's `values`, or from the `fingerprints` that an earlier run stored."""
        self._state = run.state
        self._encode = encode
        self._fingerprints = dict(fingerprints or {})
        self._fingerprints |= self.changed(values or {})

    def changed(self, values: Mapping[str, Any]) -> dict[str, bytes]:
        """The new fingerprint of each value that is not as the mirror last saw it."""
        found = {key: blake2b(self._encode(value), digest_size=12).digest() for key, value in values.items()}
        return {key: new for key, new in found.items() if new != self._fingerprints.get(key)}

    def removed(self, values: Mapping[str, Any]) -> set[str]:
        """The keys that the mirror has seen, and `values` lacks."""
        return self._fingerprints.keys() - values.keys()

    def update(self, values: Mapping[str, Any]) -> None:
        """Stores those of `values` that have changed, in one event."""
        changed = self.changed(values)
        self._state.write({key: values[key] for key in changed})
        self._fingerprints |= changed

    def replace(self, values: Mapping[str, Any]) -> None:
        """Like `update` for all of the framework's values, so a key that has gone is removed."""
        for key in self.removed(values):
            del self._fingerprints[key]
            self._state.pop(key, None)
        self.update(values)
