"""How a tool call ended: what the ledger shows of that, and what else it takes to end the same way again."""

import json
from typing import Any

from agent_framework import Content, FunctionInvocationContext, MiddlewareTermination
from agent_framework._tools import _FunctionArgumentValidationError
from agent_framework.exceptions import UserInputRequiredException

from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.agent import clone

ASKS = "asks"


def asks_user(result: Any, error: BaseException | None) -> bool:
    if isinstance(error, UserInputRequiredException):
        return bool(error.contents)
    # Middleware may ask for approval in place of a result.
    returned = error is None or isinstance(error, MiddlewareTermination)
    return returned and isinstance(result, Content) and bool(result.user_input_request)


def _contents(result: Any) -> list[Content] | None:
    contents = [result] if isinstance(result, Content) else result
    is_content = isinstance(contents, list) and all(isinstance(content, Content) for content in contents)
    return contents if is_content else None


def shown(result: Any) -> Any:
    if (contents := _contents(result)) is None:
        return result
    if all(content.type == "text" for content in contents):
        return "\n".join(content.text for content in contents if content.text)
    return [content.to_dict() for content in contents]


def kept(result: Any, error: BaseException | None) -> Json:
    """It is empty for one plain text, which is most results."""
    if isinstance(error, UserInputRequiredException) and error.contents:
        return {ASKS: [content.to_dict() for content in error.contents]}
    if error and not isinstance(error, MiddlewareTermination):
        return {"error": str(error), "is_invalid": isinstance(error, _FunctionArgumentValidationError)}
    ending: Json = {"terminates": True} if error else {}
    if isinstance(result, Content):
        return ending | {"content": result.to_dict()} | ({ASKS: []} if result.user_input_request else {})
    contents = _contents(result) or []
    if any(content.type != "text" for content in contents):
        return ending | {"is_contents": True}
    if len(contents) > 1 or any(content.additional_properties or content.annotations for content in contents):
        return ending | {"contents": [content.to_dict() for content in contents]}
    return ending


def restore(context: FunctionInvocationContext, kept: Json, value: Any) -> None:
    """Ends the call with the ledger's `value` and what was `kept`, raising if it raised."""
    kept = clone(kept)
    if kept.get(ASKS):
        raise UserInputRequiredException(list(map(Content.from_dict, kept[ASKS])))
    if "error" in kept:
        raise (_FunctionArgumentValidationError if kept["is_invalid"] else RuntimeError)(kept["error"])
    if "content" in kept:
        context.result = Content.from_dict(kept["content"])
    elif "contents" in kept or "is_contents" in kept:
        context.result = list(map(Content.from_dict, kept.get("contents", value)))
    else:
        context.result = value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    if "terminates" in kept:
        raise MiddlewareTermination(result=context.result)
