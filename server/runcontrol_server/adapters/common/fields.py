"""The fields of an application's own object, such as its tools' context, that JSON can hold."""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Any, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from runcontrol_server.agent import clone


class PlainFields:
    def __init__(self, kind: type[Any], besides: set[str]) -> None:
        """`kind` is a dataclass or a Pydantic model."""
        if issubclass(kind, BaseModel):
            hints = {name: field.annotation for name, field in kind.model_fields.items() if not field.exclude}
        else:
            hints = {field.name: _hint(kind, field.name) for field in fields(kind)}
        self.names = set(hints)
        self._adapters = {
            name: adapter for name, hint in hints.items() if name not in besides and (adapter := _plain(hint))
        }

    def dump(self, holder: Any) -> dict[str, Any]:
        values = {}
        for name, adapter in self._adapters.items():
            # A field of type `Any` may hold a client or a logger, and one with `init=False` may be unset.
            with suppress(PydanticSerializationError, AttributeError):
                text = adapter.dump_json(
                    getattr(holder, name), by_alias=False, round_trip=True, warnings=False
                )
                values[name] = json.loads(text)
        return values

    def restore(self, holder: Any, stored: dict[str, Any]) -> None:
        for name in stored.keys() & self._adapters.keys():
            value = clone(stored[name])
            # A tool may have assigned what the annotation does not allow.
            with suppress(ValidationError):
                value = self._adapters[name].validate_python(value, strict=False, by_name=True)
            object.__setattr__(holder, name, value)


def _hint(kind: type, name: str) -> Any:
    """None if it names what is imported only for type checkers, which must not hide the other fields."""
    owner = next(base for base in kind.__mro__ if name in getattr(base, "__annotations__", {}))
    members = {"__module__": owner.__module__, "__annotations__": {name: owner.__annotations__[name]}}
    try:
        return get_type_hints(type(owner.__name__, (), members))[name]
    except NameError:
        return None


def _plain(hint: Any) -> TypeAdapter[Any] | None:
    """None unless JSON can hold the type's values. A secret would be stored as its mask."""
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        return None if hint is None or '"writeOnly": true' in json.dumps(adapter.json_schema()) else adapter
    except PydanticUserError:
        return None
