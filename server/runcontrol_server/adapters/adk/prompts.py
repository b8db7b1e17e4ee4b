"""Changes to a request that its provider would otherwise refuse, in this turn and in every later one."""

import re
from collections.abc import Callable
from functools import cached_property
from hashlib import blake2b

from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import Blob, File

# The key, in an event's `custom_metadata`, of the digest of the prompt that its reasoning answered.
_PROMPT_KEY = "runcontrol_prompt"
# These models take their reasoning back after any prompt.
_UNBOUND = re.compile(r"claude-(3|[a-z]+-4)")

Change = Callable[[types.Part], types.Part | None]


def with_parts(content: types.Content, change: Change) -> types.Content:
    """`change` gives a part, another in its place, or None. The session may own `content`, so it is kept."""
    parts = [changed for part in content.parts or () if (changed := change(part))]
    return content if parts == (content.parts or []) else content.model_copy(update={"parts": parts})


def change_parts(request: LlmRequest, change: Change) -> None:
    changed = [(content, with_parts(content, change)) for content in request.contents]
    request.contents = [new for old, new in changed if new.parts or new is old]


def file_of(inline: types.Blob) -> File:
    name, media_type, data = inline.display_name or "file", inline.mime_type or "", inline.data or b""
    return File(name, media_type, data, Blob("", name, media_type, len(data)))


def text_file_as_text(part: types.Part) -> types.Part:
    """It is done to the request alone, since callbacks and plugins expect to find the file in the session."""
    text = file_of(part.inline_data).as_text() if part.inline_data else None
    return part if text is None else types.Part(text=text)


def thought_as_signature(part: types.Part) -> types.Part | None:
    """ADK would give a thought's text to the Interactions API as something that the model had said."""
    if not part.thought:
        return part
    return part.model_copy(update={"text": None}) if part.thought_signature else None


def _unless_blank(part: types.Part) -> types.Part | None:
    return None if part.text is not None and is_blank(part.text) and not part.thought else part


def _signatures(response: LlmResponse) -> list[bytes]:
    parts = (response.content and response.content.parts) or ()
    return [part.thought_signature for part in parts if part.thought and part.thought_signature]


class ClaudePrompts:
    """Claude refuses blank text, and reasoning whose instructions, tools or earlier messages have changed."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events

    @cached_property
    def _digests(self) -> dict[bytes, str]:
        """The digest of the prompt that each signature is bound to."""
        return {
            signature: digest
            for event in self._events
            if (digest := (event.custom_metadata or {}).get(_PROMPT_KEY))
            for signature in _signatures(event)
        }

    def fit(self, request: LlmRequest) -> str | None:
        """Leaves out what Claude would refuse. It gives the prompt's digest if the reply will be bound."""
        change_parts(request, _unless_blank)
        if _UNBOUND.search(request.model or ""):
            return None
        config = request.config
        prompt = blake2b(repr((config.system_instruction, config.response_schema)).encode(), digest_size=12)
        for tool in config.tools or ():
            if isinstance(tool, types.Tool):
                prompt.update(tool.model_dump_json(exclude_none=True).encode())

        def unless_stale(part: types.Part) -> types.Part | None:
            if part.thought and part.thought_signature:
                return part if self._digests.get(part.thought_signature) == prompt.hexdigest() else None
            return part

        contents = []
        for content in request.contents:
            if (kept := with_parts(content, unless_stale)).parts:
                contents.append(kept)
                # Unlike JSON, `repr` tells a tool's date from the text that a later run reads back for it.
                prompt.update(repr([part.model_dump(exclude_none=True) for part in kept.parts]).encode())
        request.contents = contents
        return prompt.hexdigest()

    def bind(self, response: LlmResponse, digest: str) -> None:
        if signatures := _signatures(response):
            self._digests.update(dict.fromkeys(signatures, digest))
            response.custom_metadata = {**(response.custom_metadata or {}), _PROMPT_KEY: digest}
