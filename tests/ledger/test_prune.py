from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.admin import prune
from runcontrol_server.ledger.rows import key_at
from tests.agents.scripted import script
from tests.harness import error_info, refused
from tests.ledger import sample
from tests.ledger.commands import fails, succeeds
from tests.ledger.tampering import forge

BUSY = {"active", "stopping", "held"}


def remaining(sql):
    return set(sql("SELECT session_id FROM sessions").split())


def age(file, days, session_id):
    earlier = f"updated - {key_at(days * 86400 * 10**9)}"
    forge(file, f"UPDATE sessions SET updated = {earlier} WHERE session_id = '{session_id}'")


def test_only_sessions_past_the_age_go_and_what_others_share_stays(original, file, new_ledger, sql_on):
    age(file, 31, "talk")
    age(file, 29, "forked")
    succeeds("copy", db := new_ledger(), "--db", file)
    sql = sql_on(db)
    output = succeeds("prune", "--older-than", "30d", "--include-remembered", "--db", db)
    assert output == "Erased session 'talk'\nErased 1 session (2.0 MiB) in all; 0 old sessions kept\n"
    assert remaining(sql) == {"empty", "forked", "waiting", *BUSY}
    succeeds("verify", "--db", db)
    with sample.serving(db) as (replica,):
        assert sample.view(replica.api, "forked") == original[1]["forked"]


def test_a_dry_run_lists_what_a_real_one_erases(db, sql):
    before = remaining(sql)
    preview = succeeds("prune", "--older-than", "0s", "--dry-run", "--db", db)
    assert remaining(sql) == before
    assert succeeds("prune", "--older-than", "0s", "--db", db) == preview.replace("Would erase", "Erased")
    assert remaining(sql) == {"talk", "waiting", *BUSY}
    assert "Kept session 'held': it has an active or queued run" in preview
    succeeds("prune", "--older-than", "0s", "--include-waiting", "--include-remembered", "--db", db)
    assert remaining(sql) == BUSY


@pytest.mark.parametrize(
    "arguments", [[], ["--older-than", "30"], ["--older-than", "-1d"], ["--older-than", "1y"]]
)
def test_an_age_with_its_unit_is_required(original, arguments):
    assert "--older-than" in fails("prune", *arguments, "--db", original[0])


def test_runs_that_race_with_it_are_unharmed_and_watchers_hear(new_ledger, monkeypatch):
    db, erase = new_ledger(), prune._delete
    with sample.serving(db, "--heartbeat", "0.1") as (replica,):
        connection, woken = replica.api, []
        for name in "wakes", "watched":
            connection.run(name, "hello")
        watcher = connection.watch("watched")
        watcher.until("run_ended")

        async def wake_first(writer, idle):
            if idle.address.session_id == "wakes":
                woken.append(connection.start("wakes", script(["say", "up"], ["hang"])))
                woken[0].until("text_delta")
            await erase(writer, idle)

        with monkeypatch.context() as patch:
            patch.setattr(prune, "_delete", wake_first)
            assert "Kept session 'wakes': it changed meanwhile" in succeeds(
                "prune", "--older-than", "0s", "--db", db
            )
        assert refused(watcher.finish).reason == "SESSION_NOT_FOUND"

        def converse(session):
            for _ in range(15):
                stream = connection.start(session, script(["set", "n", 1], ["save", "file", "x"]))
                try:
                    assert stream.finish().status == pb.RUN_STATUS_COMPLETED
                except grpc.RpcError as error:
                    # A run can end and be erased before its caller has read it.
                    assert error_info(error).reason == "SESSION_NOT_FOUND"

        with ThreadPoolExecutor(4) as pool:
            talks = [pool.submit(converse, f"s{number}") for number in range(4)]
            while not all(talk.done() for talk in talks):
                succeeds("prune", "--older-than", "0s", "--db", db)
            for talk in talks:
                talk.result()
        assert connection.Cancel(session_id="wakes").run.previous_run_id
        succeeds("verify", "--db", db)
