"""A user's files in the agent's messages."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import BinaryContent, ModelMessage, UserContent, UserPromptPart
from pydantic_ai.exceptions import ModelFeatureUnsupportedError, ModelHTTPError

from runcontrol_server.adapters.common.files import left_out_note
from runcontrol_server.agent import File


def content_of(file: File) -> UserContent:
    return file.as_text() or BinaryContent.narrow_type(BinaryContent(file.data, media_type=file.media_type))


def leave_out(refused: list[File], messages: Sequence[ModelMessage], untried: bool) -> None:
    """Puts a note in the place of each of these files, where the model has not yet answered to it."""
    # A stored history may have a text file as its text or as its bytes.
    notes = {form: left_out_note(file) for file in refused for form in (file.as_text(), file.data)}
    for contents in _unanswered_prompts(messages, untried):
        for index, content in enumerate(contents):
            if isinstance(content, str | BinaryContent):
                contents[index] = notes.get(content if isinstance(content, str) else content.data, content)


def is_refusal_by_client(error: Exception, messages: Sequence[ModelMessage], untried: bool) -> bool:
    """A model raises before it sends anything when it knows that its provider takes no such file."""
    return not isinstance(error, ModelHTTPError) and any(
        isinstance(error, ModelFeatureUnsupportedError) or content.media_type in str(error)
        for contents in _unanswered_prompts(messages, untried)
        for content in contents
        if isinstance(content, BinaryContent)
    )


def _unanswered_prompts(messages: Sequence[ModelMessage], untried: bool) -> Iterator[list[Any]]:
    """The contents of each, for those that can hold files. An `untried` history has no answers."""
    for message in reversed(messages):
        if message.kind == "response" and not untried:
            return
        for part in message.parts:
            if isinstance(part, UserPromptPart) and isinstance(part.content, list):
                yield part.content
