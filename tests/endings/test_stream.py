"""WatchEndings on one server, with each back end."""

import asyncio
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from runcontrol import AbortController, AsyncClient, Client, errors
from runcontrol.cli.endings import endings as command
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.endings.support import AGENT, DETACHED, Follower, ended_since, ids
from tests.harness import Api, eventually, new_id, refused
from tests.ledger.commands import succeeds
from tests.robustness.cluster import replicas


@pytest.fixture(scope="module")
def replica(new_ledger):
    with replicas(1, AGENT, "--heartbeat", "0.2", db=new_ledger()) as (replica,):
        yield replica


@pytest.fixture
def connection(replica):
    return replica.api


def test_every_kind_of_ending_comes_once_and_in_order(connection, session):
    connection.run(session, "too early")
    follower = Follower(connection)
    runs = [connection.run(session, text).run for text in ("hi", script(["fail"]))]
    active = connection.start(session, script(["say", "x"], ["hang"]))
    active.until("text_delta")
    queued = connection.start(session, "never", on_busy=api.ON_BUSY_ENQUEUE)
    queued.until("run_accepted")
    runs += [connection.Cancel(session_id=session, run_id=run.run_id).run for run in (queued, active)]
    runs.append(connection.run(session, script(["gate", os.devnull])).run)
    follower.until(runs[-1].run_id)
    assert [ending.run for ending in follower.endings] == runs
    assert [pb.RunStatus.Name(run.status).removeprefix("RUN_STATUS_") for run in runs] == [
        "COMPLETED", "FAILED", "CANCELLED", "CANCELLED", "INPUT_REQUIRED",
    ]  # fmt: skip
    for number, ending in enumerate(follower.endings, 1):
        assert ended_since(connection, cursor=ending.cursor)[: len(runs) - number] == runs[number:]


def test_a_fork_an_earlier_history_and_a_rewind_are_not_news(connection, session):
    run = connection.run(session, "hi")
    cursor = Follower(connection).cursor
    connection.ForkSession(session_id=session)
    earlier = [pb.Message(role=pb.ROLE_USER, text="hi"), pb.Message(role=pb.ROLE_ASSISTANT, text="hello")]
    assert connection.CreateSession(messages=earlier).session.head_run_id
    connection.Rewind(session_id=session, before_run_id=run.run_id)
    assert ended_since(connection, cursor=cursor) == []


def test_the_runs_of_a_deleted_session_are_heard_of_by_their_ids_alone(replica, connection, session):
    cursor, private = Follower(connection).cursor, f"private{new_id()}"
    done = connection.run(session, script(["output", private]), user_id=private, labels={"a": private}).run
    active = connection.start(session, script(["say", "x"], ["hang"]), **DETACHED)
    active.until("text_delta")
    queued = connection.start(session, "never", on_busy=api.ON_BUSY_ENQUEUE, **DETACHED)
    queued.until("run_accepted")
    connection.DeleteSession(session_id=session)
    # Another user's session of the same name.
    again = connection.run(session, "hi", run_id=done.run_id, user_id="next").run

    def heard(last, **fields):
        follower = Follower(connection, cursor=cursor, **fields)
        follower.until(last)
        follower.call.cancel()
        return follower.endings

    endings = heard(active.run_id, user_id=private)
    assert [(each.run.run_id, each.run.status, each.session_deleted) for each in endings] == [
        (done.run_id, pb.RUN_STATUS_COMPLETED, True),
        (queued.run_id, pb.RUN_STATUS_CANCELLED, True),
        (active.run_id, pb.RUN_STATUS_CANCELLED, True),
    ]
    assert endings[0].run == pb.Run(
        session_id=session, run_id=done.run_id, agent="agent", status=done.status, end_time=done.end_time
    )
    assert [(each.run, each.session_deleted) for each in heard(again.run_id, user_id="next")] == [
        (again, False)
    ]
    # This waits for the erasure, and `verify` finds whatever that has left behind.
    succeeds("prune", "--db", db := replica.server.db, "--older-than", "1000d")
    assert " 0 problems" in succeeds("verify", "--db", db)
    assert heard(active.run_id, user_id=private) == endings
    if not db.startswith("postgresql:"):
        files = list(Path(db).parent.iterdir())
        eventually(lambda: not any(private.encode() in file.read_bytes() for file in files))


