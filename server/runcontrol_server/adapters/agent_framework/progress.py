"""What has been done of a run's task, so that code which runs again in a later attempt repeats none of it.

The framework can resume only a workflow, and only between supersteps. So an agent, an executor or a
functional workflow that was under way is run again, and finds here the steps that it had finished.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any

from runcontrol_server.adapters.agent_framework.history import Json, open_calls
from runcontrol_server.agent import AgentError, Document, Run, encodable


class Progress:
    """An object in the run's document. A part that runs again is found under the same name."""

    def __init__(self, document: Document | None, path: tuple[str, ...] = ("progress",)) -> None:
        """Without a document it keeps nothing, which suits code that never runs again."""
        self._document = document
        self._path = path
        self.is_kept = document is not None
        self._begun: Counter[str] = Counter()
        self._latest: Progress | None = None
        self._emitted: Counter[str] = Counter()

    @property
    def value(self) -> Json:
        value = self._document.value if self._document else {}
        for name in self._path:
            value = value.get(name, {})
        return value

    def at(self, name: str) -> "Progress":
        return Progress(self._document, (*self._path, name))

    def begin(self, name: str) -> "Progress":
        """The next part of this name."""
        self._begun[name] += 1
        self._latest = self.at(f"{name}#{self._begun[name]}")
        return self._latest

    def update(self, **members: Any) -> None:
        self.replace({**self.value, **members})

    def replace(self, value: Json) -> None:
        if self._document:
            self._document.update(progress=_with(self._document.value, self._path, value)["progress"])

    def clear(self) -> None:
        self._begun.clear()
        self.replace({})

    @contextmanager
    def entered(self) -> Iterator[None]:
        """What the block begins, in its task or in one that it starts, is a part of this."""
        token = enclosing.set(self)
        try:
            yield
        except Exception:
            if self._latest:
                self._latest.forget_answer()
            raise
        finally:
            enclosing.reset(token)

    def forget_answer(self) -> None:
        """An agent's last reply may be what failed the run, so a later attempt asks the model for another."""
        replies = self.value.get("replies")
        if replies and not open_calls(replies[-1]["messages"]):
            self.update(replies=replies[:-1])

    def emit(self, run: Run, name: str, value: Json) -> None:
        """Sends a custom event, unless an earlier attempt has."""
        key = f"{name} {value['executor']}"
        self._emitted[key] += 1
        emitted = self.value.get("emitted", {})
        if self._emitted[key] > emitted.get(key, 0):
            with run.together():
                run.emit(name, value)
                self.update(emitted={**emitted, key: self._emitted[key]})

    def note_message(self, author: str, text: str) -> None:
        self.update(said=[*self.value.get("said", []), digest(author, text)])

    def omit_messages(self, run: Run) -> None:
        """Keeps back the messages that this or any part of it has noted."""
        counts = Counter(_said(self.value))
        messages = [message for attempt in run.attempts for message in attempt.messages]
        repeats = []
        for message in messages:
            if counts[key := digest(message.author, message.text)] > 0 and not message.incomplete:
                counts[key] -= 1
                repeats.append(message)
        run.omit_repeats(repeats)


enclosing: ContextVar[Progress] = ContextVar("runcontrol_agent_framework_progress")


def _with(value: Json, path: tuple[str, ...], new: Json) -> Json:
    return {**value, path[0]: _with(value.get(path[0], {}), path[1:], new)} if path else new


def _said(value: Json) -> Iterator[str]:
    yield from value.get("said", [])
    for name, part in value.items():
        if "#" in name:
            yield from _said(part)


def digest(*texts: str) -> str:
    return blake2b(encodable("\0".join(texts)).encode(), digest_size=8).hexdigest()


def task_of(run: Run) -> int:
    """All attempts at one message or set of answers have the same number."""
    return len(run.past) - len(run.attempts)


def is_continued(document: Document) -> bool:
    """Whether an earlier attempt recorded anything. If none did, the task begins as if it were new."""
    run = document.run
    if Progress(document).value.get("task") == task_of(run):
        return True
    if any(past.records or any(message.tool_calls for message in past.messages) for past in run.attempts):
        raise AgentError("The run was stored without its position, so it cannot go on. Send a new message")
    return False
