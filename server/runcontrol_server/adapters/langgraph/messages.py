"""Between LangChain's messages and the run's."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.func import entrypoint
from langgraph.types import Command, Overwrite

from runcontrol_server.adapters.common.files import left_out_note
from runcontrol_server.adapters.common.given import Reply, result_text
from runcontrol_server.adapters.common.text import prompt_texts
from runcontrol_server.agent import File, Input, ToolResult, json_text


def from_user(texts: Iterable[str], files: Sequence[File]) -> list[BaseMessage]:
    """One message, or none if there is nothing to put in it."""
    blocks: list[Any] = [{"type": "text", "text": text} for text in prompt_texts(texts)]
    if len(blocks) < 2 and not files:
        return [HumanMessage(block["text"]) for block in blocks]
    return [HumanMessage(blocks + [_file_block(file) for file in files])]


def given(entry: Input | Reply) -> list[BaseMessage]:
    if isinstance(entry, Input):
        return from_user(entry.texts, entry.files)
    calls = [{"name": call.name, "args": call.args, "id": call.id} for call, _ in entry.calls]
    # As text, since a list of objects that only look like content blocks would have every request refused.
    results = [
        tool_message(call.name, replace(result, value=result_text(result))) for call, result in entry.calls
    ]
    return [AIMessage(entry.text, tool_calls=calls), *results]


def _file_block(file: File) -> dict[str, Any]:
    if text := file.as_text():
        return {"type": "text", "text": text}
    kind = file.media_type.partition("/")[0]
    block = {"base64": base64.b64encode(file.data).decode(), "mime_type": file.media_type}
    if kind in ("image", "audio", "video"):
        return {"type": kind, **block}
    return {"type": "file", **block, "extras": {"filename": file.name}}


def has_file(message: BaseMessage) -> bool:
    return any("base64" in block for block in message.content_blocks)


def without_files(message: Any, files: Sequence[File]) -> Any:
    """The message with a note in the place of each of these files, or itself if it has none of them."""
    if not isinstance(message, HumanMessage) or isinstance(message.content, str):
        return message
    content = message.content
    for file in files:
        refused, note = _file_block(file), {"type": "text", "text": left_out_note(file)}
        content = [note if block == refused else block for block in content]
    return _with_content(message, content)


def without_bound_thinking(message: Any) -> Any:
    """Claude binds its thinking to the tools that it was offered, and refuses it back with any others."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    if message.response_metadata.get("model_provider") != "anthropic":
        return message
    kinds = ("thinking", "redacted_thinking", "reasoning")
    content = [block for block in message.content if isinstance(block, str) or block["type"] not in kinds]
    return _with_content(message, content)


def _with_content(message: BaseMessage, content: list[Any]) -> BaseMessage:
    return message if content == message.content else message.model_copy(update={"content": content})


def is_answer(message: BaseMessage) -> bool:
    """Graphs of several agents often pass one's reply on as a user's message with its name."""
    return isinstance(message, AIMessage) or (isinstance(message, HumanMessage) and bool(message.name))


def tool_message(name: str | None, result: ToolResult) -> ToolMessage:
    value = result.value
    is_blocks = isinstance(value, list) and all(isinstance(item, dict) and "type" in item for item in value)
    return ToolMessage(
        value if isinstance(value, str) or (value and is_blocks) else json_text(value),
        tool_call_id=result.call_id,
        name=name,
        status="success" if result.outcome == "succeeded" else "error",
    )


def refusal_message(name: str, call_id: str, refusal: str) -> ToolMessage:
    return tool_message(name, ToolResult(call_id, "not_run", {"error": refusal}, None))


def pieces(message: BaseMessage) -> Iterator[tuple[str, bool]]:
    """Each text of the message, and whether it is reasoning."""
    blocks: Any = message.content_blocks
    for block in blocks:
        if block["type"] in ("text", "reasoning") and (text := block.get(block["type"])):
            yield text, block["type"] == "reasoning"


def list_in(state: Any) -> list[Any]:
    """A copy of the `messages` of a state or an update."""
    value = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)
    value = value.value if isinstance(value, Overwrite) else value
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def written(output: Any) -> Iterator[BaseMessage]:
    """The messages that a node's or a tool's return value adds."""
    if isinstance(output, Command):
        yield from written(output.update)
    elif isinstance(output, list | tuple):
        for part in output:
            yield from written(part)
    elif isinstance(output, BaseMessage):
        yield output
    else:
        for item in list_in(output):
            if isinstance(item, BaseMessage):
                yield item
            elif _is_shorthand_answer(item):
                yield from convert_to_messages([item])


def texts_in(output: Any) -> set[str]:
    """The strings in a node's return value, and the texts of its messages, under any key."""
    if isinstance(output, str | BaseMessage):
        return {output if isinstance(output, str) else output.text}
    if isinstance(output, Command | entrypoint.final):
        return texts_in(output.update if isinstance(output, Command) else output.value)
    parts = (
        output.values() if isinstance(output, dict) else output if isinstance(output, list | tuple) else ()
    )
    return {text for part in parts for text in texts_in(part)}


def _is_shorthand_answer(value: Any) -> bool:
    if isinstance(value, dict):
        return "content" in value and value.get("role", value.get("type")) in ("assistant", "ai")
    return isinstance(value, tuple) and len(value) == 2 and value[0] in ("assistant", "ai")


def open_calls(messages: Sequence[Any]) -> list[tuple[int, Any]]:
    """The calls since the last user message that have no result, each with the index where that belongs."""
    found: list[tuple[int, Any]] = []
    answered: set[str] = set()
    end = len(messages)
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, HumanMessage):
            break
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
            continue
        if isinstance(message, AIMessage):
            calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
            found[:0] = [(end, call) for call in calls if call["id"] and call["id"] not in answered]
            answered -= {call["id"] for call in calls}
        end = index
    return found
