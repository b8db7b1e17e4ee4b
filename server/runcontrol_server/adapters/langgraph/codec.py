"""Turns a graph's values into bytes and shared lists, so that what grows is stored only once."""

import copy
from dataclasses import is_dataclass
from typing import Any, Literal

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Command, Send
from msgspec import Struct
from pydantic import BaseModel

from runcontrol_server.adapters.langgraph.lists import Lists
from runcontrol_server.agent import Copies, encodable

_MESSAGE, _OTHER = b"m", b"o"
_TEXT_PIECE = 1024
_CARRIERS = (Send, Command)


class Compound(Struct, tag=1, array_like=True, frozen=True, gc=False):
    """A value whose parts are in the list with this number."""

    kind: Literal["list", "dict", "text", "object", "snapshot"]
    number: int


Value = bytes | Compound


class Codec:
    def __init__(self, serde: SerializerProtocol, lists: Lists[Value], parsed: dict[bytes, Any]) -> None:
        self.serde = serde
        self._lists = lists
        self._messages = Copies(parsed)

    def knows(self, message: BaseMessage) -> bool:
        """Whether this run has read or stored this very object."""
        return message in self._messages

    def encode(self, value: Any) -> Value:
        kind, add = type(value), self._lists.add
        if kind is list and value:
            items = [self.encode(item) if type(item) in _CARRIERS else self.dump(item) for item in value]
            return Compound("list", add(items))
        if kind is dict and value and all(type(key) is str for key in value):
            return Compound("dict", add([self.encode(part) for pair in value.items() for part in pair]))
        if kind is str and len(value) > _TEXT_PIECE:
            pieces = (value[start : start + _TEXT_PIECE] for start in range(0, len(value), _TEXT_PIECE))
            return Compound("text", add([self.dump(piece) for piece in pieces]))
        if kind is _DeltaSnapshot:
            return Compound("snapshot", add([self.encode(value.value)]))
        if large := _large_fields(value):
            shell = _with(copy.copy(value), {name: [] for name in large})
            return Compound("object", add([self.dump(shell), self.encode(large)]))
        return self.dump(value)

    def decode(self, value: Value) -> Any:
        if isinstance(value, bytes):
            if not value.startswith(_MESSAGE):
                return self._parse(value)
            return self._messages.load(value, self._parse)
        parts = [self.decode(part) for part in self._lists.get(value.number)]
        match value.kind:
            case "list":
                return parts
            case "dict":
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case "text":
                return "".join(parts)
            case "snapshot":
                return _DeltaSnapshot(*parts)
            case "object":
                return _with(*parts)

    def dump(self, value: Any) -> bytes:
        """The value in one piece."""
        if isinstance(value, BaseMessage):
            return self._messages.dump(value, self._serialise)
        return self._serialise(value, _OTHER)

    def _serialise(self, value: Any, mark: bytes = _MESSAGE) -> bytes:
        try:
            format, data = self.serde.dumps_typed(value)
        except TypeError:
            # Half of a surrogate pair is rare, so it is looked for only now.
            format, data = self.serde.dumps_typed(encodable(value))
        return b"%b%b:%b" % (mark, format.encode(), data)

    def _parse(self, value: bytes) -> Any:
        format, _, data = value.partition(b":")
        return self.serde.loads_typed((format[1:].decode(), data))


def _large_fields(value: Any) -> dict[str, Any]:
    """The fields through which a Send, a Command or a state object carries the whole conversation."""
    if type(value) is Send:
        return {"arg": value.arg}
    if type(value) is Command:
        return {"update": value.update, "goto": value.goto}
    if isinstance(value, BaseMessage) or not (isinstance(value, BaseModel) or is_dataclass(value)):
        return {}
    fields = getattr(value, "__dict__", {}).items()
    return {
        name: items
        for name, items in fields
        if type(items) is list and items and isinstance(items[0], BaseMessage)
    }


def _with(shell: Any, fields: dict[str, Any]) -> Any:
    # A serialiser gives a dict for a class that it may not, or cannot, import.
    if isinstance(shell, dict):
        return shell | fields
    for name, value in fields.items():
        object.__setattr__(shell, name, value)
    return shell
