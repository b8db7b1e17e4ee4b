"""Builds a context object of the agent's own class, whose plain fields last from run to run.

Tools trust their context, so it is kept in the adapter's records and not in the state, which callers set.
"""

import json
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.openai_agents.errors import HOST
from runcontrol_server.agent import AgentError, Document, Run, clone

_HOST = f"{HOST}(agent, context=lambda run: ...)"


class ContextType:
    def __init__(self, kind: type[Any]) -> None:
        self._kind = kind
        if issubclass(kind, BaseModel):
            hints = {name: field.annotation for name, field in kind.model_fields.items() if not field.exclude}
            required = {name for name, field in kind.model_fields.items() if field.is_required()}
        elif is_dataclass(kind):
            hints = {field.name: _hint(kind, field.name) for field in fields(kind)}
            required = {
                field.name
                for field in fields(kind)
                if field.init and field.default is field.default_factory is MISSING
            }
        else:
            raise AgentError(f"the agent needs a context of type {kind.__name__}. Serve {_HOST}")
        if lacking := sorted(required - {"user_id"}):
            raise AgentError(f"the agent's context needs {', '.join(lacking)}. Serve {_HOST}")
        self._needs_user = bool(required)
        self._has_user = hints.pop("user_id", MISSING) is not MISSING
        self._plain = {name: adapter for name, hint in hints.items() if (adapter := _plain(hint))}

    def build(self, run: Run, stored: dict[str, Any]) -> Any:
        given = {"user_id": run.user_id} if self._needs_user or (self._has_user and run.user_id) else {}
        kind = self._kind
        context = kind.model_validate(given, by_name=True) if issubclass(kind, BaseModel) else kind(**given)
        for name in stored.keys() & self._plain.keys():
            value = clone(stored[name])
            # A tool may have assigned what the annotation does not allow.
            with suppress(ValidationError):
                value = self._plain[name].validate_python(value, strict=False, by_name=True)
            object.__setattr__(context, name, value)
        return context

    def dump(self, context: Any) -> dict[str, Any]:
        values = {}
        for name, adapter in self._plain.items():
            # A field of type `Any` may hold a client or a logger, and one with `init=False` may be unset.
            with suppress(PydanticSerializationError, AttributeError):
                text = adapter.dump_json(
                    getattr(context, name), by_alias=False, round_trip=True, warnings=False
                )
                values[name] = json.loads(text)
        return values


class Context:
    """The context object of one run."""

    def __init__(self, kind: ContextType, run: Run, document: Document) -> None:
        self._kind = kind
        self._document = document
        self.value = kind.build(run, document.value.get("context", {}))
        self._mirror = StateMirror(run, kind.dump(self.value))

    def save(self) -> None:
        values = self._kind.dump(self.value)
        if self._mirror.changed(values) or self._mirror.removed(values):
            self._document.update(context=values)
            self._mirror = StateMirror(self._document.run, values)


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
