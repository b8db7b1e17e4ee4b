"""Reads the rows of runs a page at a time: many small runs at once, or a piece of a large one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.storage import PastPage, PastPiece, ReadPast, Rest
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import READS, Damaged, Row
from runcontrol_server.ledger.ledger import RUNS_AT_ONCE, Ancestor, Ledger
from runcontrol_server.ledger.tables import LOWEST, MESSAGES, RECORDS, ROW_OVERHEAD, RunTable
from runcontrol_server.rules import titles
from runcontrol_server.stored.v1 import stored_pb2 as stored

PAGE = 2 * limits.MIB


def groups(runs: Sequence[Ancestor]) -> Iterator[list[Ancestor]]:
    """Consecutive runs that fit a page together. One that does not fit a page is alone."""
    group: list[Ancestor] = []
    size = 0
    for run in runs:
        if group and (size + run.size > PAGE or len(group) == RUNS_AT_ONCE):
            yield group
            group, size = [], 0
        group.append(run)
        size += run.size
    if group:
        yield group


async def own_rows(ledger: Ledger, key: int, group: list[Ancestor]) -> list[Row]:
    """For each run in order: its effects, which are yet to be checked, its columns and its record."""
    numbers = [run.columns.number for run in group]
    rows = {row[11]: row for row in await ledger.read_listed("whole_runs", numbers, key)}
    if not all(number in rows and tables.is_sound_run(rows[number][1:]) for number in numbers):
        raise await ledger.absence(key, "a run")
    return [rows[number] for number in numbers]


async def rows_of_group(
    ledger: Ledger, key: int, table: RunTable, numbers: list[int]
) -> dict[int, list[Row]]:
    """By run, for runs that fit a page together."""
    by_run = defaultdict[int, list[Row]](list)
    if numbers:
        for row in await ledger.read_listed(
            "rows_of_runs", numbers, key, table=table.name, order=table.order
        ):
            by_run[row[table.run_index]].append(table.check(row))
    return by_run


async def page_of_run(ledger: Ledger, key: int, table: RunTable, run: int, after: Any) -> list[Row]:
    """The run's next rows, past the value `after` of the table's order. There are none at the end."""
    words = {"table": table.name, "order": table.order, "size": table.size}
    index = await ledger.database.fetch(READS["row_index"].format(**words), key, run, after)
    size = taken = 0
    while taken < len(index) and size < PAGE:
        size += index[taken][1] + ROW_OVERHEAD
        taken += 1
    if not taken:
        return []
    bounds = index[0][0], index[taken - 1][0]
    rows = await ledger.database.fetch(READS["row_range"].format(**words), key, run, *bounds, long=True)
    if len(rows) < taken:
        raise await ledger.absence(key, table.noun)
    return [table.check(row) for row in rows]


async def drawn_title(ledger: Ledger, key: int, head: stored.RunRecord | None) -> str:
    """The title that the conversation up to `head` gives."""
    opening = await ledger.lineage(key, head.number, 1, min(head.depth, titles.OPENING_RUNS)) if head else []
    for run in opening:
        for row in await page_of_run(ledger, key, MESSAGES, run.columns.number, LOWEST):
            if title := titles.drawn_from(pb.Message.FromString(row[-1])):
                return title
    return ""


async def past(ledger: Ledger, key: int, question: ReadPast) -> PastPage:
    if question.rest:
        return await _go_on(ledger, key, question.rest)
    high = min(question.high, question.low + RUNS_AT_ONCE - 1)
    group = next(groups(await ledger.lineage(key, question.head, question.low, high)))
    own = await own_rows(ledger, key, group)
    if group[0].size > PAGE:
        return PastPage([PastPiece(own[0][-1], [], [])], Rest(group[0].columns.number, LOWEST, LOWEST))
    runs = [run.columns for run in group]
    messages = await rows_of_group(ledger, key, MESSAGES, [run.number for run in runs if run.message_count])
    records = await rows_of_group(ledger, key, RECORDS, [run.number for run in runs if run.record_count])
    for run in runs:
        # An active run may have more by now.
        if len(messages[run.number]) < run.message_count or len(records[run.number]) < run.record_count:
            raise Damaged(f"the history of run {run.run_id!r}")
    pieces = zip(own, runs, strict=True)
    return PastPage([_piece(row[-1], messages[run.number], records[run.number]) for row, run in pieces])


async def _go_on(ledger: Ledger, key: int, rest: Rest) -> PastPage:
    if rest.message is not None and (
        rows := await page_of_run(ledger, key, MESSAGES, rest.run, rest.message)
    ):
        return PastPage([_piece(b"", rows, [])], Rest(rest.run, rows[-1][2], rest.record))
    if rows := await page_of_run(ledger, key, RECORDS, rest.run, rest.record):
        return PastPage([_piece(b"", [], rows)], Rest(rest.run, None, rows[-1][2]))
    return PastPage([])


def _piece(record: bytes, messages: list[Row], records: list[Row]) -> PastPiece:
    return PastPiece(record, [row[-1] for row in messages], [(row[3], row[4], row[-1]) for row in records])
