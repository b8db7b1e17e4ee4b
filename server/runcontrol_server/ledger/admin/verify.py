"""Checks every row against its checksum, and every session against its events."""

from collections import Counter
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from runcontrol_server.contract.storage import PART
from runcontrol_server.ledger import rows, tables
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.admin.replay import Disagreement, Replay
from runcontrol_server.ledger.admin.search import check_document
from runcontrol_server.ledger.database import MAINTENANCE, Damaged, Row
from runcontrol_server.ledger.ledger import session_of

# Queries whose rows are all damage: a session's key, and the word for {}.
_FINDINGS: list[tuple[str, tuple[int, ...], str]] = [
    ("broken_blobs", (PART,), "the blob {} is not whole"),
    ("lost_artifacts", (), "an artifact has lost its content, the blob {}"),
    ("misplaced_writes", (), "the state written by run {!r} did not move with it"),
    ("lost_vectors", (), "a memory has lost its vectors"),
    ("miscounted_runs", (), "a message, a private record, a write or a blob of run {!r} is missing"),
    ("miscounted_sessions", (), "a part of its initial state is missing"),
    ("leftovers", (), "its {} were left behind"),
]
_NO_SESSION = -1
# Where a row has its session's key, if not first.
_KEY_INDEX = {"sessions": 3, "runs": 9, "labels": 1, "writes": 4, "memories": 4, "erasures": 2, "endings": 2}


async def _name_of(connection: AdminConnection, key: int) -> str:
    if key == _NO_SESSION:
        return "In the order of endings"
    found = await connection.fetch(MAINTENANCE["session_name"], key)
    return f"In {rows.session_name(*found[0])}" if found else "In a deleted session"


async def _keys_of(connection: AdminConnection, table: str, row: Row) -> set[int]:
    if table in ("ending_rounds", "webhook", "deliveries"):
        return {_NO_SESSION}
    if table != "blobs":
        return {row[_KEY_INDEX.get(table, 0)]}
    return {key for (key,) in await connection.fetch(MAINTENANCE["sessions_of_blob"], row[0])} or {0}


async def verify(connection: AdminConnection, checked: Counter[str]) -> AsyncIterator[str]:
    """Gives a line for each finding. A session's replay stops at its first, since others follow from it."""
    await connection.snapshot()
    await connection.refuse_older_format()
    for finding in await connection.corruption():
        yield f"In the database: {finding}"
    damaged: set[int] = set()
    for table, is_sound in tables.CHECKS.items():
        failing = Counter[int]()
        async for row in connection.scan(table):
            if not is_sound(row):
                failing.update(await _keys_of(connection, table, row))
        for key, count in failing.items():
            yield f"{await _name_of(connection, key)}: wrong checksums in the table {table}: {count}"
        damaged.update(failing)
    after = tables.LOWEST
    while page := await connection.fetch(MAINTENANCE["sessions_after"], after):
        for after, runs in page:
            checked.update(sessions=1, runs=runs)
            if after not in damaged and (problem := await _replay(connection, after, runs, checked)):
                yield f"{await _name_of(connection, after)}: {problem}"
    for query, parameters, finding in _FINDINGS:
        async for key, word in connection.stream(MAINTENANCE[query], *parameters):
            yield f"{await _name_of(connection, key)}: {finding.format(word)}"


async def _replay(connection: AdminConnection, key: int, runs: int, checked: Counter[str]) -> str:
    """Gives the problem, if there is one."""
    try:
        (row,) = await connection.fetch(MAINTENANCE["session_by_key"], key)
        session = session_of(row)
        replay = Replay(connection, session.address)
        await replay.play()
        await replay.compare(session.summary, session.owner, runs)
        await check_document(connection, session)
    except Disagreement as disagreement:
        return str(disagreement)
    except Damaged as damage:
        return f"a row is missing from {damage.what}"
    except (DecodeError, TypeError, ValueError):
        return "a row cannot be decoded"
    checked.update(events=replay.sequence)
    return ""
