"""Forks and deletions: what they share, what they leave, and what a crash in the middle of one leaves."""

import asyncio
import json
import random
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from runcontrol_server.ledger import erasure, pieces, rows
from runcontrol_server.ledger.fork import fork
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.tables import erasure_row, is_sound, sealed
from runcontrol_server.ledger.writer import Transaction
from tests.acts import gone
from tests.agents.scripted import script
from tests.harness import eventually, new_id, refused
from tests.ledger import sample
from tests.ledger.commands import succeeds

TABLES = "batches", "runs", "labels", "messages", "records", "receipts", "blob_links", "blobs", "writes"


def delete(served, session):
    """Returns when its rows have been erased."""
    served.api.DeleteSession(session_id=session)
    eventually(lambda: served.sql("SELECT count(*) FROM erasures") == "0")


def shared_writes(served, user):
    return int(served.sql(f"SELECT count(*) FROM writes WHERE scope LIKE '%{user}%'"))


def parts_of(served, blob):
    return int(served.sql(f"SELECT count(*) FROM blobs WHERE blob_id = '{blob.blob_id}'"))


def test_a_deleted_sessions_value_stays_for_as_long_as_a_rewind_can_make_it_current(served):
    connection, user, (a, b, c) = served.api, new_id(), (new_id() for _ in range(3))
    connection.run(a, script(["set", "user:city", "Oslo"]), user_id=user)
    connection.run(a, script(["set", "user:city", "Rome"]))
    connection.run(b, script(["set", "user:city", "Paris"]), user_id=user, run_id="paris")
    delete(served, a)
    assert shared_writes(served, user) == 2
    connection.Rewind(session_id=b, before_run_id="paris")
    assert connection.state(b)["user:city"] == "Rome"
    connection.Rewind(session_id=b, to_run_id="paris")
    delete(served, b)
    connection.CreateSession(session_id=c, user_id=user)
    assert (connection.state(c)["user:city"], shared_writes(served, user)) == ("Paris", 1)
    connection.CreateSession(session_id=new_id(), user_id=user, state_json='{"user:city": "Lima"}')
    eventually(lambda: shared_writes(served, user) == 1)
    assert connection.state(c)["user:city"] == "Lima"


def test_so_does_a_pruned_sessions(db):
    """In the sample, the session "talk" has set the name to Ada."""
    with sample.serving(db) as (replica,):
        connection = replica.api
        steps = script(["set", "user:name", "Grace"], ["ask"])
        connection.run("later", steps, user_id="ada", run_id="renames")
        assert "Erased session 'talk'" in succeeds(
            "prune", "--older-than", "0s", "--include-remembered", "--db", db
        )
        connection.Rewind(session_id="later", before_run_id="renames")
        assert connection.state("later")["user:name"] == "Ada"


def test_a_shared_artifact_goes_only_when_nothing_can_bring_it_back(served):
    connection, user, (a, b) = served.api, new_id(), (new_id() for _ in range(2))
    (blob,) = connection.run(a, script(["save", "user:photo", "old"]), user_id=user).of("artifact_saved")
    connection.run(b, script(["delete", "user:photo"]), user_id=user, run_id="removes")
    delete(served, a)
    connection.Rewind(session_id=b, before_run_id="removes")
    assert connection.blob(b, blob.blob_id) == b"old"
    connection.Rewind(session_id=b, to_run_id="removes")
    delete(served, b)
    assert (parts_of(served, blob), shared_writes(served, user)) == (0, 1)


def test_forks_share_a_blob_which_outlives_its_first_session_but_not_its_last(served, session):
    connection, copy = served.api, new_id()
    (blob,) = connection.run(session, script(["save", "large", "x", 2**20 + 1])).of("artifact_saved")
    connection.ForkSession(session_id=session, new_session_id=copy)
    assert parts_of(served, blob) == 2
    delete(served, session)
    assert connection.blob(copy, blob.blob_id) == b"x" * (2**20 + 1)
    connection.CreateSession(session_id=session)
    assert refused(connection.blob, session, blob.blob_id).reason == "BLOB_NOT_FOUND"
    delete(served, copy)
    assert parts_of(served, blob) == 0


def test_a_regenerated_turn_shares_its_files_with_the_turn_that_it_replaces(served, session):
    connection, copy, file = served.api, new_id(), {"name": "a", "media_type": "text/plain", "data": b"text"}
    (first,) = connection.run(session, script(["files"]), files=[file], run_id="first").of("run_accepted")
    again = connection.run(session, replace_run_id="first")
    assert again.of("run_accepted")[0].files == first.files
    assert json.loads(again.of("custom")[-1].value_json) == [["a", 4]]
    connection.ForkSession(session_id=session, new_session_id=copy)
    delete(served, session)
    assert connection.blob(copy, first.files[0].blob_id) == b"text"


class Crash(BaseException):
    pass


