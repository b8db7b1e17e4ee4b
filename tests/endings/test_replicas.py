"""The stream and the webhook on two replicas, whose database has a standby."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from tests.endings.support import AGENT, SECRET, Backend, Follower, ended_since, ids
from tests.harness import error_info, eventually, new_id, refused
from tests.robustness.cluster import Database, replicas, serving
from tests.robustness.postgres import Pair

# Holds a commit open after it has stored a user's ending, for as long as the table `gate` is locked.
HOLD = """
CREATE TABLE gate ();
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM gate; RETURN NEW; END $$;
CREATE TRIGGER hold AFTER INSERT ON endings FOR EACH ROW WHEN (NEW.user_alias <> 0) EXECUTE FUNCTION hold();
"""
WAITING = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'gate'::regclass"


@pytest.fixture(scope="module")
def database():
    with closing(Pair()) as servers:
        yield Database(servers)


@pytest.fixture(scope="module")
def backend():
    with closing(Backend()) as backend:
        yield backend


@pytest.fixture(scope="module")
def pair(database, backend):
    options = "--webhook", backend.url, "--heartbeat", "0.2"
    with replicas(2, AGENT, *options, db=database.url, env={"RUNCONTROL_WEBHOOK_SECRET": SECRET}) as both:
        yield both


def test_a_commit_that_is_overtaken_is_not_missed_and_holds_up_no_other(pair, database):
    database.sql(HOLD)
    follower = Follower(pair[1].api)
    with database.locked("LOCK gate"):
        slow = pair[0].api.start(new_id(), "hi", user_id="slow")
        eventually(lambda: database.sql(WAITING))
        quick = pair[1].api.run(new_id(), "hi").run_id
        assert follower.until(quick) == [quick]
        cursor = follower.cursor
    slow.finish()
    assert follower.until(slow.run_id) == [quick, slow.run_id]
    assert ids(ended_since(pair[0].api, cursor=cursor)) == [slow.run_id]


def test_no_run_waits_for_a_round_that_is_stuck(pair, database):
    follower = Follower(pair[0].api)
    with database.locked("SELECT pg_advisory_xact_lock(1919905380)"):
        runs = [replica.api.run(new_id(), "hi").run_id for replica in pair * 3]
    assert follower.until(runs[-1]) == runs


def test_a_reader_that_hops_between_replicas_gets_each_ending_once_and_so_does_the_webhook(pair, backend):
    chance, start = random.Random(18), Follower(pair[0].api).cursor

    def talk(seed):
        session, chance = new_id(), random.Random(seed)
        return [chance.choice(pair).api.run(session, "hi").run_id for _ in range(15)]

    with ThreadPoolExecutor(4) as pool:
        talks, seen, cursor = pool.map(talk, range(4)), [], start
        while len(seen) < 60:
            follower = Follower(chance.choice(pair).api, cursor=cursor)
            while not follower.endings:
                follower.read()
            follower.call.cancel()
            taken = follower.endings[: chance.randint(1, 5)]
            seen, cursor = seen + [ending.run.run_id for ending in taken], taken[-1].cursor
    for runs in talks:
        assert [run_id for run_id in seen if run_id in runs] == runs
    assert ids(ended_since(pair[1].api, cursor=start)) == seen
    for run_id in seen:
        backend.wait_for(run_id)
    assert [len(backend.of(run_id)) for run_id in seen] == [1] * 60


def test_a_fail_over_that_loses_nothing_goes_unnoticed_and_one_that_does_is_an_error(pair, database, backend):
    servers, connection = database.postgres, pair[0].api
    servers.add_standby()
    follower = Follower(connection)
    start, first = follower.cursor, connection.run(new_id(), "hi").run_id
    servers.fail_over(0)
    second = connection.run(new_id(), "hi").run_id
    assert follower.until(second) == [first, second]

    servers.add_standby(synchronous=False)
    servers.standby.stop()
    follower.until(connection.run(new_id(), "lost").run_id)
    with servers.failing_over():
        servers.primary.start()
    with pytest.raises(grpc.RpcError) as ended:
        while True:
            follower.read()
    assert error_info(ended.value).reason in ("CURSOR_UNKNOWN", "LEDGER_FAILED")
    eventually(lambda: "lost commits" in pair[0].server.log and all(serving(each.api) for each in pair))
    third = connection.run(new_id(), "hi").run_id
    assert refused(Follower, connection, cursor=follower.cursor).reason == "CURSOR_UNKNOWN"
    assert ids(ended_since(connection, cursor=start)) == [first, second, third]
    backend.wait_for(third)


def test_another_replica_takes_over_the_webhook(pair, database, backend):
    run_id, session = new_id(), new_id()
    backend.answers[run_id] = lambda: (500, {})
    pair[0].api.run(session, "hi", run_id=run_id)
    refused_once = backend.wait_for(run_id)
    eventually(lambda: any(f'"run_id":"{run_id}","why"' in replica.server.log for replica in pair))
    (sender,) = (replica for replica in pair if f'"run_id":"{run_id}","why"' in replica.server.log)
    sender.kill()
    attempts = len(backend.of(run_id))
    del backend.answers[run_id]
    assert backend.wait_for(run_id, attempts + 1).headers["webhook-id"] == refused_once.headers["webhook-id"]
    eventually(lambda: database.sql("SELECT count(*) FROM deliveries") == "0")
