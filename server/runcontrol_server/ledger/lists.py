"""Pages of sessions and runs."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.ledger import Ledger, record_of
from runcontrol_server.ledger.rows import REWOUND
from runcontrol_server.rules import fields
from runcontrol_server.stored.v1 import stored_pb2 as stored

LAST = 2**62 + 2**61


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
        if index and total > 3 * limits.PAGE:
            return index
    return min(len(sizes), most)


class _Query:
    def __init__(self, tables: str, order: str) -> None:
        self.tables = tables
        self.order = order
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

    async def page(self, ledger: Ledger, columns: str, token: str, size: int) -> tuple[Sequence[Row], str]:
        """Looks at sizes first, so that a page of large items is not read only to be cut."""
        self.where(f"{self.order} < {{}}", read_token(token, self.order, 1)[0] if token else LAST)
        source = f"FROM {self.tables} WHERE {' AND '.join(self._conditions)} ORDER BY {self.order} DESC"
        source += f" LIMIT ${len(self._parameters) + 1}"
        fetch, most = ledger.database.fetch, fields.page_size(size)
        length = f"length({columns.partition(',')[0]})"
        index = await fetch(f"SELECT {length} {source}", *self._parameters, most + 1, long=True)
        taken = fitting([row[0] for row in index], most)
        rows = await fetch(f"SELECT {columns}, {self.order} {source}", *self._parameters, taken, long=True)
        # The rows may have changed between the two queries.
        rows = rows[: fitting([len(row[0]) for row in rows], most)]
        return rows, page_token(self.order, rows[-1][-1]) if rows and len(index) > len(rows) else ""


async def sessions(ledger: Ledger, tenant: str, request: api.ListSessionsRequest) -> api.ListSessionsResponse:
    query = _Query("sessions", "updated")
    query.whose(tenant, request.agent, request.user_id)
    last = "(SELECT last FROM batches WHERE session = key ORDER BY first DESC LIMIT 1)"
    rows, token = await query.page(ledger, f"summary, {last}", request.page_token, request.page_size)
    found: list[pb.Session] = []
    for data, sequence, _ in rows:
        found.append(stored.Summary.FromString(data).session)
        found[-1].last_sequence = sequence or 0
    return api.ListSessionsResponse(sessions=found, next_page_token=token)


async def runs(
    ledger: Ledger, tenant: str, key: int | None, request: api.ListRunsRequest
) -> api.ListRunsResponse:
    labels = list(request.labels.items())
    if key is not None:
        query = _Query("runs", "number")
        query.where("runs.session = {}", key)
    elif labels:
        query = _Query("labels l CROSS JOIN runs", "l.created")
        query.where(
            "runs.session = l.session AND number = l.run AND l.name = {} AND l.value = {}", *labels.pop()
        )
    else:
        query = _Query("runs", "created")
    query.whose(tenant, request.agent, request.user_id)
    if request.status:
        query.where("status = {}", request.status)
    if not request.include_rewound:
        query.where(f"place <> {REWOUND}")
    for label in labels:
        query.where(
            "EXISTS (SELECT 1 FROM labels o WHERE o.session = runs.session AND o.run = runs.number"
            " AND o.name = {} AND o.value = {})",
            *label,
        )
    rows, token = await query.page(ledger, "record, place", request.page_token, request.page_size)
    return api.ListRunsResponse(runs=[record_of(row).run for row in rows], next_page_token=token)
