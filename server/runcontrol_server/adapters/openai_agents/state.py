"""Builds a context object of the agent's own class, whose plain fields last from run to run.

Tools trust their context, so it is kept in the adapter's records and not in the state, which callers set.
"""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from runcontrol_server.adapters.common.fields import PlainFields
from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.openai_agents.errors import HOST
from runcontrol_server.agent import AgentError, Document, Run

_HOST = f"{HOST}(agent, context=lambda run: ...)"


class ContextType:
    def __init__(self, kind: type[Any]) -> None:
        self._kind = kind
        if issubclass(kind, BaseModel):
            required = {name for name, field in kind.model_fields.items() if field.is_required()}
        elif is_dataclass(kind):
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
        self._plain = PlainFields(kind, besides={"user_id"})
        self._has_user = "user_id" in self._plain.names

    def build(self, run: Run, stored: dict[str, Any]) -> Any:
        given = {"user_id": run.user_id} if self._needs_user or (self._has_user and run.user_id) else {}
        kind = self._kind
        context = kind.model_validate(given, by_name=True) if issubclass(kind, BaseModel) else kind(**given)
        self._plain.restore(context, stored)
        return context

    def dump(self, context: Any) -> dict[str, Any]:
        return self._plain.dump(context)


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
