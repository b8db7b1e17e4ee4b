"""An agent's messages, as the JSON that the framework makes of them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from agent_framework import Content, Message

from runcontrol_server.adapters.common.files import left_out_note
from runcontrol_server.adapters.common.given import Reply, given_history, result_text
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import File, Input, Run, ToolCall, clone, json_text

Json = dict[str, Any]

_PLAIN = frozenset({Message, Content})
_APPROVAL = ("function_approval_request", "function_approval_response")


def user_message(input: Input) -> Message:
    contents = [Content.from_text(text) for text in input.texts]
    contents += map(_file_content, input.files)
    return Message("user", contents or [""])


async def given(run: Run) -> list[Json]:
    """The history that the session was created with."""
    return [message.to_dict() for entry in await given_history(run) for message in _given(entry)]


def _given(entry: Input | Reply) -> list[Message]:
    if isinstance(entry, Input):
        return [user_message(entry)]
    said, results = [Content.from_text(entry.text)] if entry.text else [], []
    for call, result in entry.calls:
        said.append(Content.from_function_call(call.id, call.name, arguments=json_text(call.args)))
        results.append(Content.from_function_result(call.id, result=result_text(result)))
    return [Message("assistant", said), *([Message("tool", results)] if results else [])]


def _file_content(file: File) -> Content:
    # Chat clients leave out data that their provider does not take, as most do text.
    if text := file.as_text():
        return Content.from_text(text)
    return Content.from_data(file.data, file.media_type, name=file.name or None)


def without_files(messages: list[Json], files: list[File], untried: bool) -> list[Json]:
    """Puts a note in the place of each file, in the messages that the model has not answered."""
    notes = [
        (_file_content(file).to_dict(), Content.from_text(left_out_note(file)).to_dict()) for file in files
    ]
    replies = (
        () if untried else (index for index, message in enumerate(messages) if message["role"] != "user")
    )
    answered = max(replies, default=-1)

    def kept(content: Json) -> Json:
        return next((note for refused, note in notes if content == refused), content)

    rest = [
        {**message, "contents": list(map(kept, message["contents"]))} for message in messages[answered + 1 :]
    ]
    return messages[: answered + 1] + rest


def without_reasoning(messages: list[Json]) -> list[Json]:
    kept = []
    for message in messages:
        if contents := [content for content in message["contents"] if content["type"] != "text_reasoning"]:
            kept.append(message if contents == message["contents"] else {**message, "contents": contents})
    return kept


def is_local_call(content: Content) -> bool:
    """The others are calls that the provider has run, such as a web search."""
    return _is_local_call(vars(content))


def _is_local_call(content: Mapping[str, Any]) -> bool:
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
    contents = (content for message in messages for content in message.contents) if waiting else ()
    results = (content for content in contents if content.type == "function_result")
    found = {result.call_id: result for result in results if result.call_id in waiting}
    return [Message("tool", list(found.values())).to_dict()] if found else []


def without_repeats(inputs: list[Message], stored: list[Json]) -> list[Message]:
    """An executor hands back the result that ended its agent's last run, which `stored` already has."""
    contents = (content for message in inputs for content in message.contents)
    calls = {content.call_id for content in contents if content.type == "function_call"}
    calls.update(open_calls(stored))

    def is_repeat(content: Content) -> bool:
        return content.type == "function_result" and content.call_id not in calls

    return [message for message in inputs if not (message.contents and all(map(is_repeat, message.contents)))]


async def closed(messages: list[Json], repair: Repair) -> list[Json]:
    """Gives each call a result, and takes away each request for approval that could still be acted on."""
    contents = [content for message in messages for content in message["contents"]]
    local = {content["call_id"] for content in contents if _is_local_call(content)}
    answered = {content.get("id") for content in contents if content["type"] == "function_approval_response"}

    def stays(content: Json) -> bool:
        if content["type"] in _APPROVAL:
            return content["function_call"]["call_id"] not in local and content.get("id") in answered
        return content["type"] == "function_call" or not content.get("user_input_request")

    calls, repaired = open_calls(messages), []
    for index, message in enumerate(messages):
        kept = [
            {**content, "user_input_request": False} if content.get("user_input_request") else content
            for content in message["contents"]
            if stays(content)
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
    if any(isinstance(part, dict) and part.get("type") in ("data", "uri") for part in parts):
        return [Content.from_dict(part) for part in parts]
    return await repair.result_text(call_id)


def edited(value: Any, call: ToolCall, occurrence: str | None) -> Any:
    """Rewrites a call wherever it is kept. The framework ignores the arguments of an approval."""
    if isinstance(value, list):
        return [edited(item, call, occurrence) for item in value]
    if not isinstance(value, dict):
        return value
    if (value.get("type"), value.get("call_id"), value.get("id")) == ("function_call", call.id, occurrence):
        return {**value, "arguments": json.dumps(call.args)}
    return {key: edited(item, call, occurrence) for key, item in value.items()}


def _fields(message: Message) -> Json:
    return {**vars(message), "contents": [vars(content) for content in message.contents]}


class ParsedMessages:
    """Copies of the stored messages, for the framework to use and change. Each is parsed only once."""

    def __init__(self, stored: list[Json], memo: dict[Any, Any], key: str) -> None:
        known = memo.get(key, {})
        # An entry keeps its JSON alive, so that no other object can take that id.
        entries = [known.get(id(data)) or (data, Message.from_dict(clone(data))) for data in stored]
        memo[key] = {id(entry[0]): entry for entry in entries}
        self.messages: list[Message] = [clone(parsed, _PLAIN) for _, parsed in entries]
        self._sources: dict[int, tuple[Json, Message]] = dict(
            zip(map(id, self.messages), entries, strict=True)
        )

    def stored(self, messages: Iterable[Message]) -> list[Json]:
        return [self._stored(message) for message in messages]

    def _stored(self, message: Message) -> Json:
        source = self._sources.get(id(message))
        return source[0] if source and _fields(message) == _fields(source[1]) else message.to_dict()
