"""Pages of messages. All the pages of one listing show the ledger as of the same event."""

from bisect import insort
from dataclasses import astuple, dataclass

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import invalid, no_run
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.ledger.ledger import RUNS_AT_ONCE, Ancestor, Ledger, StoredSession
from runcontrol_server.ledger.lists import LARGEST_PAGE, LAST, fitting, page_token, read_token
from runcontrol_server.rules import fields
from runcontrol_server.rules.transcript import Transcript, declined_messages
from runcontrol_server.stored.v1 import stored_pb2 as stored

# A page token for a response that had no room for even the first message.
FROM_THE_START = "start"


@dataclass
class _Cursor:
    sequence: int
    head: int
    # The last message given: its run's depth, and its position in that run.
    depth: int
    position: int


@dataclass(frozen=True, slots=True)
class _Item:
    depth: int
    run: int
    position: int
    size: int
    # Set for a message that is not stored as one.
    message: pb.Message | None = None


class _Window:
    """Of messages that come in any order, it keeps a page's worth past a position, and one more."""

    def __init__(self, head: stored.RunRecord, after: int, backwards: bool, wanted: int) -> None:
        # In the page's order.
        self.items: list[_Item] = []
        self._head = head
        self._sign = -1 if backwards else 1
        self._after = after
        self._wanted = wanted
        self._size = 0
        self.is_full = False

    def add(self, position: int, message: pb.Message) -> None:
        if self._sign * position <= self._sign * self._after:
            return
        item = _Item(self._head.depth, self._head.number, position, message.ByteSize(), message)
        insort(self.items, item, key=lambda item: self._sign * item.position)
        self._size += item.size
        while len(self.items) > self._wanted or (
            len(self.items) > 2 and self._size - self.items[-1].size > LARGEST_PAGE
        ):
            self._size -= self.items.pop().size
            self.is_full = True


class _Listing:
    def __init__(
        self, ledger: Ledger, key: int, head: stored.RunRecord, cursor: _Cursor, backwards: bool
    ) -> None:
        self._ledger = ledger
        self._key = key
        self._head = head
        self._cursor = cursor
        self._backwards = backwards
        self._sql_words = (
            {"direction": "DESC", "beyond": "<"} if backwards else {"direction": "ASC", "beyond": ">"}
        )

    async def index(self, lowest: int, wanted: int) -> list[_Item]:
        """The items past the cursor, in the page's order: a page of `wanted - 1` and more, if there are."""
        head, cursor = self._head, self._cursor
        stored_head = bool(head.depth and 0 < head.last_sequence <= cursor.sequence)
        highest = head.depth if stored_head else head.depth - 1
        items: list[_Item] = []
        if self._backwards and cursor.depth == head.depth:
            items += await self._unstored(stored_head, wanted)
        low, high = (lowest, min(cursor.depth, highest)) if self._backwards else (cursor.depth, highest)
        while low <= high and not _fill_a_page(items, wanted):
            count = min(wanted - len(items), RUNS_AT_ONCE, high - low + 1)
            first = high - count + 1 if self._backwards else low
            items += await self._stored(first, first + count - 1, wanted)
            low, high = (low, high - count) if self._backwards else (low + count, high)
        if not (self._backwards or _fill_a_page(items, wanted)):
            items += await self._unstored(stored_head, wanted)
        return items

    async def _stored(self, low: int, high: int, wanted: int) -> list[_Item]:
        items: list[_Item] = []
        lineage = await self._ledger.lineage(self._key, self._head.number, low, high)
        for after, numbers in self._stretches(lineage[::-1] if self._backwards else lineage):
            if len(items) == wanted:
                break
            for size, *columns in await self._ledger.read_listed(
                "message_index", numbers, self._key, after, wanted - len(items), **self._sql_words
            ):
                if not tables.has_sound_columns(columns):
                    raise Damaged(tables.MESSAGES.noun)
                _, run, position, depth, _ = columns
                items.append(_Item(depth, run, position, size))
        return items

    def _stretches(self, runs: list[Ancestor]) -> list[tuple[int, list[int]]]:
        """Groups the numbers of runs that one query can read in the order of the table's key, with no sort.

        Each group comes after the position that its messages must be past. Numbers follow the conversation's
        order, except where a run started ahead of one that was queued.
        """
        cursor, stretches = self._cursor, list[tuple[int, list[int]]]()
        start, previous = LAST if self._backwards else -1, 0
        for run in (ancestor.columns for ancestor in runs):
            after = cursor.position if run.depth == cursor.depth else start
            is_in_order = run.number < previous if self._backwards else run.number > previous
            if not (stretches and stretches[-1][0] == after and is_in_order):
                stretches.append((after, []))
            stretches[-1][1].append(run.number)
            previous = run.number
        return stretches

    async def _unstored(self, stored_head: bool, wanted: int) -> list[_Item]:
        """The head's messages that its events give: all while it is active, or those that a decline adds."""
        head, cursor = self._head, self._cursor
        window = _Window(head, cursor.position if cursor.depth == head.depth else -1, self._backwards, wanted)
        if not stored_head:
            await self._fold(window)
        elif 0 < head.declined_sequence <= cursor.sequence:
            declined = declined_messages(head.number, head.run.run_id, list(head.waiting_calls))
            for position, message in enumerate(declined, 2**40):
                window.add(position, message)
        return window.items

    async def _fold(self, window: _Window) -> None:
        transcript, until = Transcript(self._head, window.add), self._cursor.sequence
        async for batch in self._ledger.batches_of_run(self._key, self._head, until):
            for event in batch.events().events[: until + 1 - batch.first]:
                transcript.apply(event)
            if window.is_full and not (self._backwards or transcript.is_hearing):
                last = window.items[-1].position
                if all(position > last for position, _ in transcript.unsettled()):
                    return
        for position, message in transcript.unsettled():
            window.add(position, message)

    async def fetch(self, items: list[_Item]) -> list[pb.Message]:
        unstored = [item.message for item in items if item.message]
        places = sorted((item.depth, item.position) for item in items if not item.message)
        if not places:
            return unstored
        numbers = {item.run for item in items if not item.message}
        positions = [position for _, position in places]
        rows = await self._ledger.read_listed(
            "message_range", numbers, self._key, *places[0], *places[-1], min(positions), max(positions)
        )
        if len(rows) != len(places):
            raise await self._ledger.absence(self._key, tables.MESSAGES.noun)
        ordered = sorted(
            map(tables.MESSAGES.check, rows), key=lambda row: (row[3], row[2]), reverse=self._backwards
        )
        found = [pb.Message.FromString(row[-1]) for row in ordered]
        return unstored + found if self._backwards else found + unstored


