"""Makes messages fit for a request. One bad text in a history would have every later request refused."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from agent_framework import Content, Message

from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import encodable

T = TypeVar("T", Content, Message)


def sendable(messages: Sequence[Message], split_at_calls: bool) -> list[Message]:
    """Leaves out blank text and replaces lone surrogates. What needs no change is not copied."""
    prompt: list[Message] = []
    for message in messages:
        if contents := _sendable(message.contents):
            parts = _split_at_calls(contents) if split_at_calls else [contents]
            prompt += (_changed(message, contents=part) for part in parts)
    return prompt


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
