"""Gives a run's settings to a graph, as its config and its context."""

import inspect
from typing import Any

from langchain_core.runnables import RunnableConfig
from pydantic import ValidationError
from typing_extensions import is_typeddict

from runcontrol_server.agent import AgentError, Run


def run_config(run: Run) -> RunnableConfig:
    return {"configurable": {**run.input.settings, "thread_id": run.session_id, "user_id": run.user_id}}


def default_context(schema: Any, run: Run) -> Any:
    """The schema's fields come from the settings, but for `user_id`, which is the session's."""
    if schema is None or schema is dict:
        return dict(run.input.settings) or None
    # A Pydantic model may take the field under an alias, which a caller could otherwise set.
    user_field = getattr(schema, "__pydantic_fields__", {}).get("user_id")
    aliases = [user_field.alias, user_field.validation_alias] if user_field else []
    names = ["user_id", *(alias for alias in aliases if isinstance(alias, str))]
    given = run.input.settings | dict.fromkeys(names, run.user_id)
    fields = schema.__annotations__ if is_typeddict(schema) else inspect.signature(schema).parameters
    try:
        return schema(**{name: value for name, value in given.items() if name in fields})
    except (TypeError, ValueError) as error:
        raise AgentError(
            f"The graph's context, {schema.__name__}, cannot be built from the run's settings"
            f"{_faults(error, fields, given)}. Give its fields as settings, or serve "
            "runcontrol_server.adapters.langgraph.host(graph, context=...) to fill them."
        ) from error


def _faults(error: Exception, fields: Any, given: dict[str, Any]) -> str:
    """Names the fields. The error's own message could quote a default, such as a key."""
    if isinstance(error, ValidationError):
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    else:
        required = (name for name, field in fields.items() if field.default is field.empty)
        faults = [f"{name} is required" for name in required if name not in given]
    return f" ({'; '.join(faults)})" if faults else ""