def _fill_a_page(items: list[_Item], wanted: int) -> bool:
    """Whether they are a page and one more."""
    return len(items) > fitting([item.size for item in items], wanted - 1)


async def messages(
    ledger: Ledger, session: StoredSession, request: api.ListMessagesRequest
) -> api.ListMessagesResponse:
    key, backwards = session.address.key, request.newest_first
    kind = f"messages {key} {request.run_id} {backwards}"
    token = "" if request.page_token == FROM_THE_START else request.page_token
    if token:
        cursor = _Cursor(*read_token(token, kind, 4))
        if cursor.head > session.summary.run_count or cursor.sequence > session.summary.session.last_sequence:
            raise invalid("page_token", "is not one that this list gave")
    else:
        cursor = _Cursor(
            session.summary.session.last_sequence, session.summary.head, 0, LAST if backwards else -1
        )
    response = api.ListMessagesResponse(last_sequence=cursor.sequence)
    head = await ledger.run(key, request.run_id or cursor.head)
    if head is None:
        if request.run_id:
            raise no_run(request.run_id)
        return response
    lowest = head.depth if request.run_id else 1
    if not token:
        cursor.depth = head.depth if backwards else lowest
    elif not lowest <= cursor.depth <= head.depth:
        raise invalid("page_token", "is not one that this list gave")
    listing, most = _Listing(ledger, key, head, cursor, backwards), fields.page_size(request.page_size)
    index = await listing.index(lowest, most + 1)
    page = index[: fitting([item.size for item in index], most)]
    found = await listing.fetch(page)
    # A run's rows begin with the results of the calls declined before it, which belong to the run before.
    response.messages.extend(message for message in found if request.run_id in ("", message.run_id))
    if len(index) > len(page):
        cursor.depth, cursor.position = page[-1].depth, page[-1].position
        response.next_page_token = page_token(kind, *astuple(cursor))
    return response
