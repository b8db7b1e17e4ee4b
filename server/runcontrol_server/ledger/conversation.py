"""Pages of messages. All the pages of one listing show the ledger as of the same event."""

from dataclasses import astuple, dataclass

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import invalid, no_run
from runcontrol_server.ledger.ledger import Ledger, StoredSession
from runcontrol_server.ledger.lists import LAST, fitting, page_token, read_token
from runcontrol_server.rules import fields
from runcontrol_server.rules.transcript import declined_messages
from runcontrol_server.stored.v1 import stored_pb2 as stored

_RUNS_AT_ONCE = 256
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
        """At least `wanted` items past the cursor, if there are that many, in the page's order."""
        head, cursor = self._head, self._cursor
        stored_head = bool(head.depth and 0 < head.last_sequence <= cursor.sequence)
        highest = head.depth if stored_head else head.depth - 1
        unstored = (
            await self._unstored(stored_head) if not self._backwards or cursor.depth == head.depth else []
        )
        items = unstored[::-1] if self._backwards else []
        low, high = (lowest, min(cursor.depth, highest)) if self._backwards else (cursor.depth, highest)
        while low <= high and len(items) < wanted:
            count = min(wanted - len(items), _RUNS_AT_ONCE, high - low + 1)
            first = high - count + 1 if self._backwards else low
            numbers = await self._ledger.lineage(self._key, head.number, first, first + count - 1)
            rows = await self._ledger.read_runs(
                "message_index", numbers, self._key, cursor.depth, cursor.position, wanted, **self._sql_words
            )
            items += [_Item(*row) for row in rows]
            low, high = (low, high - count) if self._backwards else (low + count, high)
        return items if self._backwards else items + unstored

    async def _unstored(self, stored_head: bool) -> list[_Item]:
        """The head's messages that have no rows: all while it is active, or those that a decline adds."""
        head, cursor = self._head, self._cursor
        messages: dict[int, pb.Message] = {}
        if not stored_head:
            transcript = await self._ledger.transcript(self._key, head, cursor.sequence, messages.__setitem__)
            messages.update(transcript.unsettled())
        elif 0 < head.declined_sequence <= cursor.sequence:
            messages.update(
                enumerate(declined_messages(head.number, head.run.run_id, list(head.waiting_calls)), 2**40)
            )
        items = [
            _Item(head.depth, head.number, position, message.ByteSize(), message)
            for position, message in sorted(messages.items())
        ]
        if cursor.depth != head.depth:
            return items
        return [
            item
            for item in items
            if (item.position < cursor.position if self._backwards else item.position > cursor.position)
        ]

    async def fetch(self, items: list[_Item]) -> list[pb.Message]:
        unstored = [item.message for item in items if item.message]
        places = sorted((item.depth, item.position) for item in items if not item.message)
        if not places:
            return unstored
        numbers = {item.run for item in items}
        rows = await self._ledger.read_runs("message_range", numbers, self._key, *places[0], *places[-1])
        ordered = sorted(rows, key=lambda row: (row[0], row[1]), reverse=self._backwards)
        found = [pb.Message.FromString(row[2]) for row in ordered]
        return unstored + found if self._backwards else found + unstored


async def messages(
    ledger: Ledger, session: StoredSession, request: api.ListMessagesRequest
) -> api.ListMessagesResponse:
    key, backwards = session.address.key, request.newest_first
    kind = f"messages {key} {request.run_id} {backwards}"
    token = "" if request.page_token == FROM_THE_START else request.page_token
    if token:
        cursor = _Cursor(*read_token(token, kind, 4))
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
