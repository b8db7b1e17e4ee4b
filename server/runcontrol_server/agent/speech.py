"""The messages that a run has begun and not yet ended."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import itemgetter

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.host import Host, OpenMessage
from runcontrol_server.agent.values import within
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Emit
from runcontrol_server.contract.unicode import printable

_LONGEST_DELTA = 64 * limits.KIB


class Speech:
    """Sends text as it is said."""

    def __init__(self, host: Host, run_number: int) -> None:
        self._host = host
        self._run_number = run_number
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
                message_id = f"m{self._run_number}.{next(self._numbers)}"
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
