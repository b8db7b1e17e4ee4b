"""Pages of sessions and runs."""

import base64
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.ledger.database import Damaged, Row, expanded
from runcontrol_server.ledger.ledger import Ledger, record_of, session_of
from runcontrol_server.ledger.tables import REWOUND, RunColumns
from runcontrol_server.rules import fields, status

T = TypeVar("T")
log = logging.getLogger("runcontrol.ledger")

LAST = 2**62 + 2**61
# In bytes, but for a page of one item.
LARGEST_PAGE = 3 * limits.PAGE
_UNDER_WAY = status.QUEUED, status.RUNNING, status.STOPPING
_RUNS_WITH_SESSIONS = 200
# Their summaries can be large.
_SESSIONS_AT_ONCE = 16


def page_token(kind: str, *numbers: int) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((kind, numbers))).decode()


def read_token(token: str, kind: str, count: int) -> list[int]:
    try:
        found, numbers = msgspec.msgpack.decode(base64.urlsafe_b64decode(token), type=tuple[str, list[int]])
    except (ValueError, msgspec.DecodeError):
        found, numbers = "", []
    if found != kind or len(numbers) != count or not all(-1 <= number <= LAST for number in numbers):
        raise invalid("page_token", "is not one that this list gave")
    return numbers


def fitting(sizes: Sequence[int], most: int) -> int:
    """How many items make a page. The first always does."""
    total = 0
    for index, size in enumerate(sizes[:most]):
        total += size
        if index and total > LARGEST_PAGE:
            return index
    return min(len(sizes), most)


class _Query:
    def __init__(self, tables: str, order: str, oldest_first: bool = False) -> None:
        self.tables = tables
        self.order = order
        self._oldest_first = oldest_first
        self._conditions: list[str] = []
        self._parameters: list[Any] = []

    def where(self, condition: str, *values: Any) -> None:
        """`condition` is SQL from this file, with {} for each value."""
        first = len(self._parameters) + 1
        self._conditions.append(condition.format(*(f"${first + index}" for index in range(len(values)))))
        self._parameters += values

    def whose(self, tenant: str, agent: str, user_id: str) -> None:
        self.where("tenant = {}", tenant)
        if agent:
            self.where("agent = {}", agent)
        if user_id:
            self.where("user_id = {} AND user_id <> ''", user_id)

    def narrow(self, table: str, agent: str, user_id: str) -> None:
        """Like `whose`, written so that the planner stays with the index of the list's order."""
        for column, value in ("agent", agent), ("user_id", user_id):
            if value:
                self.where(f"{table}.{column} || '' = {{}}", value)

    async def count(self, ledger: Ledger) -> int:
        query = expanded(f"SELECT count(*) FROM {self.tables} WHERE {' AND '.join(self._conditions)}")
        return int((await ledger.database.fetch(query, *self._parameters, long=True))[0][0])

    async def page(
        self, ledger: Ledger, columns: str, data: str, token: str, size: int
    ) -> tuple[list[Row], str]:
        """Looks at the sizes of the `data` column first, so that large items are not read only to be cut."""
        beyond, start, direction = (">", 0, "ASC") if self._oldest_first else ("<", LAST, "DESC")
        self.where(f"{self.order} {beyond} {{}}", read_token(token, self.order, 1)[0] if token else start)
        source = (
            f"FROM {self.tables} WHERE {' AND '.join(self._conditions)} ORDER BY {self.order} {direction}"
        )
        source += f" LIMIT ${len(self._parameters) + 1}"
        fetch, most = ledger.database.fetch, fields.page_size(size)
        index = await fetch(
            expanded(f"SELECT length({data}) {source}"), *self._parameters, most + 1, long=True
        )
        taken = fitting([row[0] for row in index], most)
        select = expanded(f"SELECT length({data}), {self.order}, {columns} {source}")
        rows = await fetch(select, *self._parameters, taken, long=True)
        # The rows may have changed between the two queries.
        rows = rows[: fitting([row[0] for row in rows], most)]
        token = page_token(self.order, rows[-1][1]) if rows and len(index) > len(rows) else ""
        return [row[2:] for row in rows], token


def sound(rows: list[Row], read: Callable[[Row], T]) -> list[T]:
    """A list of many sessions leaves out what is damaged. Asking for that by name gives the error."""
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except Damaged as error:
            log.warning("A list leaves out a damaged row: %s", error)
    return found


async def sessions(ledger: Ledger, tenant: str, request: api.ListSessionsRequest) -> api.ListSessionsResponse:
    query = _Query("sessions s LEFT JOIN batches b ON @last_batch", "updated")
    query.whose(tenant, request.agent, request.user_id)
    rows, token = await query.page(ledger, "@session", "summary", request.page_token, request.page_size)
    found = [stored.summary.session for stored in sound(rows, session_of)]
    return api.ListSessionsResponse(sessions=found, next_page_token=token)


