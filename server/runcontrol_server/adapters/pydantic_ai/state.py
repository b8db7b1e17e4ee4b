"""An agent's dependencies, and the session's state inside them."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError

from runcontrol_server.adapters.common.fields import PlainFields
from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.agent import AgentError, Run, encodable


class Deps:
    """Builds `deps` from its type. A dataclass with a `state` field, such as StateDeps, gets the state."""

    def __init__(self, deps_type: Any) -> None:
        self._type = get_origin(deps_type) or deps_type
        self._fields = (
            {field.name: field for field in fields(self._type) if field.init}
            if is_dataclass(self._type)
            else None
        )
        self._state = _state_adapter(deps_type) if "state" in (self._fields or ()) else None
        built = {"user_id", "state"} if self._state else {"user_id"}
        self.plain = None if self._fields is None else PlainFields(self._type, besides=built)
        required = {
            name
            for name, field in (self._fields or {}).items()
            if field.default is field.default_factory is MISSING
        }
        if self._fields is None:
            possible = deps_type in (type(None), object, Any) or type(None) in get_args(deps_type)
        else:
            possible = required <= built
        if not possible:
            raise AgentError(
                f"the agent needs deps of type {getattr(deps_type, '__name__', deps_type)}. "
                "Serve runcontrol_server.adapters.pydantic_ai.host(agent, deps=lambda run: ...)"
            )

    def build(self, run: Run) -> Any:
        if self._fields is None:
            return None
        given: dict[str, Any] = {"user_id": run.user_id} if "user_id" in self._fields else {}
        if self._state:
            try:
                given["state"] = self._state.validate_python(run.state.snapshot())
            except ValidationError as error:
                problems = "; ".join(
                    f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
                )
                raise AgentError(f"The session's state does not fit the agent's: {problems}") from None
        return self._type(**given)

    def dump(self, deps: Any) -> dict[str, Any]:
        if not self._state:
            return {}
        return dict(self._state.dump_python(encodable(deps.state), mode="json", by_alias=True))


class RunDeps:
    """The dependencies of one run."""

    def __init__(self, kind: Deps, run: Run, value: Any) -> None:
        self.value = value
        self._kind = kind
        self._mirror = StateMirror(run, kind.dump(value))
        self._defaults = StateMirror(run, self._plain_values())

    def save_state(self) -> None:
        self._mirror.replace(self._kind.dump(self.value))

    def changes(self) -> dict[str, Any]:
        """The other fields that the agent has changed. They last for a turn's attempts, as for one run."""
        values = self._plain_values()
        return {name: values[name] for name in self._defaults.changed(values)}

    def restore(self, changes: dict[str, Any]) -> None:
        if self._kind.plain:
            self._kind.plain.restore(self.value, changes)

    def _plain_values(self) -> dict[str, Any]:
        return self._kind.plain.dump(self.value) if self._kind.plain else {}


def _state_adapter(deps_type: Any) -> TypeAdapter[Any] | None:
    """None unless the field's type holds a JSON object."""
    origin = get_origin(deps_type) or deps_type
    hint = get_type_hints(origin)["state"]
    if isinstance(hint, TypeVar):
        hint = dict(zip(origin.__parameters__, get_args(deps_type), strict=False)).get(hint, dict)
    kind = get_origin(hint) or hint
    holds_object = is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, dict | BaseModel))
    return TypeAdapter(hint) if holds_object else None
