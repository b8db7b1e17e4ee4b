"""The messages between the server and its other processes, in MessagePack."""

import struct
from dataclasses import dataclass
from math import inf

import msgspec
from msgspec import Struct

from runcontrol_server.contract import limits, live, memory, storage
from runcontrol_server.contract import reports as r
from runcontrol_server.system.processes import Process

# Seconds that a run has to unwind, from its cancellation until its worker is killed.
CLEAN_UP = 1.0
# Seconds that a shield can hold the cancellation back.
SHIELD = 10.0
# Seconds between SIGTERM and SIGKILL for what is left when the server has died or its lease has run out.
SERVER_LOST_PATIENCE = 0.5
# The sessions that a worker keeps the history of, and that the server knows it has served.
REMEMBERED_SESSIONS = 2000


@dataclass(slots=True)
class StopClock:
    """When a run is to be cancelled, on the monotonic clock. The server and the worker each keep one."""

    due: float = inf
    shielded_until: float = 0.0

    @property
    def cancel_time(self) -> float:
        return max(self.due, min(self.shielded_until, self.due + SHIELD))


class Config(Struct):
    targets: list[str]
    # Whether each run has its worker to itself.
    isolated: bool
    # US dollars for a million input and output tokens, by model.
    prices: dict[str, tuple[float, float]]
    # Settings for adapters, such as "adk_memory".
    options: dict[str, str]
    otlp_endpoint: str


# With the watchdog

# From the server: when its lease runs out, on the monotonic clock.
DEADLINE = struct.Struct("<d")


class OutOfMemory(Struct):
    """The watchdog is about to kill this keeper's worker."""

    keeper: Process
    reason: str


# With the template


class Recipe(Struct):
    """What to make a template of. All but `config` comes from what an earlier one has found."""

    config: Config
    # The labels of the targets that each worker has to load for itself.
    postponed: list[str] = []
    adapters: list[str] = []
    libraries: list[str] = []
    environment: dict[bytes, bytes] = {}
    sources: dict[str, bytes] = {}
    # Whether to note which files the agents are loaded from.
    notes_inputs: bool = False


class Prepared(Struct, tag=True, array_like=True):
    """The template has loaded these agents, each an Agent message. The rest is for a later `Recipe`."""

    agents: list[bytes]
    # The targets whose import has made this process unfit to be forked: the reason, by label.
    unshareable: dict[str, str]
    adapters: list[str]
    libraries: list[str]
    environment: dict[bytes, bytes]
    sources: dict[str, bytes]


class Broken(r.Report):
    """The agents cannot be loaded."""

    message: str


class ForkWorker(Struct, tag=True, array_like=True):
    """It comes with the new worker's socket."""


class CheckSchemas(Struct, tag=True, array_like=True):
    """It comes with the socket of a process that is to check answers against their schemas."""


class Lesson(r.Report):
    """What a worker has come to need: libraries, and Pydantic models by their modules and names."""

    modules: list[str]
    models: list[tuple[str, str]]


LARGEST_REQUEST = 128 * limits.KIB
Request = ForkWorker | CheckSchemas | Lesson
requests_decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)


# From a worker, besides the reports of its runs


class Forked(r.Report):
    worker: Process
    keeper: Process


class Ready(r.Report):
    """The worker has all the agents."""


class CleaningUp(r.Report):
    """The agent has ended by itself, as `done` says, and the worker now stops what it has left behind."""

    done: r.Done
    # The processes that are to be spared, since the run has completed and meant to leave them.
    left_processes: list[Process]


class Unwound(r.Report):
    """The worker has done what it can for the run."""

    done: r.Done
    # Something of the run may be left, which only the end of the worker can stop.
    worker_must_end: bool = False
    # All has stopped, but that includes background work on which later runs could depend.
    worker_is_damaged: bool = False
    # What a completed run leaves to its session: processes, and tasks or threads in the worker.
    left_processes: list[Process] = msgspec.field(default_factory=list)
    left_inside: bool = False


class StillLeft(r.Report):
    """What is still there of all that completed runs have left. It is sent when that changes."""

    left_processes: list[Process]
    left_inside: bool


# To a worker


class _Order(Struct, tag=True, array_like=True, gc=False):
    pass


class Stop(_Order):
    ticket: int
    # On the monotonic clock, which processes share. A worker may get to read this order only much later.
    due: float
    reason: str


class Pause(_Order):
    """No new step may begin, or with `active` false they may again."""

    ticket: int
    active: bool


class Answer(_Order):
    id: int
    data: bytes | None


class Remember(_Order):
    """The run's end is durable. `past` has no records: they are the run's first `record_count`."""

    ticket: int
    past: storage.Past | None = None
    record_count: int = 0


class Forget(_Order):
    """The session has been deleted."""

    session_key: int


Order = r.Start | live.Connect | live.Deliver | Stop | Pause | Answer | Remember | Forget
# Reports by the ticket of their run. Ticket 0 is the worker itself.
Reports = dict[int, list[r.Report]]

orders_decoder = msgspec.msgpack.Decoder(list[Order])
reports_decoder: msgspec.msgpack.Decoder[Reports] = msgspec.msgpack.Decoder(
    dict[
        int,
        list[
            r.Text | r.Emit | r.SetState | r.SetSecret | r.SetArtifact | r.Spent
            | r.DeferredWrite | r.Shielded | r.AtBoundary | r.BoundToWorker | r.Admit | r.Seal
            | r.Stay | r.LeftBehind | r.AddUndo | r.SetFiles | storage.Reports | memory.Reports | live.Reports
            | Forked | Ready | Broken | Lesson | CleaningUp | Unwound | StillLeft
        ],
    ]
)  # fmt: skip
# msgspec takes no subclass of str, and agents pass them on from their libraries.
_encoder = msgspec.msgpack.Encoder(enc_hook=str.__str__)
encode = _encoder.encode

# On a worker's socket each message follows its length.
LENGTH = struct.Struct("<I")


def frame(message: object) -> bytearray:
    buffer = bytearray(LENGTH.size)
    _encoder.encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer
