"""The messages between the server and a worker: length-prefixed MessagePack on a socket pair."""

import struct
from dataclasses import dataclass
from math import inf

import msgspec
from msgspec import Struct

from runcontrol_server.contract import reports as r

LENGTH = struct.Struct("<I")
TICKET = struct.Struct("<Q")

# The stop ladder, in seconds after the run's task is first cancelled.
CANCEL_AGAIN = 0.4
INTERRUPT = 0.5
KILL = 1.5
# How long a shield can hold the ladder back.
SHIELD = 10.0

BEAT = 0.1


class Config(Struct):
    targets: list[str]
    # US dollars for a million input and output tokens, by model.
    prices: dict[str, tuple[float, float]] = {}
    # Settings for adapters, such as "adk_memory".
    options: dict[str, str] = {}
    otlp_endpoint: str = ""


class Ready(r.Report):
    """The agents are loaded: each is an Agent message. `modules` are the adapters that they needed."""

    agents: list[bytes]
    modules: list[str]


class Unfit(r.Report):
    """The worker could not load the agents."""

    message: str


class Beat(r.Report):
    """The worker's loop is turning."""


class Tainted(r.Report):
    """Code was interrupted at an arbitrary point, so shared objects may be damaged."""


class Order(Struct, tag=True, array_like=True, gc=False):
    pass


class Stop(Order):
    ticket: int
    # On the monotonic clock, which processes share. A worker may get to read this order only much later.
    due: float
    reason: str


class Answer(Order):
    id: int
    data: bytes | None


class Ended(Order):
    """The run's end is durable. `past` has no records: they are the run's first `record_count`."""

    ticket: int
    past: r.Past | None = None
    record_count: int = 0


Orders = list[r.Start | Stop | Answer | Ended]
# Reports by the ticket of their run. Ticket 0 is the worker itself.
Reports = dict[int, list[r.Report]]

orders_decoder = msgspec.msgpack.Decoder(Orders)
reports_decoder: msgspec.msgpack.Decoder[Reports] = msgspec.msgpack.Decoder(
    dict[
        int,
        list[
            r.Text | r.Emit | r.SetState | r.Record | r.PutBlob | r.SetArtifact | r.Spent | r.Did
            | r.Shielded | r.Done | r.Admit | r.Seal | r.ReadBlob | r.ReadVersions | r.ReadPast
            | Ready | Unfit | Beat | Tainted
        ],
    ]
)  # fmt: skip
# msgspec takes no subclass of str, and agents pass them on from their libraries.
_encoder = msgspec.msgpack.Encoder(enc_hook=str.__str__)


def frame(message: object) -> bytearray:
    buffer = bytearray(LENGTH.size)
    _encoder.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer


@dataclass(slots=True)
class StopClock:
    """When a run's ladder begins. The server and the worker each keep one."""

    due: float = inf
    shielded_until: float = 0.0

    @property
    def begins(self) -> float:
        return max(self.due, min(self.shielded_until, self.due + SHIELD))
