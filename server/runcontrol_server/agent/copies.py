"""Copies of a framework's messages, for a run to hand to code that may change them."""

import copy
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Data = TypeVar("Data", str, bytes)

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def clone(value: Any, plain: Container[type] = ()) -> Any:
    """A deep copy, several times faster than `deepcopy` for trees of JSON, dataclasses and Pydantic models.

    `plain` has other classes whose whole state is their `__dict__`.
    """
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else clone(item, plain) for key, item in value.items()}
    if kind is list:
        return [item if type(item) in _IMMUTABLE else clone(item, plain) for item in value]
    if kind in plain:
        other = object.__new__(kind)
    elif hasattr(value, "__dict__") and (
        hasattr(kind, "model_fields") or hasattr(kind, "__dataclass_fields__")
    ):
        other = copy.copy(value)
    else:
        return value if kind.__module__ == "datetime" else copy.deepcopy(value)
    vars(other).update(clone(vars(value), plain))
    return other


class Copies(Generic[Data]):
    """Spares a run from parsing and serialising old messages, and notices one that is changed in place."""

    def __init__(self, parsed: dict[Data, Any]) -> None:
        """`parsed` is a cache that may outlive the run. Nothing in it is ever handed out."""
        self._parsed: dict[Data, Any] = parsed
        # By `id`: the message, which this keeps alive, its serialised form, and its fields at that time.
        self._known: dict[int, tuple[Any, Data, dict[str, Any]]] = {}

    def load(self, data: Data, parse: Callable[[Data], T]) -> T:
        original = self._parsed.get(data)
        if original is None:
            original = self._parsed[data] = parse(data)
        message: T = clone(original)
        self._known[id(message)] = message, data, getattr(original, "__dict__", {})
        return message

    def dump(self, message: T, serialise: Callable[[T], Data]) -> Data:
        known = self._known.get(id(message))
        try:
            if known and known[2] == vars(message):
                return known[1]
        except ValueError:  # An array has no truth value.
            pass
        data = serialise(message)
        self._known[id(message)] = message, data, clone(vars(message))
        return data

    def __contains__(self, message: object) -> bool:
        return id(message) in self._known
