"""A flipped bit fails its own session by name, and is never taken for something that is missing."""

import asyncio
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.memory import ReadMemories
from runcontrol_server.contract.storage import ReadPast
from runcontrol_server.ledger import conversation, history, tables
from runcontrol_server.ledger.admin.sqlite import SqliteAdmin
from runcontrol_server.ledger.admin.verify import verify
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.ledger.ledger import Ledger
from tests.agents.scripted import script
from tests.harness import new_id, refused
from tests.ledger.commands import fails, succeeds
from tests.ledger.tampering import flip, flipped

TALK = "(SELECT key FROM sessions WHERE session_id = 'talk')"
# One row of each table, on which the session "talk" depends.
ROWS = {
    "sessions": "session_id = 'talk'",
    "batches": f"session = {TALK} AND run = 2",
    "runs": f"session = {TALK} AND number = 1",
    "labels": f"session = {TALK}",
    "messages": f"session = {TALK} AND run = 1 AND position = 1",
    "records": f"session = {TALK} AND run = 1 AND position = 0",
    "writes": f"session = {TALK} AND run = 2 AND blob_id <> ''",
    "blob_links": f"session = {TALK} AND run = 2 AND size = 3",
    "blobs": "data = CAST('two' AS BLOB)",
    "memories": f"session = {TALK}",
    "memory_vectors": f"session = {TALK}",
    "search_documents": f"session = {TALK}",
    "receipts": f"session = {TALK} AND name = 'cancel:stop'",
    "endings": f"session = {TALK} AND run = 1",
    "ending_rounds": "TRUE",
    "webhook": "TRUE",
    "deliveries": "TRUE",
}
# An owner that no replica answers to is recovered from, and a wrong size only changes how reads are paged.
HARMLESS = {("sessions", "owner"), ("runs", "size")}
# A sender is replaced like an owner, an ending's id only breaks ties, and the database checks the webhook's.
HARMLESS |= {("webhook", "sender"), ("endings", "id"), ("webhook", "id")}


async def readings(ledger):
    """What an agent or a caller can learn of the session. A reading that finds damage gives None."""
    try:
        session = await ledger.session("", "talk")
    except Damaged:
        return [None]
    address, key = session.address, session.address.key

    async def past():
        head = await ledger.run(key, session.summary.head)
        return await history.past(ledger, key, ReadPast(0, head.number, 1, head.depth))

    async def events():
        return await ledger.batches(key, 0)

    async def notes():
        blob_id = next(blob.blob_id for blob in session.summary.session.artifacts if blob.name == "notes")
        return [part async for part in ledger.blob(address, blob_id)]

    found = []
    for reading in (
        past(),
        events(),
        notes(),
        ledger.values(address),
        ledger.versions(address, "notes"),
        ledger.memories.read("", ReadMemories(0, "", [(b"notes\0", b"kept")], with_vectors=True)),
        ledger.run(key, "first"),
        ledger.receipt(key, "cancel:stop"),
        conversation.messages(ledger, session, api.ListMessagesRequest()),
    ):
        try:
            found.append([await reading])
        except Damaged:
            found.append(None)
    return found


async def examine(file):
    connection = SqliteAdmin(file)
    try:
        return await readings(Ledger(connection)), [line async for line in verify(connection, Counter())]
    finally:
        await connection.close()


@pytest.mark.parametrize("table", ROWS)
def test_a_flip_in_any_column_is_found_and_changes_no_reading(table, file, tmp_path):
    # Without the sample's megabytes, each of the many verifications is quick.
    large = "SELECT blob_id FROM blob_links WHERE size > 1000"
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(f"DELETE FROM blobs WHERE blob_id IN ({large})")
        found = connection.execute(f"SELECT rowid AS number, * FROM {table} WHERE {ROWS[table]}")
        (rowid, *row), columns = found.fetchone(), [column[0] for column in found.description[1:]]
    sound, known = asyncio.run(examine(file))
    assert None not in sound
    for bit, (column, value) in enumerate(zip(columns, row, strict=True), 11):
        if (table, column) in HARMLESS:
            continue
        copy = shutil.copy(file, tmp_path / f"flipped-{column}.db")
        with closing(sqlite3.connect(copy)) as connection, connection:
            new = flipped(value, bit) if value not in ("", b"") else b"\1" if value == b"" else "\1"
            connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [new, rowid])
        seen, findings = asyncio.run(examine(copy))
        assert set(findings) - set(known), column
        assert all(after in (None, before) for before, after in zip(sound, seen, strict=False)), column


