"""A run starts `here`, and the calls about it go `there`."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.harness import answer, error_info, eventually, new_id, refused

HANG = script(["say", "working"], ["hang"])


def hanging(replica, session, text=HANG, **fields):
    stream = replica.start(session, text, **fields)
    stream.until("text_delta")
    return stream


def race(streams):
    """Each one's ended run, or the reason that it was refused."""

    def outcome(stream):
        try:
            return stream.finish()
        except grpc.RpcError as error:
            return error_info(error).reason

    with ThreadPoolExecutor(len(streams)) as pool:
        return list(pool.map(outcome, streams))


def callers(database, session):
    """The replicas that hold a caller of the session, or wait for one to come back."""
    query = f"SELECT replica FROM callers JOIN sessions ON key = session WHERE session_id = '{session}'"
    return set(database.sql(query).split())


def test_cancel_stops_the_run_and_answers_with_its_ending(here, there, session):
    stream = hanging(here, session)
    response = there.Cancel(session_id=session, reason="enough")
    assert response.stopped
    assert response.run == stream.finish()
    assert (response.run.stop.reason, response.run.stop.method) == ("enough", pb.STOP_METHOD_COOPERATIVE)


def test_a_cancel_repeated_on_either_replica_acts_once(here, there, session):
    hanging_run = hanging(here, session)
    first = there.Cancel(session_id=session, request_id="once")
    hanging_run.finish()
    later = hanging(there, session)
    assert [replica.Cancel(session_id=session, request_id="once") for replica in (here, there)] == [
        first,
        first,
    ]
    assert here.session(session).active_run_id == later.run_id


def test_the_owners_refusal_reaches_the_caller_whole(here, there, session):
    stream = hanging(here, session)
    info = refused(there.start, session, "second")
    assert (info.reason, info.metadata["run_id"]) == ("SESSION_BUSY", stream.run_id)


def test_rewind_stops_the_run_and_both_replicas_forget_it(here, there, session):
    kept = here.run(session, script(["set", "plan", "free"]))
    undone = there.run(session, script(["set", "plan", "paid"]))
    active = hanging(here, session)
    response = there.Rewind(session_id=session, to_run_id=kept.run_id)
    assert list(response.rewound.rewound_run_ids) == [undone.run_id, active.run_id]
    assert response.stopped_run.status == active.finish().status == pb.RUN_STATUS_CANCELLED
    prompts = []
    for replica in here, there:
        probe = replica.run(session, script(["prompt"]))
        prompts += [probe.of("custom")[0].value_json]
        replica.Rewind(session_id=session, before_run_id=probe.run_id)
    assert prompts[0] == prompts[1]
    assert "free" in prompts[0] and "paid" not in prompts[0]


def test_watch_follows_a_run_live_with_no_gap_or_repeat(here, there, session, tmp_path):
    go = str(tmp_path / "go")
    stream = hanging(here, session, script(["say", "a"], ["wait_for", go], ["say", "b", 200, 0.001]))
    watcher = there.watch(session, stream.run_id)
    watcher.until("text_delta")
    open(go, "w").close()
    stream.finish(), watcher.finish()
    assert watcher.events == stream.events
    assert watcher.text == "a" + "b" * 200


def test_a_retried_start_joins_the_run(here, there, session, tmp_path):
    go, log = tmp_path / "go", tmp_path / "log"
    text = script(["tool", "pay", 1, ["note", str(log)]], ["say", "paid"], ["wait_for", str(go)])
    first = hanging(here, session, text)
    second = hanging(there, session, text, run_id=first.run_id)
    go.touch()
    assert first.finish().status == second.finish().status == pb.RUN_STATUS_COMPLETED
    assert first.events == second.events
    assert log.read_text() == "done\n"


def test_enqueued_runs_keep_their_order_and_either_replica_releases_them(here, there, session):
    active = hanging(here, session)
    queued = []
    for replica in there, here, there:
        queued.append(replica.start(session, "queued", on_busy=api.ON_BUSY_ENQUEUE))
        queued[-1].until("run_accepted")
    assert there.Cancel(session_id=session).session.queue_held
    there.ReleaseQueue(session_id=session)
    assert [stream.finish().previous_run_id for stream in queued] == [
        stream.run_id for stream in (active, *queued[:2])
    ]


def test_a_newer_run_supersedes_the_active_one(here, there, session):
    old = hanging(here, session)
    new = there.run(session, "instead", on_busy=api.ON_BUSY_REWIND)
    assert old.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    assert (new.run.previous_run_id, new.text) == ("", "echo: instead")


