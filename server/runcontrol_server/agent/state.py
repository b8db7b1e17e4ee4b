"""The session's state, as a run sees it."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import LimitExceeded, within
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import SetState


class State(MutableMapping[str, Any]):
    """JSON values by key. `user:` keys are shared by a user's sessions, and `app:` keys by an agent's.

    An assignment is stored at once. A change inside a list or dict is stored when a tool or the run ends.
    """

    # An attribute that an agent set would look stored, and be lost.
    __slots__ = ("_host", "_lent", "_size", "_texts")

    def __init__(self, host: Host, texts: dict[str, str]) -> None:
        self._host = host
        self._texts = texts
        self._size: int | None = None
        # The mutable values that the agent holds, each with its text when last stored.
        self._lent: dict[str, tuple[Any, str]] = {}

    def __getitem__(self, key: str) -> Any:
        if key in self._lent:
            return self._lent[key][0]
        value = jsontext.loads(self._texts[key])
        if isinstance(value, list | dict):
            self._lent[key] = value, jsontext.dumps(value)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.write({key: value})

    def __delitem__(self, key: str) -> None:
        if key not in self._texts:
            raise KeyError(key)
        self._store({key: None})
        self._lent.pop(key, None)

    def __contains__(self, key: object) -> bool:
        return key in self._texts

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._texts))

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return repr(self.snapshot())

    def snapshot(self) -> dict[str, Any]:
        """A copy of the stored state that is not watched for changes."""
        return {key: jsontext.loads(text) for key, text in self._texts.copy().items()}

    def write(self, values: Mapping[str, Any]) -> None:
        """Sets several keys in one event."""
        texts = {key: jsontext.dumps(value) for key, value in values.items()}
        self._store(texts)
        for key, value in values.items():
            if isinstance(value, list | dict):
                self._lent[key] = value, texts[key]
            else:
                self._lent.pop(key, None)

    def save(self) -> None:
        """Stores the changes made inside lists and dicts."""
        lent = list(self._lent.items())
        self.write({key: value for key, (value, text) in lent if jsontext.dumps(value) != text})

    def _store(self, texts: Mapping[str, str | None]) -> None:
        if not texts:
            return
        if self._size is None:
            self._size = sum(jsontext.member_size(*member) for member in self._texts.copy().items())
        size = self._size
        for key, text in texts.items():
            if not isinstance(key, str):
                raise TypeError(f"a state key must be a string, not {type(key).__name__}")
            within(limits.STATE_KEY, len(key.encode()), "A state key")
            size -= jsontext.member_size(key, self._texts[key]) if key in self._texts else 0
            size += jsontext.member_size(key, text) if text else 0
        new_keys = sum(key not in self._texts for key in texts)
        if new_keys and len(self._texts) + new_keys > limits.STATE_KEYS:
            raise LimitExceeded(f"A session's state holds at most {limits.STATE_KEYS} keys")
        if size > self._size:
            within(limits.STATE, size + 1, "The session's state")
        self._size = size
        for key, text in texts.items():
            if text is None:
                del self._texts[key]
            else:
                self._texts[key] = text
        self._host.send(SetState(dict(texts)), sum(len(text or "") for text in texts.values()))
