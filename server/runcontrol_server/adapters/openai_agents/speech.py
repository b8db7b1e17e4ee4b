"""What the served agent says. A reply stays open until the SDK has accepted it."""

from typing import Any

from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.items import Item
from runcontrol_server.agent import Run

_REASONING_DELTAS = {"response.reasoning_text.delta", "response.reasoning_summary_text.delta"}
DELTAS = {"response.output_text.delta", "response.refusal.delta", *_REASONING_DELTAS}
# The keys of a reply's two messages.
_TEXT, _REASONING = object(), object()


class Speech:
    def __init__(self, run: Run, checks_are_declared: bool) -> None:
        self._run = run
        self._checks_are_declared = checks_are_declared
        self._author = ""
        self._streams = False
        self._said: list[str] = []
        self._has_reasoned = False

    def begin(self, author: str, is_checked: bool) -> None:
        """A check that only a run has revealed was unknown to whoever chose tokens, so its reply is held."""
        self._author = author
        self._streams = self._checks_are_declared or not is_checked

    def stream(self, delta: Any) -> None:
        if not self._streams:
            return
        if delta.type in _REASONING_DELTAS:
            self._has_reasoned = True
            self._run.say(delta.delta, author=self._author, key=_REASONING, reasoning=True)
        else:
            self._said.append(delta.delta)
            self._run.say(delta.delta, author=self._author, key=_TEXT)

    def accept(self, reply: list[Item]) -> None:
        if not self._has_reasoned:
            self._run.say(items.reasoning_of(reply), author=self._author, key=_REASONING, reasoning=True)
        self._run.end_message(author=self._author, key=_REASONING)
        text, said = items.text_of(reply), "".join(self._said)
        # They differ if the reply was not streamed, or if a hook has rewritten it.
        stands = text == said or (is_blank(text) and not said)
        self._run.end_message(None if stands else text, author=self._author, key=_TEXT)
        self._said, self._has_reasoned = [], False

    def withdraw(self) -> None:
        for key in _REASONING, _TEXT:
            self._run.withdraw_message(key=key)
        self._said, self._has_reasoned = [], False