def test_an_approval_is_answered_on_another_replica(here, there, session, tmp_path):
    log = tmp_path / "log"
    (interrupt,) = here.run(session, script(["gate", str(log)])).run.interrupts
    assert (
        there.run(session, resume=[answer(interrupt, {"approved": True})]).run.status
        == pb.RUN_STATUS_COMPLETED
    )
    assert log.read_text() == "original\n"


def test_delete_stops_the_run_and_ends_the_watchers_of_both(here, there, session):
    stream = hanging(here, session)
    watchers = [replica.watch(session) for replica in (here, there)]
    for watcher in watchers:
        watcher.until("text_delta")
    there.DeleteSession(session_id=session)
    assert stream.finish().status == pb.RUN_STATUS_CANCELLED
    assert race(watchers) == ["SESSION_NOT_FOUND"] * 2
    assert here.run(session, "anew").events[0].sequence == 1


def test_a_caller_that_rejoins_elsewhere_within_its_grace_keeps_the_run(here, there, session, database):
    fields = {"run_id": new_id(), "disconnect_grace": {"seconds": 3}}
    first = hanging(here, session, **fields)
    (left,) = callers(database, session)
    first.call.cancel()
    second = there.start(session, HANG, after_sequence=first.events[-2].sequence, **fields)
    second.until("text_delta")
    eventually(lambda: left not in callers(database, session))
    assert there.Cancel(session_id=session).run.stop.cause == pb.STOP_CAUSE_REQUESTED


@pytest.mark.parametrize("order", [(0,), (1, 0), (0, 1)])
def test_the_last_caller_to_leave_stops_the_run(pair, session, database, order):
    run_id = new_id()
    streams = [hanging(pair[index].api, session, run_id=run_id) for index in sorted(order)]
    eventually(lambda: len(callers(database, session)) == len(order))
    for index in order[:-1]:
        streams[index].call.cancel()
        eventually(lambda: len(callers(database, session)) == 1)
        assert pair[0].api.GetRun(session_id=session, run_id=run_id).run.status == pb.RUN_STATUS_RUNNING
    streams[order[-1]].call.cancel()
    assert pair[1].api.watch(session, run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_callers_that_leave_both_replicas_at_once_stop_the_run(here, there, database):
    for _ in range(5):
        session, run_id = new_id(), new_id()
        streams = [hanging(replica, session, run_id=run_id) for replica in (here, there)]
        eventually(lambda session=session: len(callers(database, session)) == 2)
        for stream in streams:
            stream.call.cancel()
        assert here.watch(session, run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED


@pytest.mark.parametrize("exists", [False, True])
def test_of_racing_starts_one_runs(here, there, exists):
    for _ in range(10):
        session = new_id()
        if exists:
            here.CreateSession(session_id=session)
        streams = [replica.start(session, HANG) for replica in (here, there) * 2]
        started = []
        for stream in streams:
            try:
                started.append(stream.until("text_delta"))
            except grpc.RpcError as error:
                assert error_info(error).reason == "SESSION_BUSY"
        assert len(started) == len(there.ListRuns(session_id=session).runs) == 1


def test_racing_starts_with_one_id_are_one_run(here, there, tmp_path):
    log = tmp_path / "log"
    for round in range(1, 11):
        session = new_id()
        streams = [
            replica.start(session, script(["note", str(log)]), run_id="same") for replica in (here, there) * 2
        ]
        assert {run.status for run in race(streams)} == {pb.RUN_STATUS_COMPLETED}
        assert all(stream.events == streams[0].events for stream in streams)
        assert log.read_text().count("done") == round


def test_of_racing_resumes_one_runs_the_tool(here, there, tmp_path):
    log = tmp_path / "log"
    for round in range(1, 11):
        session = new_id()
        (interrupt,) = here.run(session, script(["gate", str(log)])).run.interrupts
        resume = [answer(interrupt, {"approved": True})]
        outcomes = race([replica.start(session, resume=resume) for replica in (here, there) * 2])
        assert outcomes.count("INTERRUPT_ALREADY_ANSWERED") == 3
        assert log.read_text().count("original") == round


def test_racing_enqueues_all_run_one_after_another(here, there, session):
    runs = race(
        [replica.start(session, "hello", on_busy=api.ON_BUSY_ENQUEUE) for replica in (here, there) * 10]
    )
    assert {run.status for run in runs} == {pb.RUN_STATUS_COMPLETED}
    assert len({run.previous_run_id for run in runs}) == 20
