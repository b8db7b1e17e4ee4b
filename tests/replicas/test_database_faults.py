import asyncio
import signal
import time
from contextlib import suppress

import asyncpg
import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.ledger.database import CHANNEL
from runcontrol_server.ledger.writer import ORPHANS
from tests.acts import gone
from tests.agents.scripted import script
from tests.harness import eventually, refused
from tests.replicas.conftest import AGENT, talking, worker_of
from tests.robustness.cluster import cannot_act, replicas, serving


@pytest.mark.parametrize("mode", ["immediate", "fast"])
def test_a_restart_loses_no_event_and_no_cancel(here, there, session, database, mode):
    stream = talking(here, session)
    watcher = there.watch(session, stream.run_id)
    watcher.until("text_delta")
    database.postgres.stop(mode)
    cancel = there.stub.Cancel.future(api.CancelRequest(session_id=session))
    database.postgres.start()
    assert cancel.result().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    stored = here.watch(session, stream.run_id)
    assert stream.finish() == watcher.finish() == stored.finish()
    assert stream.events == watcher.events == stored.events
    assert [event.sequence for event in stored.events] == list(range(1, len(stored.events) + 1))


def test_commits_whose_connections_break_are_stored_once(here, session, database):
    stream = talking(here, session, script(["say", "word ", 1500, 0.001]))
    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'runcontrol'"
    while here.session(session).active_run_id:
        database.sql(f"{cut} AND query ~ '^(COMMIT|INSERT)'")
    assert stream.finish().status == pb.RUN_STATUS_COMPLETED
    assert stream.text == here.messages(session)[-1].text == "word " * 1500


def test_a_watcher_gets_the_events_whose_notices_were_lost(pair, session, database, tmp_path):
    owner, deaf = pair
    stream = talking(
        owner.api, session, script(["say", "a"], ["wait_for", str(tmp_path / "go")], ["say", "b"])
    )
    watcher = deaf.api.watch(session, stream.run_id)
    watcher.until("text_delta")
    eventually(lambda: database.listeners() == 2)
    deaf.freeze()
    database.cut_listeners()
    (tmp_path / "go").touch()
    stream.finish()
    deaf.wake()
    watcher.finish()
    assert watcher.events == stream.events


def test_an_owner_gets_the_cancel_whose_notice_was_lost(pair, session, database):
    deaf, other = pair
    stream = talking(deaf.api, session, script(["say", "a"], ["hang"]))
    eventually(lambda: database.listeners() == 2)
    deaf.freeze()
    database.cut_listeners()
    cancel = other.api.stub.Cancel.future(api.CancelRequest(session_id=session))
    eventually(lambda: database.sql("SELECT 1 FROM mail WHERE sender <> ''"))
    deaf.wake()
    assert cancel.result().run == stream.finish()
    assert cancel.result().run.stop.method == pb.STOP_METHOD_COOPERATIVE


def test_an_outage_of_over_15_seconds_stops_the_runs_and_the_replicas_come_back(
    here, there, session, database
):
    text = script(["pid"], ["say", "a"], ["shield", ["hang"]])
    stream = talking(here, session, text)
    database.postgres.stop()
    try:
        assert refused(stream.finish).reason == "LEDGER_FAILED"
        eventually(lambda: gone(worker_of(stream)))
        eventually(lambda: not (serving(here) or serving(there)))
        assert refused(there.Cancel, session_id=session).reason == "LEDGER_FAILED"
    finally:
        database.postgres.start()
    eventually(lambda: serving(here) and serving(there))
    joined = there.run(session, text, run_id=stream.run_id)
    assert joined.events[: len(stream.events)] == stream.events
    assert joined.run.failure.code == "SERVER_LOST"
    assert here.run(session, "again").text == "echo: again"


