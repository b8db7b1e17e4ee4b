import os
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.tables import CHECKS, blob_link_row, sealed
from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.harness import Api, new_id
from tests.ledger import sample
from tests.ledger.commands import fails, succeeds


def rows_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return {
            name: set(connection.execute(f"SELECT * FROM {name}"))
            for name in CHECKS.keys() - {"erasures"} | {"callers"}
        }


def test_a_copy_of_a_copy_has_every_row(original, db, tmp_path):
    assert succeeds("copy", tmp_path / "back.db", "--db", db) == "Copied 7 sessions with 25 runs\n"
    assert rows_of(tmp_path / "back.db") == rows_of(original[0])
    assert all(rows_of(original[0]).values())


def test_a_backup_of_a_busy_server_is_whole_and_only_copy_refuses_it(db, tmp_path):
    with sample.serving(db) as (replica,):
        steps = [["tool", "work", 1, ["say", "word"], ["set", "n", 1], ["save", "file", "x"]]] * 5000
        streams = [replica.api.start(new_id(), script(*steps)) for _ in range(3)]
        for number in range(3):
            seen = [stream.until("tool_result").sequence for stream in streams]
            backup = tmp_path / f"{number}.db"
            succeeds("backup", backup, "--db", db)
            assert succeeds("verify", "--db", backup).endswith(": 0 problems\n")
        assert succeeds("verify", "--db", db).endswith(": 0 problems\n")
        assert "is being served" in fails("copy", tmp_path / "copy.db", "--db", db)
        assert all(replica.api.Cancel(session_id=stream.session_id).stopped for stream in streams)
    assert backup.stat().st_mode & 0o777 == 0o600
    with sample.serving(backup) as (restored,):
        for stream, sequence in zip(streams, seen, strict=True):
            watcher = restored.api.watch(stream.session_id, stream.run_id)
            assert watcher.finish().failure.code == "SERVER_LOST"
            assert watcher.events[:sequence] == stream.events[:sequence]


def test_a_restored_backup_repeats_nothing_until_a_person_says_so(db, tmp_path):
    backup, session, gate = tmp_path / "backup.db", new_id(), tmp_path / "gate"
    paid = []
    with Server(f"{Path(__file__).parent}/payer.py:agent", db=db) as server:
        api = Api(server.address)
        for text, until in (str(gate), "text_delta"), (str(tmp_path), "run_accepted"):
            options = {"on_disconnect": "ON_DISCONNECT_CONTINUE", "on_busy": "ON_BUSY_ENQUEUE"}
            paid.append(api.start(session, text, **options))
            paid[-1].until(until)
        succeeds("backup", backup, "--db", db)
        gate.mkdir()
        assert [stream.finish().status for stream in paid] == [pb.RUN_STATUS_COMPLETED] * 2
    with Server(f"{Path(__file__).parent}/payer.py:agent", db=backup) as server:
        api = Api(server.address)
        run = api.watch(session, paid[0].run_id).finish()
        assert run.failure.code == "SERVER_LOST" and "backup" in run.failure.message
        assert api.GetSession(session_id=session).session.queue_held
        assert [(folder / "payments").read_text() for folder in (gate, tmp_path)] == ["x", "x"]
        api.ReleaseQueue(session_id=session)
        assert api.watch(session, paid[1].run_id).finish().status == pb.RUN_STATUS_COMPLETED
        assert (tmp_path / "payments").read_text() == "xx"
    assert succeeds("verify", "--db", backup).endswith(": 0 problems\n")


def test_a_ledger_is_never_overwritten(original, db, sql):
    sql("DELETE FROM labels")
    assert "already" in fails("copy", db, "--db", original[0])
    assert sql("SELECT count(*) FROM labels") == "0"


def test_the_log_of_an_earlier_file_is_not_adopted(original, tmp_path):
    (tmp_path / "new.db-wal").touch()
    assert "new.db-wal already exists" in fails("copy", tmp_path / "new.db", "--db", original[0])


def test_a_missing_folder_is_named(original, tmp_path):
    assert f"no folder {tmp_path}/absent" in fails(
        "copy", tmp_path / "absent" / "new.db", "--db", original[0]
    )


def test_a_copy_that_fails_leaves_nothing(original, new_ledger, tmp_path):
    broken, target = tmp_path / "broken.db", new_ledger()
    succeeds("backup", broken, "--db", original[0])
    with closing(sqlite3.connect(broken)) as connection, connection:
        connection.execute("DROP TABLE callers")
    assert "no such table: callers" in fails("copy", target, "--db", broken)
    if not target.startswith("postgresql:"):
        assert os.listdir(os.path.dirname(target)) == []
    succeeds("copy", target, "--db", original[0])


@pytest.mark.parametrize("command", [["verify"], ["prune", "--older-than", "1d"], ["backup", "x.db"]])
def test_what_is_no_ledger_is_refused_and_not_made_one(command, tmp_path, postgres, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "There is no ledger at runcontrol.db" in fails(*command)
    (tmp_path / "text").write_text("not a database " * 100)
    assert "file is not a database" in fails(*command, "--db", "text")
    output = fails(*command, "--db", postgres.url().replace("postgres@", "postgres:hunter2@"))
    assert "is empty" in output and "hunter2" not in output
    assert os.listdir(tmp_path) == ["text"]


def test_memory_does_not_follow_the_ledgers_size(original, new_ledger, tmp_path):
    large, target = tmp_path / "large.db", new_ledger()
    succeeds("backup", large, "--db", original[0])
    with closing(sqlite3.connect(large)) as connection, connection:
        parts = (sealed("large", part, data=bytes(2**20 * (part < 64))) for part in range(65))
        connection.executemany("INSERT INTO blobs VALUES (?, ?, ?, ?)", parts)
        link = blob_link_row(0, 0, "large", "[]", 64 * 2**20)
        connection.execute("INSERT INTO blob_links VALUES (?, ?, ?, ?, ?, ?, ?)", link)
    tracemalloc.start()
    try:
        succeeds("copy", target, "--db", large)
        succeeds("verify", "--db", target)
        succeeds("backup", tmp_path / "again.db", "--db", target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 * 2**20


def test_the_runcontrol_command_has_them(original):
    command = [sys.executable, "-m", "runcontrol", "ledger", "verify"]
    output = subprocess.check_output(
        command, env={**os.environ, "RUNCONTROL_DB": str(original[0])}, text=True
    )
    assert output.startswith("Checked 7 sessions, 25 runs")
