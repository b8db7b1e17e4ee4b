"""The reports that store a run's bulky data, and the questions that read the ledger."""

from collections.abc import Iterator

from msgspec import Struct

from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Question, Report

# Blobs and private records travel, and are stored, in parts of this size.
PART = limits.MIB


def parts(data: bytes) -> Iterator[bytes]:
    """The last is always short, and so shows that it is the last."""
    return (data[start : start + PART] for start in range(0, len(data) + 1, PART))


class Record(Report):
    """A private record, or one part of it."""

    data: bytes
    # The same for all the parts of one record, since threads can send several at once.
    series: int = 0
    last: bool = True


class PutBlob(Report):
    blob_id: str
    part: int
    data: bytes
    artifact_name: str = ""


class AwaitStored(Question):
    """It asks nothing, but like any question is answered once all before it is durable."""


class ReadBlob(Question):
    blob_id: str
    part: int


class ReadVersions(Question):
    name: str


class Rest(Struct, array_like=True, gc=False):
    """What is left of a run that is too large for one page: its rows past these positions."""

    run: int
    # None once all its messages have been given.
    message: int | None
    record: int


class ReadPast(Question):
    """Asks for a `PastPage` of `rest`, or else of the runs that lead to `head`, at depths `low` to `high`."""

    head: int
    low: int
    high: int
    rest: Rest | None = None


class PastPiece(Struct, array_like=True, gc=False):
    # Empty if it goes on with the run before.
    record: bytes
    messages: list[bytes]
    # Each is a `Record`'s series, whether it is the last of it, and its data.
    records: list[tuple[int, int, bytes]]


class PastPage(Struct, array_like=True, gc=False):
    """It begins with the lowest run that was asked for, and need not reach the highest."""

    pieces: list[PastPiece]
    rest: Rest | None = None


class Past(Struct, array_like=True, gc=False):
    """A run of the conversation, as a worker caches it."""

    record: bytes
    messages: list[bytes]
    records: list[bytes]


Reports = Record | PutBlob | AwaitStored | ReadBlob | ReadVersions | ReadPast