def test_connections_that_go_silent_are_replaced_and_the_run_goes_on(relayed, there, session):
    far, relay = relayed[0].api, relayed[1]
    stream = talking(far, session)
    relay.silence()
    assert there.Cancel(session_id=session).run.stop.method == pb.STOP_METHOD_COOPERATIVE
    stored = there.watch(session, stream.run_id)
    assert (stream.finish(), stream.events) == (stored.finish(), stored.events)
    assert far.run(session, "again").text == "echo: again"


def test_a_replica_that_is_cut_off_stops_its_run_before_another_closes_it(relayed, there, session, tmp_path):
    far, relay = relayed[0].api, relayed[1]
    go, acted = tmp_path / "go", tmp_path / "acted"
    tool = ["shield", ["wait_for", str(go)], ["note", str(acted)]]
    stream = talking(far, session, script(["pid"], ["together", tool, ["say", "word ", 100_000, 0.002]]))
    relay.deaf = True
    relay.silence()
    stored = there.watch(session, stream.run_id)
    assert stored.finish().failure.code == "SERVER_LOST"
    assert cannot_act(worker_of(stream))
    go.touch()
    assert not serving(far)
    relay.deaf = False
    with suppress(grpc.RpcError):
        stream.finish()
    assert stored.events[: len(stream.events)] == stream.events
    eventually(lambda: serving(far) and gone(worker_of(stream)))
    assert not acted.exists()
    assert far.run(session, "again").text == "echo: again"


def test_a_replica_that_shuts_down_hands_its_queue_over(there, session, database):
    with replicas(1, AGENT, db=database.url) as (leaving,):
        active = talking(leaving.api, session)
        queued = there.start(session, "next", on_busy=api.ON_BUSY_ENQUEUE)
        queued.until("run_accepted")
        leases = database.leases()
        assert leaving.server.stop(signal.SIGTERM) == 0
        assert len(leases - database.leases()) >= 1
        assert active.finish().stop.cause == pb.STOP_CAUSE_SHUTDOWN
        assert queued.finish().status == pb.RUN_STATUS_COMPLETED


def test_a_replica_announces_the_session_that_it_disowns_and_then_its_own_departure(there, session, database):
    async def notices_of(stop):
        connection, notices = await asyncpg.connect(database.url), []
        await connection.add_listener(CHANNEL, lambda *notice: notices.append(notice[3].split()))
        await asyncio.to_thread(stop)
        # Notices come before the answer to a later query.
        await connection.execute("SELECT")
        await connection.close()
        return notices

    with replicas(1, AGENT, db=database.url) as (leaving,):
        talking(leaving.api, session)
        lease = database.owner(session)
        there.start(session, "next", on_busy=api.ON_BUSY_ENQUEUE).until("run_accepted")
        notices = asyncio.run(notices_of(leaving.server.stop))
    disowned, departed = [words for words in notices if words[0] == lease and ORPHANS in words]
    assert len(disowned) > len(departed)


def test_a_replica_that_stalls_for_two_seconds_keeps_its_lease_and_its_runs(pair, here, session, database):
    stream, lease = talking(here, session), database.owner(session)
    pair[0].freeze()
    time.sleep(2)
    pair[0].wake()
    assert here.Cancel(session_id=session).run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert stream.finish().status == pb.RUN_STATUS_CANCELLED
    assert lease in database.leases()


def test_a_damaged_session_does_not_hold_up_recovery_or_health(pair, here, session, database):
    here.run("damaged", "hello")
    database.sql("UPDATE sessions SET owner = 'gone', summary = '\\xff' WHERE session_id = 'damaged'")
    eventually(lambda: all("cannot be recovered" in replica.server.log for replica in pair))
    with pytest.raises(grpc.RpcError):
        here.run("damaged", "hello")
    here.run(session, "hello")
    database.sql(f"UPDATE sessions SET owner = 'gone' WHERE session_id = '{session}'")
    eventually(
        lambda: database.sql(f"SELECT 1 FROM sessions WHERE session_id = '{session}' AND owner IS NULL")
    )
    assert serving(here)