def test_every_table_that_lasts_is_tried():
    assert ROWS.keys() == tables.CHECKS.keys() - {"erasures"}


def test_a_write_that_is_no_longer_live_by_one_flip_does_not_bring_back_the_value_before(file):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(f"UPDATE writes SET live = 0 WHERE {ROWS['writes']}")
    assert asyncio.run(examine(file))[0][3] is None


def key_of(session):
    return f"(SELECT key FROM sessions WHERE session_id = '{session}')"


@pytest.mark.parametrize("column", ["summary", "session_id"])
def test_a_damaged_session_fails_alone_and_can_be_deleted(served, column):
    connection, session, other, user = served.api, new_id(), new_id(), new_id()
    for name in other, session:
        connection.run(name, "hello", user_id=user)
    key = served.sql(f"SELECT {key_of(session)}")
    flip(served, "sessions", column, f"key = {key}")
    for call in connection.session, connection.run, connection.messages, connection.watch:
        arguments = (session, "hello") if call == connection.run else (session,)
        assert refused(call, *arguments).reason == "SESSION_DAMAGED"
    assert refused(connection.ForkSession, session_id=session).reason == "SESSION_DAMAGED"
    assert [found.session_id for found in connection.ListSessions(user_id=user).sessions] == [other]
    assert other in [run.session_id for run in connection.ListRuns(user_id=user).runs]
    preview = succeeds("prune", "--older-than", "0s", "--dry-run", "--db", served.server.db)
    assert f"Would erase session '{other}'" in preview and "it is damaged" in preview
    connection.DeleteSession(session_id=session)
    assert not connection.run(session, "again").run.previous_run_id


@pytest.mark.parametrize(
    ("table", "column", "which"),
    [
        ("blobs", "data", "blob_id IN (SELECT blob_id FROM blob_links WHERE {})"),
        ("blob_links", "scope", "{}"),
        ("writes", "scope", "{} AND blob_id = ''"),
        ("records", "run", "{} AND position = 0"),
    ],
)
def test_a_run_that_needs_a_damaged_row_fails_by_name(served, table, column, which):
    connection, source, session = served.api, new_id(), new_id()
    connection.run(source, script(["save", "notes", "some text"], ["set", "plan", "paid"]))
    # No worker has the fork's history in memory.
    connection.ForkSession(session_id=source, new_session_id=session)
    flip(served, table, column, which.format(f"session = {key_of(session)}"))
    run = connection.run(session, script(["load", "notes"]))
    assert run.run.failure.code == "SESSION_DAMAGED"
    assert "loaded" not in [event.name for event in run.of("custom")]
    for name in source, session:
        connection.DeleteSession(session_id=name)


@pytest.mark.parametrize("count", ["write_count", "blob_count"])
def test_a_fork_does_not_drop_rows_that_a_damaged_count_hides(served, session, count):
    served.api.run(session, script(["save", "notes", "kept"]))
    served.sql(f"UPDATE runs SET {count} = 0 WHERE session = {key_of(session)}")
    assert refused(served.api.ForkSession, session_id=session).reason == "SESSION_DAMAGED"
    served.api.DeleteSession(session_id=session)


def test_a_damaged_blob_is_refused_to_a_caller_and_named_by_verify(served, session):
    (blob,) = served.api.run(session, script(["save", "notes", "some text"])).of("artifact_saved")
    flip(served, "blobs", "data", f"blob_id = '{blob.blob_id}'")
    assert refused(served.api.blob, session, blob.blob_id).reason == "SESSION_DAMAGED"
    finding = f"In session '{session}': wrong checksums in the table blobs"
    assert finding in fails("verify", "--db", served.server.db)
    served.api.DeleteSession(session_id=session)


def test_text_that_is_no_longer_text_fails_only_its_own_row(file):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE sessions SET agent = CAST(x'e1' AS TEXT) WHERE session_id = 'talk'")
    output = succeeds("prune", "--older-than", "0s", "--db", file)
    assert "Kept session 'talk': it is damaged" in output and "Erased session 'forked'" in output
