"""Makes messages fit for a request. One bad text in a history would have every later request refused."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from agent_framework import BaseChatClient, Content, Message

from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import encodable

T = TypeVar("T", Content, Message)

# How the clients for Anthropic, OpenAI's Chat and OpenAI's Responses put a message in their provider's terms.
_CONVERTERS = ("_prepare_message_for_anthropic", "_build_openai_messages", "_prepare_message_for_openai")


def sendable(messages: Sequence[Message], client: BaseChatClient[Any]) -> list[Message]:
    """Leaves out blank text and replaces lone surrogates. What needs no change is not copied."""
    prompt: list[Message] = []
    for message in messages:
        if contents := _sendable(message.contents):
            if message.role == "user":
                contents = [_file_or_note(part, client) if part.type == "data" else part for part in contents]
            parts = _split_at_calls(contents) if client.STORES_BY_DEFAULT else [contents]
            prompt += (_changed(message, contents=part) for part in parts)
    return _without_last_reasoning(prompt) if client.STORES_BY_DEFAULT else prompt


def _file_or_note(file: Content, client: BaseChatClient[Any]) -> Content:
    """A client drops a kind of file that it does not support, and the model would never hear of it."""
    convert = next((getattr(client, name) for name in _CONVERTERS if hasattr(client, name)), None)
    if convert is None:
        return file
    converted = convert(Message("user", [file]))
    if any(each.get("content") for each in (converted if isinstance(converted, list) else [converted])):
        return file
    return Content.from_text(
        f"[The file {file.name or ''!r} ({file.media_type}) was left out, because it cannot be sent to you.]"
    )


def _without_last_reasoning(prompt: list[Message]) -> list[Message]:
    """OpenAI's Responses refuses reasoning that nothing follows, as when it used up the token limit."""
    kept: list[Message] = []
    for message in reversed(prompt):
        contents = list(message.contents)
        if not kept or kept[-1].role != "assistant":
            while contents and contents[-1].type == "text_reasoning":
                contents.pop()
        if contents:
            kept.append(_changed(message, contents=contents))
    return kept[::-1]


def _sendable(contents: Sequence[Content]) -> list[Content]:
    kept = []
    for content in contents:
        if content.type == "function_result":
            items = content.items and _sendable(content.items)
            kept.append(_changed(content, result=encodable(content.result), items=items))
        elif content.type == "function_call":
            kept.append(_changed(content, arguments=encodable(content.arguments)))
        elif content.type != "text" or not is_blank(content.text):
            kept.append(_changed(content, text=encodable(content.text)))
    return kept


def _split_at_calls(contents: list[Content]) -> Iterator[list[Content]]:
    """Without `store`, the client for OpenAI's Responses would put a message's text after its calls."""
    start, has_text = 0, False
    for index, content in enumerate(contents):
        if has_text and content.type in ("function_call", "text_reasoning"):
            yield contents[start:index]
            start, has_text = index, False
        has_text |= content.type == "text"
    yield contents[start:]


def _changed(original: T, **fields: Any) -> T:
    for name, value in fields.items():
        old = getattr(original, name)
        if old is not value and old != value:
            original = copy.copy(original)
            setattr(original, name, value)
    return original
