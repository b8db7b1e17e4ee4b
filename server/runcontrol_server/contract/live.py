"""What the control plane and a worker tell each other during a live call."""

import sys
from typing import Any, Literal

from msgspec import Struct

from runcontrol_server.contract import jsontext
from runcontrol_server.contract.reports import Done, Question, Report, Start

FrameKind = Literal["text", "data", "audio", "image", "speech_started", "speech_ended", "audio_paused"]
_FRAME_OVERHEAD = 200


class Frame(Struct, array_like=True, frozen=True, gc=False):
    """One thing that the caller has sent."""

    kind: FrameKind
    # For "text". For "data" it is the JSON of `value`.
    text: str = ""
    # For "audio" and "image".
    data: bytes = b""
    media_type: str = ""

    @property
    def value(self) -> Any:
        return jsontext.loads(self.text) if self.kind == "data" else None

    @property
    def size(self) -> int:
        """Roughly the memory that it takes."""
        return len(self.data) + sys.getsizeof(self.text) + _FRAME_OVERHEAD

    @property
    def is_media(self) -> bool:
        return self.kind in ("audio", "image")

    @property
    def is_message(self) -> bool:
        return self.kind in ("text", "data")


class Connect(Start):
    """Starts the agent's live function. Its record stands for no run, and only leads to the history."""

    reconnected: bool = False


class Deliver(Struct, tag=True, array_like=True, gc=False):
    ticket: int
    # None means that the caller will send no more.
    frame: Frame | None


class Listening(Report):
    """The agent has asked for its first frame. Until then they wait in the server, for longer."""


class Acknowledge(Report):
    """The agent has dealt with this message without an exchange."""

    frame: Frame


class Taken(Report):
    """The agent has taken the oldest frame that is not media."""


class Play(Report):
    data: bytes
    media_type: str
    author: str


class ClearMedia(Report):
    """What the caller has not yet played is out of date."""


class BeginExchange(Question):
    """The answer is the new run's `Start`. All reports until `EndExchange` are that run's."""

    text: str
    data_json: str


class EndExchange(Report):
    done: Done
    # The caller spoke over the answer.
    barged_in: bool
    # Something of the run may still be at work, which only the end of the connection can stop.
    must_disconnect: bool


Reports = Listening | Acknowledge | Taken | Play | ClearMedia | BeginExchange | EndExchange