def test_large_endings_come_in_responses_that_fit(connection, session):
    cursor = Follower(connection).cursor
    runs = [connection.run(session, script(["output", "x" * 900_000])).run_id for _ in range(6)]
    assert ids(ended_since(connection, cursor=cursor)) == runs
    connection.DeleteSession(session_id=session)


def test_a_bad_cursor_is_refused(connection):
    cursor = Follower(connection).cursor
    for fields in {"cursor": "17"}, {"cursor": cursor[:-1]}, {"cursor": cursor, "from_start": True}:
        assert refused(Follower, connection, **fields).reason == "INVALID_FIELD"
    assert refused(Follower, connection, cursor=f"1{cursor}").reason == "CURSOR_UNKNOWN"


def test_the_client_reconnects_and_hears_of_a_run_that_recovery_ends(replica, session):
    with Client(replica.server.address, reconnect=60) as client:
        saved = []
        endings = client.watch_endings(client.endings_cursor(), on_cursor=saved.append)
        before = client.run("hi").run_id
        assert next(endings).run.run_id == before
        lost = replica.api.start(session, script(["tool", "pay", 1, ["hang"]]), **DETACHED)
        lost.until("tool_call")
        replica.kill()
        replica.server.start()
        replica.api = Api(replica.server.address)
        run = next(endings).run
        assert (run.run_id, run.failure.code) == (lost.run_id, "SERVER_LOST")
        # The loop has not come back for more, so the last ending does not count as dealt with.
        assert ids(ended_since(replica.api, cursor=saved[-1])) == [lost.run_id]


async def test_the_async_client_follows_one_user(replica):
    async with AsyncClient(replica.server.address) as client:
        cursor = await client.endings_cursor()
        await client.run("hi", user_id="bob")
        result = await client.run("hi", user_id="ada")
        heard, saved, enough = [], [], AbortController()

        async def save(cursor):
            await asyncio.sleep(0)
            saved.append(cursor)
            if heard:
                enough.abort()

        async for ending in client.watch_endings(cursor, user_id="ada", on_cursor=save, signal=enough.signal):
            heard.append(ending)
        assert [ending.run for ending in heard] == [result.run] and saved[-1] >= heard[0].cursor


def test_the_command_goes_on_from_its_file(replica, connection, tmp_path, session):
    (file := tmp_path / "cursor").write_text(Follower(connection).cursor)
    first, second = (connection.run(session, "hi").run_id for _ in range(2))
    options = ["--address", replica.server.address, "--cursor-file", file, "--from-start", "--limit", "1"]
    assert json.loads(CliRunner().invoke(command, [*options, "--json"]).output)["run"]["runId"] == first
    assert CliRunner().invoke(command, options).output == f"Run {second} of session {session}: completed\n"


def test_a_copy_takes_the_cursors_from_before_it_and_refuses_later_ones(replica, new_ledger, session, path):
    early = Follower(replica.api).cursor
    copied = replica.api.run(session, "copied").run_id
    succeeds("backup", "--db", replica.server.db, path)
    succeeds("copy", "--db", path, target := new_ledger())
    follower = Follower(replica.api)
    follower.until(replica.api.run(session, "only in the source").run_id)
    with replicas(1, AGENT, db=target) as (copy,):
        assert ids(ended_since(copy.api, cursor=early)) == [copied]
        assert refused(Follower, copy.api, cursor=follower.cursor).reason == "CURSOR_UNKNOWN"


def test_old_cursors_and_endings_expire(serve_agents, new_ledger, request):
    server = serve_agents(AGENT, "--keep-endings", "1", db=(db := new_ledger()))

    def count_endings(query="SELECT count(*) FROM endings"):
        if db.startswith("postgresql:"):
            return int(request.getfixturevalue("postgres").sql(db, query))
        with closing(sqlite3.connect(db)) as connection:
            return connection.execute(query).fetchone()[0]

    client = Client(server.address)
    early = client.endings_cursor()
    client.run("hi")
    latest = client.endings_cursor()
    # The last endings go too, though none follows them.
    eventually(lambda: not count_endings())
    with pytest.raises(errors.CursorExpired):
        next(client.watch_endings(early))
    # However old it is, a cursor that has missed nothing stays good.
    follower = Follower(Api(server.address), cursor=latest)
    run_id = client.run("hi").run_id
    assert follower.until(run_id) == [run_id]
    assert " 0 problems" in succeeds("verify", "--db", db)