def crash_at_commit(db, number, work):
    """Does `work` on the ledger, which stores nothing from that commit on. Tells whether it came to that."""

    async def attempt():
        ledger, commits = await Ledger.open(db), count(1)
        write = ledger.writer.write

        async def write_or_crash(transaction):
            if next(commits) >= number:
                raise Crash
            await write(transaction)

        ledger.writer.write = write_or_crash
        try:
            await work(ledger)
        except Crash:
            return True
        finally:
            await ledger.close()
        return False

    return asyncio.run(attempt())


@pytest.fixture
def small_pieces(monkeypatch):
    for module in pieces, erasure:
        monkeypatch.setattr(module, "PIECE", 24 * pieces.ROW_COST)


async def erase(ledger):
    await ledger.eraser.erase_all()


def counts(sql):
    return sql("SELECT " + ", ".join(f"(SELECT count(*) FROM {table})" for table in TABLES))


def test_a_fork_that_a_crash_cuts_off_is_never_seen_and_is_cleaned_up(db, sql, small_pieces):
    async def fork_talk(ledger):
        source = await ledger.session("", "talk")
        head = await ledger.run(source.address.key, source.summary.head)
        await fork(
            ledger, source.address, head, replace(source.address, key=rows.new_key(), session_id="new")
        )

    before, crashes = counts(sql), 0
    while crash_at_commit(db, 2 * crashes + 2, fork_talk):
        crashes += 1
        assert "Checked 7 sessions" in succeeds("verify", "--db", db)
        crash_at_commit(db, 1000, erase)
        assert counts(sql) == before
    assert crashes > 1
    assert "Checked 8 sessions" in succeeds("verify", "--db", db)


def test_a_deletion_is_whole_at_once_and_is_finished_after_any_crash(original, db, sql, small_pieces):
    async def delete_both(ledger):
        for name in "talk", "forked":
            found = await ledger.session("", name)
            await ledger.writer.write(rows.deletion_of(found.address, found.summary.session.last_sequence))
            assert await ledger.batches(found.address.key, 0) == ([], 0)

    crash_at_commit(db, 1000, delete_both)
    for _ in range(3):
        assert crash_at_commit(db, 4, erase)
        assert "Checked 5 sessions" in succeeds("verify", "--db", db)
    with sample.serving(db) as (replica,):
        assert "talk" not in {run.session_id for run in replica.api.ListRuns().runs}
        assert not replica.api.run("talk", "hello").run.previous_run_id
        eventually(lambda: sql("SELECT count(*) FROM erasures") == "0")
    succeeds("verify", "--db", db)
    # These are the two artifacts that a user's sessions share.
    assert sql("SELECT count(*) FROM blobs") == "2"


@pytest.mark.parametrize("how", ["delete", "prune"])
def test_erased_text_leaves_the_files_and_the_workers(tmp_path, how):
    db, secret = tmp_path / "ledger.db", new_id() + new_id()
    steps = [
        ["say", secret],
        ["set", secret, secret],
        ["save", "file", secret, 1000],
        ["tool", secret],
        ["pid"],
    ]

    def stored():
        return any(secret.encode() in file.read_bytes() for file in (db, Path(f"{db}-wal")))

    with sample.serving(db) as (replica,):
        worker = int(
            replica.api.run("secret", script(*steps), labels={"l": secret}).of("custom")[-1].value_json
        )
        replica.api.run("other", script(["ask"]))
        assert stored()
        if how == "delete":
            replica.api.DeleteSession(session_id="secret")
        else:
            succeeds("prune", "--older-than", "0s", "--db", db)
        eventually(lambda: not stored() and gone(worker))
        assert replica.api.session("other").open_interrupts


def test_no_copy_of_an_erased_row_stays_in_a_page_that_it_was_moved_from(tmp_path):
    """Rows of many sessions share pages, and SQLite moves them about as their neighbours are erased."""
    db, choices = tmp_path / "ledger.db", random.Random(1)
    keys = list(range(1000, 1600))

    async def fill(ledger):
        texts = [(key := choices.choice(keys), b"<%d>" % key * choices.randint(3, 80)) for _ in range(12_000)]
        messages = [sealed(key, 1, position, 1, data=text) for position, (key, text) in enumerate(texts)]
        await ledger.writer.write(Transaction({"insert_message": messages}))

    async def erase_most(ledger):
        erased = choices.sample(keys, 420)
        for start in range(0, len(erased), 60):
            listed = [erasure_row(key) for key in erased[start : start + 60]]
            await ledger.writer.write(Transaction({"insert_erasure": listed}))
            await ledger.eraser.erase_all()
        while not await ledger.eraser.erase_all():
            await asyncio.sleep(0.01)
        keys[:] = set(keys) - set(erased)

    for work in fill, erase_most:
        crash_at_commit(str(db), 10**6, work)
    assert {int(key) for key in re.findall(rb"<(1\d{3})><\1>", db.read_bytes())} == set(keys)
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert all(map(is_sound, connection.execute("SELECT * FROM messages")))
