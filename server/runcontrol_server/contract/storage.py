"""The reports that store a run's bulky data, and the questions that read the ledger."""

from msgspec import Struct

from runcontrol_server.contract.reports import Question, Report


class Record(Report):
    data: bytes


class PutBlob(Report):
    blob_id: str
    data: bytes
    artifact_name: str = ""


class ReadBlob(Question):
    blob_id: str


class ReadVersions(Question):
    name: str


class ReadPast(Question):
    """Asks for the `Past` runs that lead to run `head`, at depths `low` to `high`."""

    head: int
    low: int
    high: int


class Past(Struct, array_like=True, gc=False):
    """A run of the conversation, as a worker caches it."""

    record: bytes
    messages: list[bytes]
    records: list[bytes]


Reports = Record | PutBlob | ReadBlob | ReadVersions | ReadPast
