"""The reports that write long-term memory, and the questions that read it."""

from typing import Literal

from msgspec import Struct

from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Question, Report

# An item's namespace and key together.
NAME = 2 * limits.KIB
# An item's value, words and vectors together.
ITEM = 8 * limits.MIB
# A question names, and a report writes, at most so many items.
ITEMS_AT_ONCE = 256
# An answer or a report takes no more items once it is this large.
PAGE = 2 * limits.MIB
# One question looks at no more than so many writes, and for no more than so many needles.
LARGEST_WINDOW = 8192
NEEDLES = 8
# What a write is taken to cost beyond its bytes, for its entries in the indexes.
ROW_COST = limits.KIB
# Times are microseconds since the epoch. A deletion is a write that has always been expired.
NEVER, DELETED = 2**62, 0

Column = Literal["namespace", "sketches", "words", "value"]
# Where a write comes in a search: its namespace, when its item was created, and its number.
Place = tuple[bytes, int, int]


class Entry(Struct, array_like=True, gc=False):
    """One write of an item."""

    # Each label is followed by a zero byte, so that these sort and share prefixes as the labels do.
    namespace: bytes
    key: bytes
    created: int
    updated: int
    expires: int
    # How far a refresh puts `expires` off, or 0.
    lifetime: int = 0
    # JSON. Like the next two it has no tab or line break, which part the lines of a `Scanned`.
    value: str = ""
    words: str = ""
    sketches: str = ""
    extra: bytes = b""
    vectors: bytes = b""
    # The ledger gives it. A later write has a higher one.
    number: int = 0

    @property
    def size(self) -> int:
        texts = self.value, self.words, self.sketches
        return sum(map(len, (self.namespace, self.key, self.extra, self.vectors, *map(str.encode, texts))))


class PutMemories(Report):
    space: str
    entries: list[Entry]


class RefreshMemories(Report):
    """Each is a write's number, and a later time for it to expire."""

    space: str
    expiries: list[tuple[int, int]]


class ReadMemories(Question):
    """Asks for `Entries`: the latest live write of each namespace and key, or else the numbered writes."""

    space: str
    names: list[tuple[bytes, bytes]] = []  # noqa: RUF012
    numbers: list[int] = []  # noqa: RUF012
    with_vectors: bool = False


class Entries(Struct, array_like=True, gc=False):
    entries: list[Entry]
    # They answer for so many of the names or numbers, from the first.
    count: int


class ScanMemories(Question):
    """Asks for a `Scanned` of the next `window` writes after a place, in namespaces below `end`."""

    space: str
    after: Place
    end: bytes
    window: int
    now: int
    columns: list[Column]
    # An item is left out unless its value has all of these texts, and its words have any of those.
    in_value: list[str]
    in_words: list[str]


class Scanned(Struct, array_like=True, gc=False):
    # A line for each write that is an item's current one: its number and the columns, with tabs between.
    lines: str
    # None if nothing follows.
    reached: Place | None


Reports = PutMemories | RefreshMemories | ReadMemories | ScanMemories
