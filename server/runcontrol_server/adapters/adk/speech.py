"""What ADK's events say, as the run's messages."""

import mimetypes

from google.adk.events import Event
from google.genai import types
from pydantic import BaseModel

from runcontrol_server.adapters.adk import records
from runcontrol_server.adapters.adk.history import text_of
from runcontrol_server.adapters.adk.open_calls import Origin
from runcontrol_server.agent import Run


class Voice:
    """One reply that is being streamed. Its reasoning is a message beside it."""

    def __init__(self, run: Run, author: str) -> None:
        self._run = run
        self._author = author
        self._thoughts = object()
        self._thinking = False
        self._has_thought = False
        self._said: list[str] = []

    def stream(self, parts: list[types.Part]) -> None:
        for part in parts:
            if not (text := part.text):
                continue
            if part.thought:
                self._thinking = self._has_thought = True
                self._run.say(text, author=self._author, reasoning=True, key=self._thoughts)
            else:
                if self._thinking:
                    self._stop_thinking()
                self._said.append(text)
                self._run.say(text, author=self._author, key=self)

    def finish(self, event: Event) -> None:
        text, thought = text_of(event), text_of(event, thought=True)
        if not self._has_thought:
            self._run.say(thought, author=self._author, reasoning=True, key=self._thoughts)
        self._stop_thinking()
        if text:
            self._run.end_message(
                None if text == "".join(self._said) else text, author=self._author, key=self
            )
        else:
            # A planner can turn all that was streamed into thoughts, and a callback can remove it.
            self._run.withdraw_message(key=self)

    def withdraw(self) -> None:
        self._run.withdraw_message(key=self._thoughts)
        self._run.withdraw_message(key=self)

    def _stop_thinking(self) -> None:
        self._thinking = False
        self._run.end_message(author=self._author, key=self._thoughts)


class Speech:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._voices: dict[tuple[str, str | None], Voice] = {}
        self._model_callers: set[tuple[str, str | None]] = set()

    def begin_reply(self, origin: Origin) -> None:
        """An agent calls its model. If its last reply is still open, that attempt has been discarded."""
        self._model_callers.add((origin.author, origin.branch))
        self.withdraw(origin)

    def withdraw(self, origin: Origin) -> None:
        if voice := self._voices.pop((origin.author, origin.branch), None):
            voice.withdraw()

    def withdraw_abandoned(self) -> None:
        """The app has ended well, so it got over the failure of any reply that is still open."""
        for key in self._model_callers & self._voices.keys():
            self._voices.pop(key).withdraw()

    def voice(self, origin: Origin) -> Voice:
        key = origin.author, origin.branch
        if key not in self._voices:
            self._voices[key] = Voice(self._run, origin.author)
            if origin.branch or origin.isolation_scope:
                # If the reply is cut off, this tells the next run which agents may see its text.
                marker = origin.event("model", [], partial=True)
                self._run.record(records.encode(records.Note(), marker))
        return self._voices[key]

    def finish(self, event: Event) -> None:
        """Takes an event that is not partial. Its text replaces what was streamed."""
        self._emit("grounding_metadata", event.grounding_metadata)
        self._emit("citation_metadata", event.citation_metadata)
        if event.author == "user" or not event.content or not event.content.parts:
            return
        voice = self._voices.pop((event.author, event.branch), None)
        (voice or Voice(self._run, event.author)).finish(event)
        for index, part in enumerate(event.content.parts):
            if (file := part.inline_data) and file.data and not part.thought:
                media_type = file.mime_type or "application/octet-stream"
                name = f"{event.id}-{index}{mimetypes.guess_extension(media_type) or ''}"
                self._run.artifacts.save(name, file.data, media_type)
            self._emit("executable_code", part.executable_code)
            self._emit("code_execution_result", part.code_execution_result)
            self._emit("file_data", part.file_data)

    def _emit(self, name: str, value: BaseModel | None) -> None:
        if value:
            self._run.emit(f"adk:{name}", value.model_dump(mode="json", exclude_none=True))
