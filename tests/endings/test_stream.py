"""WatchEndings on one server, with each back end."""

import json
import os

import pytest
from click.testing import CliRunner

from runcontrol import AsyncClient, Client, errors
from runcontrol.cli.endings import endings as command
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.auth.support import token_of, write_callers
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


def test_a_deleted_session_leaves_nothing_and_its_cursor_stays_good(replica, connection, session):
    follower = Follower(connection)
    follower.until(connection.run(session, "secret", user_id="forgotten").run_id)
    kept = connection.run(new_id(), "kept").run_id
    connection.DeleteSession(session_id=session)
    assert ids(ended_since(connection, cursor=follower.endings[0].cursor)) == [kept]
    assert session not in [run.session_id for run in ended_since(connection, from_start=True)]
    # This waits for the erasure, and `verify` finds whatever that has left behind.
    succeeds("prune", "--db", replica.server.db, "--older-than", "1000d")
    assert " 0 problems" in succeeds("verify", "--db", replica.server.db)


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
        async for ending in client.watch_endings(cursor, user_id="ada"):
            assert ending.run == result.run
            break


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


def test_callers_hear_only_of_their_own_and_old_cursors_expire(serve_agents, new_ledger, tmp_path):
    callers = write_callers(
        tmp_path / "callers.toml",
        backend={"tenant": "acme"},
        ada={"tenant": "acme", "user_id": "ada"},
        rival={"tenant": "other"},
    )
    server = serve_agents(AGENT, "--auth-file", callers, db=new_ledger())
    backend, ada, rival = (
        Client(server.address, token=token_of(name)) for name in ("backend", "ada", "rival")
    )
    cursor = backend.endings_cursor()
    theirs, bobs = rival.run("hi", user_id="ada").run, backend.run("hi", user_id="bob").run
    hers = ada.run("hi").run
    for client, runs in (backend, [bobs, hers]), (ada, [hers]), (rival, [theirs]):
        endings = client.watch_endings(cursor)
        assert [next(endings).run for _ in runs] == runs
    with pytest.raises(errors.PermissionDenied):
        next(ada.watch_endings(user_id="bob"))

    server.stop()
    server = serve_agents(AGENT, "--auth-file", callers, "--keep-endings", "1", db=server.db)
    backend = Client(server.address, token=token_of("backend"))

    def has_expired():
        try:
            next(backend.watch_endings(cursor))
        except errors.CursorExpired:
            return True

    eventually(has_expired)
    # However old it is, a cursor that has missed nothing stays good.
    endings = backend.watch_endings(backend.endings_cursor())
    run = backend.run("hi").run
    assert next(endings).run == run