async def inbox(ledger: Ledger, tenant: str, request: api.ListInboxRequest) -> api.ListInboxResponse:
    query = _Query("sessions s", "waiting", oldest_first=True)
    query.where("tenant = {} AND waiting > 0", tenant)
    query.narrow("s", request.agent, request.user_id)
    count = await query.count(ledger)
    query.tables += " LEFT JOIN batches b ON @last_batch"
    rows, token = await query.page(ledger, "@session", "summary", request.page_token, request.page_size)
    found = [stored.summary.session for stored in sound(rows, session_of)]
    return api.ListInboxResponse(sessions=found, next_page_token=token, total_count=count)


def _query_of_runs(tenant: str, key: int | None, request: api.ListRunsRequest) -> _Query:
    labels, agent, user_id = list(request.labels.items()), request.agent, request.user_id
    if request.waiting:
        query = _Query("sessions s CROSS JOIN runs r", "s.waiting")
        query.where("s.tenant = {} AND s.waiting > 0 AND r.session = s.key AND r.place = 1", tenant)
        query.where("r.depth = (SELECT max(depth) FROM runs h WHERE h.session = s.key AND h.place = 1)")
        query.narrow("s", agent, user_id)
    elif key is None and request.status in _UNDER_WAY and not request.ended:
        # Few runs have such a status, however many an agent or a label has had.
        query = _Query("runs r", "created")
        query.where("tenant = {}", tenant)
        query.narrow("r", agent, user_id)
    elif key is not None or not (labels or request.ended):
        query = _Query("runs r", "r.ended" if request.ended else "created" if key is None else "number")
        query.whose(tenant, agent, user_id)
    elif labels:
        query = _Query("labels l CROSS JOIN runs r", "r.ended + 0" if request.ended else "l.created")
        query.where(
            "r.session = l.session AND number = l.run AND l.name = {} AND l.value = {}", *labels.pop()
        )
        query.whose(tenant, agent, user_id)
    elif user_id:
        # A user has few runs, so they are sorted. The sum keeps the planner from walking through everyone's.
        query = _Query("runs r", "r.ended + 0")
        query.whose(tenant, agent, user_id)
    else:
        query = _Query("runs r", "r.ended")
        query.where("tenant = {}", tenant)
        query.narrow("r", agent, "")
    if key is not None:
        query.where("r.session = {}", key)
    if request.ended:
        query.where(f"{query.order} > 0")
    # The runs of a deleted session, or of an unfinished fork, have rows too.
    query.where("(SELECT 1 FROM sessions e WHERE e.key = r.session) = 1")
    if request.status:
        # The index of statuses has them in another order than these two lists.
        query.where("status + 0 = {}" if request.ended or request.waiting else "status = {}", request.status)
    if not request.include_rewound:
        query.where(f"place <> {REWOUND}")
    for label in labels:
        query.where(
            "EXISTS (SELECT 1 FROM labels o WHERE o.session = r.session AND o.run = r.number"
            " AND o.name = {} AND o.value = {})",
            *label,
        )
    return query


async def count_runs(ledger: Ledger, tenant: str, request: api.ListRunsRequest) -> int:
    return await _query_of_runs(tenant, None, request).count(ledger)


async def runs(
    ledger: Ledger, tenant: str, key: int | None, request: api.ListRunsRequest
) -> api.ListRunsResponse:
    size = (
        min(fields.page_size(request.page_size), _RUNS_WITH_SESSIONS)
        if request.with_sessions
        else request.page_size
    )
    query = _query_of_runs(tenant, key, request)
    rows, token = await query.page(ledger, "@run, r.record", "record", request.page_token, size)
    records = sound(rows, record_of) if key is None else map(record_of, rows)
    # Damage to the index of labels must not add a run that lacks them.
    found = [record.run for record in records if request.labels.items() <= record.run.labels.items()]
    response = api.ListRunsResponse(runs=found, next_page_token=token)
    if request.with_sessions:
        await _add_sessions(ledger, response, sorted({RunColumns(*row[:-1]).session for row in rows}))
    return response


async def _add_sessions(ledger: Ledger, response: api.ListRunsResponse, keys: list[int]) -> None:
    for start in range(0, len(keys), _SESSIONS_AT_ONCE):
        rows = await ledger.read_listed("sessions_by_key", keys[start : start + _SESSIONS_AT_ONCE])
        for stored in sound([*rows], session_of):
            session = stored.summary.session
            for run in (run for run in response.runs if run.session_id == session.session_id):
                run.session_title = session.title
                run.queue_held = session.queue_held and run.run_id in session.queued_run_ids
                run.waiting = bool(session.open_interrupts) and run.run_id == session.head_run_id
