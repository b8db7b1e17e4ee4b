import sqlite3
from contextlib import closing

import pytest

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import kind
from tests.ledger.commands import fails, succeeds
from tests.ledger.tampering import forge

TALK = "session = (SELECT key FROM sessions WHERE session_id = 'talk')"
LAST_BATCH = f"{TALK} AND first = (SELECT max(first) FROM batches WHERE {TALK})"
# Rows that are lost, or that are wrong although their checksums are right, as after a fault of the server's.
DAMAGE = [
    (f"DELETE FROM batches WHERE {TALK} AND run = 2", "a row is missing from the events after"),
    (f"DELETE FROM batches WHERE {LAST_BATCH}", "a row is missing from session 'talk'"),
    (f"UPDATE batches SET final = 0 WHERE {TALK}", "does not match them"),
    (f"UPDATE batches SET run = 1 WHERE {LAST_BATCH} AND first > 1", "is outside its run"),
    (f"UPDATE batches SET data = substr(data, 1, 9) WHERE {LAST_BATCH}", "cannot be decoded"),
    (f"DELETE FROM runs WHERE {TALK} AND number = 2", "a row is missing from the events from"),
    (f"UPDATE runs SET status = 7 WHERE {TALK} AND number = 1", "run 'first' is indexed wrongly"),
    (f"UPDATE runs SET place = 2 WHERE {TALK} AND run_id = 'last'", "marked as rewound"),
    (f"DELETE FROM labels WHERE {TALK}", "run 'first' has labels that its index has not"),
    (
        f"DELETE FROM messages WHERE {TALK} AND run = 2 AND position = 1",
        "run 'second' has a stored transcript",
    ),
    (
        f"DELETE FROM records WHERE {TALK} AND run = 2 AND position = 0",
        "a private record, a write or a blob of run 'second'",
    ),
    (f"DELETE FROM writes WHERE {TALK} AND run = 2 AND blob_id = ''", "run 'second' has stored state"),
    (f"UPDATE writes SET live = 1 WHERE {TALK}", "the state written by run 'undone' did not move"),
    (f"DELETE FROM writes WHERE {TALK} AND run = 2 AND blob_id <> ''", "the artifacts that it lists"),
    (f"DELETE FROM writes WHERE {TALK} AND run = 0", "a part of its initial state is missing"),
    (f"UPDATE blob_links SET size = 2 WHERE {TALK} AND size = 3", "has the wrong size"),
    (f"DELETE FROM blob_links WHERE {TALK} AND scope LIKE '[%'", "an artifact has lost its content"),
    ("UPDATE sessions SET owner = NULL", "session 'active': it has an active run, but no owner"),
    ("DELETE FROM sessions WHERE session_id = 'talk'", "In a deleted session: its blobs were left behind"),
    (
        "UPDATE sessions SET summary = (SELECT summary FROM sessions WHERE session_id = 'forked')"
        " WHERE session_id = 'talk'",
        "its summary is another session's",
    ),
]


def test_a_sound_ledger_passes_even_after_a_crash(db):
    assert succeeds("verify", "--db", db).endswith(" events: 0 problems\n")


@pytest.mark.parametrize(("statement", "finding"), DAMAGE, ids=[damage[1] for damage in DAMAGE])
def test_damage_is_found_and_named(file, statement, finding):
    forge(file, statement)
    output = fails("verify", "--db", file)
    assert finding in output
    assert "'forked'" not in output


def test_all_the_damage_is_reported_on_either_database(db, sql):
    words = "private record", "initial state", "lost its content", "no owner"
    chosen = [damage for damage in DAMAGE if any(word in damage[1] for word in words)]
    for statement, _ in chosen:
        sql(statement)
    sql("DELETE FROM sessions WHERE session_id = 'forked'")
    sql("DELETE FROM blobs WHERE part = 1")
    sql("UPDATE labels SET value = 'b'")
    output = fails("verify", "--db", db)
    assert [finding for _, finding in chosen if finding not in output] == []
    assert "its writes were left behind" in output and "is not whole" in output
    assert "In session 'talk': wrong checksums in the table labels: 1" in output


@pytest.mark.parametrize(
    ("wanted", "replacement", "finding"),
    [
        ("tool_result", "custom", "run 'first' has a tool call without a result"),
        ("tool_call", "custom", "run 'first' closes a call or a message that is not open"),
        ("text_delta", "run_ended", "run 'first' is not stored as it ended"),
        ("rewound", "queue_changed", "run 'failed' does not continue from the head"),
    ],
)
def test_events_that_break_the_rules_are_found(file, wanted, replacement, finding):
    with closing(sqlite3.connect(file)) as connection, connection:
        for first, data in connection.execute(f"SELECT first, data FROM batches WHERE {TALK}").fetchall():
            body = api.StartRunResponse.FromString(data)
            for event in body.events:
                if kind(event) == wanted:
                    getattr(event, replacement).SetInParent()
            update = f"UPDATE batches SET data = ? WHERE {TALK} AND first = ?"
            connection.execute(update, (body.SerializeToString(), first))
    forge(file)
    assert finding in fails("verify", "--db", file)


def test_a_damaged_page_is_found(file):
    with closing(sqlite3.connect(file)) as connection:
        query = "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        ((offset,),) = connection.execute(query, ["runs_by_time"])
    with open(file, "r+b") as raw:
        # The number of entries on the page.
        raw.seek(offset + 3)
        raw.write(b"\0\1")
    assert "In the database: " in fails("verify", "--db", file)
