"""The messages that a run has begun and not yet ended."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import itemgetter

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.host import Host, OpenMessage
from runcontrol_server.agent.values import Message, within
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Emit
from runcontrol_server.contract.unicode import printable

_LONGEST_DELTA = 64 * limits.KIB


class Speech:
    """Sends text as it is said."""

    def __init__(self, host: Host, run: int, attempt: int) -> None:
        self._host = host
        self._prefix = f"m{run}.{attempt}." if attempt else f"m{run}."
        self._numbers = count(1)
        self._open: dict[Hashable, OpenMessage] = {}

    def say(self, text: str, author: str, reasoning: bool, key: Hashable) -> None:
        if text.isascii():
            size = len(text)
        else:
            text = printable(text)
            size = len(text.encode())
        if len(text) > _LONGEST_DELTA:
            for start in range(0, len(text), _LONGEST_DELTA):
                self.say(text[start : start + _LONGEST_DELTA], author, reasoning, key)
        elif text:
            message = self._open.get(key)
            # A message that would not fit a response goes on as another.
            if message is None or message.reasoning != reasoning or message.size + size > limits.EVENT:
                self.end(key, author, None)
                message_id = f"{self._prefix}{next(self._numbers)}"
                message = self._open[key] = OpenMessage(message_id, printable(author)[: limits.ID], reasoning)
            message.size += size
            self._host.send_text(message, text)

    def end(self, key: Hashable, author: str, text: str | None) -> None:
        message = self._open.get(key)
        if text is not None and (message is None or message.reasoning):
            self.say(text, author, False, key)
            text = None
        if text is not None:
            text = printable(text)
            within(limits.EVENT, len(text.encode()), "A message")
        self._close(key, text, withdrawn=False)

    def withdraw(self, key: Hashable) -> None:
        self._close(key, "", withdrawn=True)

    def finish(self) -> None:
        """The agent has returned. The server ends the messages that are open, as complete."""

    def _close(self, key: Hashable, text: str | None, withdrawn: bool) -> None:
        if message := self._open.pop(key, None):
            ended = pb.MessageEnded(message_id=message.id, text=text, withdrawn=withdrawn)
            self._host.send(Emit(pb.Event(message_ended=ended).SerializeToString()), len(text or ""))


@dataclass(slots=True)
class _Draft:
    author: str
    # Each piece of text, after whether it is reasoning.
    pieces: list[tuple[bool, str]] = field(default_factory=list)
    length: int = 0


class HeldSpeech:
    """Keeps a message in the worker until it ends, so one that is withdrawn or cut off goes nowhere."""

    def __init__(self, speech: Speech) -> None:
        self._speech = speech
        self._drafts: dict[Hashable, _Draft] = {}

    def say(self, text: str, author: str, reasoning: bool, key: Hashable) -> None:
        draft = self._drafts.get(key) or self._drafts.setdefault(key, _Draft(author))
        draft.length += len(text)
        within(limits.RUN_OUTPUT, draft.length, "A message")
        draft.pieces.append((reasoning, text))

    def end(self, key: Hashable, author: str, text: str | None) -> None:
        draft = self._drafts.pop(key, None) or _Draft(author)
        pieces = draft.pieces
        if text is not None:
            pieces = [*(piece for piece in pieces if piece[0]), (False, text)]
        for reasoning, group in groupby(pieces, itemgetter(0)):
            self._speech.say("".join(map(itemgetter(1), group)), draft.author, reasoning, key)
        self._speech.end(key, draft.author, None)

    def withdraw(self, key: Hashable) -> None:
        self._drafts.pop(key, None)

    def finish(self) -> None:
        """The agent has returned, so what it left open stands."""
        for key in list(self._drafts):
            self.end(key, "", None)


class FreshSpeech:
    """For code that is run again. It keeps text back for as long as that repeats an earlier message."""

    def __init__(self, speech: "Speech | HeldSpeech | FreshSpeech", earlier: Iterable[Message]) -> None:
        self._speech = speech
        self._earlier = [
            (message.author, message.role == "reasoning", message.text)
            for message in earlier
            if message.role in ("assistant", "reasoning") and message.text and not message.incomplete
        ]
        # Each is an author, whether it is reasoning, and the text so far.
        self._held: dict[Hashable, tuple[str, bool, str]] = {}
        self._new: set[Hashable] = set()

    def say(self, text: str, author: str, reasoning: bool, key: Hashable) -> None:
        if key in self._held and self._held[key][1] != reasoning:
            self.end(key, author, None)
        if self._earlier and key not in self._new:
            text = self._held.pop(key, (author, reasoning, ""))[2] + printable(text)
            if any(said[:2] == (author, reasoning) and said[2].startswith(text) for said in self._earlier):
                self._held[key] = author, reasoning, text
                return
        self._new.add(key)
        self._speech.say(text, author, reasoning, key)

    def end(self, key: Hashable, author: str, text: str | None) -> None:
        self._release(key, unless_replaced=text is not None)
        if text is not None and key not in self._new and (author, False, text) in self._earlier:
            self._earlier.remove((author, False, text))
            text = None
        self._new.discard(key)
        self._speech.end(key, author, text)

    def withdraw(self, key: Hashable) -> None:
        self._held.pop(key, None)
        self._new.discard(key)
        self._speech.withdraw(key)

    def finish(self) -> None:
        for key in list(self._held):
            self._release(key, unless_replaced=False)
        self._speech.finish()

    def _release(self, key: Hashable, unless_replaced: bool) -> None:
        held = self._held.pop(key, None)
        if held is None or (unless_replaced and not held[1]):
            return
        if held in self._earlier:
            self._earlier.remove(held)
        else:
            self._speech.say(held[2], held[0], held[1], key)
