"""Gives the caller what an agent says."""

from collections.abc import Hashable, Sequence
from itertools import groupby

from agent_framework import AgentResponseUpdate, Content, Message

from runcontrol_server.adapters.agent_framework.history import is_local_call
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.agent import Run

_TEXTS = ("text", "text_reasoning")


class Speaker:
    """Takes either a stream's updates or whole messages."""

    def __init__(self, run: Run, author: str, progress: Progress, holds_steps: bool = False) -> None:
        """`holds_steps` is for an agent that can still rewrite a step's text when its last step is over."""
        self._progress = progress
        self._run = run
        self._author = author
        self._holds_steps = holds_steps
        self._reasoning_key = self, "reasoning"
        self._reasoning: list[str] = []
        self.streams = False
        # The pieces of the open message.
        self._streamed: list[str] = []
        # What has been said of whole messages, by the id of each content.
        self._said: dict[int, Content] = {}

    def update(self, update: AgentResponseUpdate) -> None:
        if update.role not in (None, "assistant"):
            self.end()
            return
        for content in update.contents:
            # What replaces earlier text reaches the caller when the message ends.
            if not content.text or "replace" in (content.merge_mode, update.merge_mode):
                continue
            if content.type == "text":
                self._end_reasoning()
                self._streamed.append(content.text)
                self._run.say(content.text, author=self._author, key=self)
            elif content.type == "text_reasoning":
                self._reasoning.append(content.text)
                self._run.say(content.text, author=self._author, key=self._reasoning_key, reasoning=True)

    def end_step(self, messages: Sequence[Message]) -> None:
        if self.streams:
            self.end()
        elif not self._holds_steps:
            self.say(messages)

    def end_response(self, messages: Sequence[Message]) -> None:
        """Ends as the response has it, since middleware may have changed that."""
        if not self.streams:
            self.say(messages)
        elif (answer := _last_answer(messages)) == "":
            self.withdraw()
        else:
            self.end(answer)

    def say(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.role != "assistant":
                continue
            texts = [part for part in message.contents if part.type in _TEXTS and id(part) not in self._said]
            self._said.update((id(part), part) for part in texts)
            for kind, parts in groupby(texts, lambda part: part.type):
                text = "".join(part.text or "" for part in parts)
                self._run.say(text, author=self._author, key=self, reasoning=kind != "text")
                self._end_message(self, text)

    def end(self, text: str | None = None) -> None:
        self._end_reasoning()
        streamed = "".join(self._streamed)
        self._end_message(self, streamed if text is None else text, replaces=text not in (None, streamed))
        self._streamed = []

    def withdraw(self) -> None:
        self._end_reasoning()
        self._run.withdraw_message(author=self._author, key=self)
        self._streamed = []

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._end_message(self._reasoning_key, "".join(self._reasoning))
            self._reasoning = []

    def _end_message(self, key: Hashable, text: str, replaces: bool = False) -> None:
        with self._run.together():
            self._run.end_message(text if replaces else None, author=self._author, key=key)
            if text:
                self._progress.note_message(self._author, text)


def _last_answer(messages: Sequence[Message]) -> str | None:
    """The text that follows the last tool call. None if the response ends with a call or its result."""
    texts: list[str] = []
    for message in reversed(messages):
        if message.role != "assistant" or any(map(is_local_call, message.contents)):
            return "".join(texts) or None
        texts[:0] = [content.text or "" for content in message.contents if content.type == "text"]
    return "".join(texts)
