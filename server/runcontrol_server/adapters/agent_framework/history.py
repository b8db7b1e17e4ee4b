"""An agent's messages, as the JSON that the framework makes of them."""

import json
from collections.abc import Iterable
from typing import Any

from agent_framework import Content, Message

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import Input, ToolCall, clone

Json = dict[str, Any]

_PLAIN = frozenset({Message, Content})
_APPROVAL = ("function_approval_request", "function_approval_response")


def user_message(input: Input) -> Message:
    contents = [Content.from_text(text) for text in input.texts]
    for file in input.files:
        if as_text := file.as_text():
            # Chat clients leave out data that their provider does not take, as most do text.
            contents.append(Content.from_text(as_text))
        else:
            contents.append(Content.from_data(file.data, file.media_type, name=file.name or None))
    return Message("user", contents or [""])


def _is_local_call(content: Json) -> bool:
    return content["type"] == "function_call" and not (
        content.get("informational_only") or content.get("hosted")
    )


def open_calls(messages: list[Json]) -> dict[str, int]:
    """The id of each call that has no result, and the index of its message."""
    calls = {}
    for index, message in enumerate(messages):
        for content in message["contents"]:
            if _is_local_call(content):
                calls[content["call_id"]] = index
            elif content["type"] == "function_result":
                calls.pop(content["call_id"], None)
    return calls


def results_in(messages: Iterable[Message], stored: list[Json]) -> list[Json]:
    """A message with the results, if any, that `messages` have for the calls that are open in `stored`."""
    waiting = open_calls(stored)
    contents = (it for message in messages for it in message.contents) if waiting else ()
    found = {it.call_id: it for it in contents if it.type == "function_result" and it.call_id in waiting}
    return [Message("tool", list(found.values())).to_dict()] if found else []


def without_repeats(inputs: list[Message], stored: list[Json]) -> list[Message]:
    """An executor hands back the result that ended its agent's last run, which `stored` already has."""
    calls = {it.call_id for message in inputs for it in message.contents if it.type == "function_call"}
    calls.update(open_calls(stored))

    def is_repeat(content: Content) -> bool:
        return content.type == "function_result" and content.call_id not in calls

    return [it for it in inputs if not (it.contents and all(map(is_repeat, it.contents)))]


async def closed(messages: list[Json], repair: Repair) -> list[Json]:
    """Gives each call a result, and takes away each request for approval that could still be acted on."""
    contents = [it for message in messages for it in message["contents"]]
    local = {it["call_id"] for it in contents if _is_local_call(it)}
    answered = {it.get("id") for it in contents if it["type"] == "function_approval_response"}

    def stays(content: Json) -> bool:
        if content["type"] in _APPROVAL:
            return content["function_call"]["call_id"] not in local and content.get("id") in answered
        return content["type"] == "function_call" or not content.get("user_input_request")

    calls, repaired = open_calls(messages), []
    for index, message in enumerate(messages):
        kept = [
            {**it, "user_input_request": False} if it.get("user_input_request") else it
            for it in message["contents"]
            if stays(it)
        ]
        if kept:
            repaired.append(message if kept == message["contents"] else {**message, "contents": kept})
        if ids := [id for id, at in calls.items() if at == index]:
            results = [Content.from_function_result(id, result=await _result(repair, id)) for id in ids]
            repaired.append(Message("tool", results).to_dict())
    return repaired


async def _result(repair: Repair, call_id: str) -> str | list[Content]:
    """A tool's files stay files. As text, one image can fill the model's context."""
    result = await repair.result(call_id)
    parts = result.value if isinstance(result.value, list) else []
    if any(isinstance(it, dict) and it.get("type") in ("data", "uri") for it in parts):
        return [Content.from_dict(it) for it in parts]
    return await repair.result_text(call_id)


def edited(value: Any, call: ToolCall, occurrence: str | None) -> Any:
    """Rewrites a call wherever it is kept. The framework ignores the arguments of an approval."""
    if isinstance(value, list):
        return [edited(it, call, occurrence) for it in value]
    if not isinstance(value, dict):
        return value
    if (value.get("type"), value.get("call_id"), value.get("id")) == ("function_call", call.id, occurrence):
        return {**value, "arguments": json.dumps(call.args)}
    return {key: edited(it, call, occurrence) for key, it in value.items()}


def _fields(message: Message) -> Json:
    return {**vars(message), "contents": [vars(it) for it in message.contents]}


class Loan:
    """Copies of the stored messages, for the framework to use and change. Each is parsed only once."""

    def __init__(self, stored: list[Json], memo: dict[Any, Any], key: str) -> None:
        known = memo.get(key, {})
        # An entry keeps its JSON alive, so that no other object can take that id.
        kept = memo[key] = {id(it): known.get(id(it)) or (it, Message.from_dict(clone(it))) for it in stored}
        entries = [kept[id(it)] for it in stored]
        self.messages: list[Message] = [clone(parsed, _PLAIN) for _, parsed in entries]
        self._lent: dict[int, tuple[Json, Message]] = dict(zip(map(id, self.messages), entries, strict=True))

    def stored(self, messages: Iterable[Message]) -> list[Json]:
        return [self._stored(it) for it in messages]

    def _stored(self, message: Message) -> Json:
        lent = self._lent.get(id(message))
        return lent[0] if lent and _fields(message) == _fields(lent[1]) else message.to_dict()
