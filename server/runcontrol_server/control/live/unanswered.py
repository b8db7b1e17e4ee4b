"""What an agent has been sent and has opened no exchange for, which its next connection gets again."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from heapq import merge
from math import inf
from typing import NamedTuple

from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.live import BeginExchange, Frame

# Speech is kept for longer if the caller has marked its start. Otherwise most of it is silence.
_MARKED_SECONDS, _UNMARKED_SECONDS = 60, 10
_MOST_SPEECH = 4 * limits.MIB
# A model reports a barge-in only when the caller has been speaking for a moment.
_SECONDS_BEFORE_BARGE_IN = 2


class _Sent(NamedTuple):
    number: int
    frame: Frame
    at: float
    messages_before: int


class Unanswered:
    """An agent may take several messages before it opens an exchange, so the two are paired by their text."""

    def __init__(self) -> None:
        # How many things the caller has said or typed that the agent has taken, each counted once.
        self.inputs_taken = 0
        self._count = self._message_count = self._last_taken = 0
        self._messages, self._speech = deque[_Sent](), deque[_Sent]()
        self._messages_size = self._speech_size = 0
        # The frames, other than media, that the worker has and that its agent has not taken.
        self._untaken = deque[_Sent]()
        # Whether the speech that is kept begins in the middle of an utterance.
        self._was_speaking = False
        self._barged_in_at = inf

    @property
    def size(self) -> int:
        return self._messages_size + self._speech_size

    @property
    def never_taken(self) -> list[Frame]:
        return [sent.frame for sent in self._untaken if sent.number > self._last_taken]

    @property
    def settled_messages(self) -> int:
        """So many of the call's first messages need not be sent again."""
        return self._messages[0].messages_before if self._messages else self._message_count

    @property
    def first_untaken(self) -> int:
        return self._untaken[0].number if self._untaken else self._count + 1

    def note_sent(self, frame: Frame) -> None:
        self._count += 1
        sent = _Sent(self._count, frame, time.monotonic(), self._message_count)
        if not frame.is_media:
            self._untaken.append(sent)
        if frame.is_message:
            self._message_count += 1
            self._messages.append(sent)
            self._messages_size += frame.size
        elif frame.kind != "image":
            self._speech.append(sent)
            self._speech_size += frame.size
            self._forget_old_speech(sent.at)

    def note_taken(self) -> None:
        sent = self._untaken.popleft()
        if sent.number > self._last_taken:
            self._last_taken = sent.number
            self.inputs_taken += sent.frame.is_message or sent.frame.kind == "speech_ended"
        # An agent that takes this much without an exchange is not going to open one for it.
        while (
            len(self._messages) > limits.LIVE_WAITING_FRAMES or self._messages_size > limits.LIVE_WAITING_TEXT
        ) and self._messages[0].number <= self._last_taken:
            self._forget_message(self._messages[0])

    def acknowledge(self, frame: Frame) -> None:
        if sent := next((sent for sent in self._messages if sent.frame == frame), None):
            self._forget_message(sent)

    def begin_exchange(self, exchange: BeginExchange, first_untaken: int) -> None:
        """Forgets what it is for, and all before that. `first_untaken` is from when it was asked for."""
        taken = [sent for sent in self._messages if sent.number < first_untaken]
        last = _last_message_in(exchange, taken)
        starts = (sent.number for sent in self._speech if sent.frame.kind == "speech_started")
        messages_end = last or min(next(starts, first_untaken), first_untaken - 1)
        for sent in taken:
            if sent.number <= messages_end:
                self._forget_message(sent)
        self._forget_speech_before(last or first_untaken)
        self._barged_in_at = inf

    def note_barge_in(self) -> None:
        self._barged_in_at = min(self._barged_in_at, time.monotonic())

    def end_exchange(self) -> None:
        """What was said during it was part of it, unless that began anew or cut it off."""
        since = self._barged_in_at - _SECONDS_BEFORE_BARGE_IN
        first = next((sent for sent in self._speech if sent.frame.kind == "speech_started"), None)
        first = first or next((sent for sent in self._speech if sent.at >= since), None)
        self._forget_speech_before(first.number if first else inf)

    def forget_speech(self) -> bool:
        """Tells whether there was any."""
        had_speech = bool(self._speech)
        self._forget_speech_before(inf)
        return had_speech

    def again(self) -> Iterator[Frame]:
        """The frames for a new connection."""
        if self._was_speaking:
            number = self._speech[0].number if self._speech else self._count
            self._speech.appendleft(_Sent(number, Frame("speech_started"), time.monotonic(), 0))
            self._speech_size += self._speech[0].frame.size
            self._was_speaking = False
        kept = list(merge(self._messages, self._speech, key=lambda sent: sent.number))
        self._untaken = deque(sent for sent in kept if not sent.frame.is_media)
        return (sent.frame for sent in kept)

    def _forget_message(self, sent: _Sent) -> None:
        self._messages.remove(sent)
        self._messages_size -= sent.frame.size

    def _forget_old_speech(self, now: float) -> None:
        while self._speech:
            first = self._speech[0]
            is_marked = self._was_speaking or first.frame.kind == "speech_started"
            seconds = _MARKED_SECONDS if is_marked else _UNMARKED_SECONDS
            if self._speech_size <= _MOST_SPEECH and first.at > now - seconds:
                return
            self._forget_speech_before(first.number + 1)

    def _forget_speech_before(self, number: float) -> None:
        while self._speech and self._speech[0].number < number:
            frame = self._speech.popleft().frame
            self._speech_size -= frame.size
            if frame.kind in ("speech_started", "speech_ended"):
                self._was_speaking = frame.kind == "speech_started"


def _last_message_in(exchange: BeginExchange, messages: list[_Sent]) -> int:
    """The number of the last message that the exchange was opened with, or 0. An agent may join several."""
    inputs = exchange.text.strip().casefold(), exchange.data_json.casefold()
    texts = [(sent.number, _comparable(sent.frame)) for sent in messages]
    if equal := next((number for number, text in texts if text in inputs), 0):
        return equal
    last, rest = 0, " ".join(inputs)
    for number, text in texts:
        if text in rest:
            last, rest = number, rest.partition(text)[2]
    return last


def _comparable(message: Frame) -> str:
    text = message.text
    if message.kind == "data":
        with suppress(ValueError, TypeError):
            text = jsontext.dumps(message.value)
    return text.strip().casefold()
