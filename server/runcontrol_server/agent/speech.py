"""The messages that a run is streaming."""

from collections.abc import Hashable
from itertools import count

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.host import Host, OpenMessage
from runcontrol_server.agent.values import within
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Emit

_LONGEST_DELTA = 64 * limits.KIB


def printable(text: str) -> str:
    """Protobuf refuses half a surrogate pair, which a model's stream can contain."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Speech:
    def __init__(self, host: Host, run_number: int) -> None:
        self._host = host
        self._run_number = run_number
        self._numbers = count(1)
        self._open: dict[Hashable, OpenMessage] = {}

    def say(self, text: str, author: str, reasoning: bool, key: Hashable) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a run can say only a string, not {type(text).__name__}")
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
        if message := self._open.pop(key, None):
            event = pb.Event(message_ended=pb.MessageEnded(message_id=message.id, text=text))
            self._host.send(Emit(event.SerializeToString()), len(text or ""))
