"""Turns a caller's text and JSON into the types that a workflow's handlers take."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, ForwardRef, Literal, Union, get_args, get_origin, get_type_hints

from agent_framework import Content, Message
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from runcontrol_server.adapters.agent_framework.history import user_message
from runcontrol_server.adapters.common.steering import burst, joined
from runcontrol_server.adapters.common.text import is_one_value
from runcontrol_server.agent import AgentError, Input, Run

_FROM_TEXT: dict[Any, Any] = {
    Content: Content.from_text,
    Message: lambda text: Message("user", [text]),
    list[Message]: lambda text: [Message("user", [text])] if text else [],
}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any] | None:
    with suppress(PydanticUserError):
        return None if _has_source(kind) else TypeAdapter(kind)
    return None


def _has_source(kind: Any) -> bool:
    """Pydantic would run a type that is given as text, and a request's type comes from a checkpoint."""
    if get_origin(kind) is Literal:
        return False
    parts = get_args(kind)[:1] if get_origin(kind) is Annotated else get_args(kind)
    return isinstance(kind, str | ForwardRef) or any(map(_has_source, parts))


def _fields_with_messages(kind: Any) -> dict[str, Any]:
    """Pydantic cannot build a dataclass that holds messages, as the orchestrations' responses do."""
    if _adapter(kind) or not is_dataclass(kind):
        return {}
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind) if field.init}


def plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    members = vars(value) if is_dataclass(value) and hasattr(value, "__dict__") else {}
    holds_plain = any(hasattr(member, "to_dict") for member in members.values())
    return {name: plain(member) for name, member in members.items()} if holds_plain else value


def schema_of(kind: Any) -> Any:
    if kind in _FROM_TEXT:
        return {"type": "string"}
    if members := _fields_with_messages(kind):
        properties = {name: schema_of(field) or {} for name, field in members.items()}
        return {"type": "object", "properties": properties, "required": list(members)}
    with suppress(PydanticUserError):
        return adapter.json_schema() if (adapter := _adapter(kind)) else None
    return None


def response(payload: Any, kind: Any) -> Any:
    """The payload has satisfied `schema_of(kind)`."""
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](payload)
    if members := _fields_with_messages(kind):
        return kind(**{name: response(payload[name], field) for name, field in members.items()})
    return adapter.validate_python(payload) if (adapter := _adapter(kind)) else payload


async def first_message(input_types: Iterable[Any], run: Run) -> Any:
    kinds: list[Any] = []
    for kind in input_types:
        kinds += get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    inputs = await burst(run)
    if len(inputs) > 1 and any(_is_taken_as_json(kinds, input) for input in inputs):
        raise AgentError(
            f"{len(inputs)} steering messages came at once, and the workflow starts from one JSON value, so "
            "it was given none of them. Send them one at a time, or with ON_BUSY_ENQUEUE"
        )
    return _converted(kinds, joined(inputs))


def _is_taken_as_json(kinds: list[Any], input: Input) -> bool:
    with suppress(AgentError):
        return input.data is not None and not isinstance(
            _converted([kind for kind in kinds if kind not in _FROM_TEXT], input), str
        )
    return False


def _converted(kinds: list[Any], input: Input) -> Any:
    problem = ""
    if not is_one_value(input):
        problem = ". Only a Message can hold files, or text beside data"
    elif input.data is not None:
        for adapter in filter(None, map(_adapter, (kind for kind in kinds if kind not in _FROM_TEXT))):
            try:
                return adapter.validate_python(input.data)
            except ValidationError as error:
                first = error.errors()[0]
                problem = f" ({'.'.join(map(str, ('data', *first['loc'])))}: {first['msg']})"
    elif any(kind in (str, object, Any) for kind in kinds):
        return input.text
    if Message in kinds:
        return user_message(input)
    if list[Message] in kinds:
        return [user_message(input)]
    names = " or ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
    raise AgentError(f"The input does not fit the workflow, which starts from {names}{problem}")
