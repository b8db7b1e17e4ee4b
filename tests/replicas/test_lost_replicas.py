"""Every fault that takes a lease to play out happens at once, so that the tests share one wait."""

from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.harness import eventually, kind
from tests.replicas.conftest import AGENT
from tests.robustness.cluster import cannot_act, replicas

HANG = script(["say", "working"], ["hang"])
CONTINUE = {"on_disconnect": api.ON_DISCONNECT_CONTINUE}
# A commit that holds a label "stall" sleeps for that many seconds.
STALL = """
CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN PERFORM pg_sleep(NEW.value::float); RETURN NEW; END $$;
CREATE TRIGGER stall BEFORE INSERT ON labels FOR EACH ROW WHEN (NEW.name = 'stall') EXECUTE FUNCTION stall();
"""


def begin(replica, session, text=HANG, until="text_delta", **fields):
    stream = replica.api.start(session, text, **fields)
    stream.until(until)
    return stream


@pytest.fixture(scope="module")
def scene(database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost")
    go, log = str(folder / "go"), folder / "log"
    with replicas(6, AGENT, db=database.url) as (dead, frozen, stuck, slow, survivor, other):
        database.sql(STALL)
        enqueue = {"on_busy": api.ON_BUSY_ENQUEUE, "until": "run_accepted"}
        scene = SimpleNamespace(frozen=frozen, survivor=survivor, other=other, log=log, go=folder / "go")
        scene.streams = {
            "in a tool": begin(dead, "tool", script(["tool", "pay", 1, ["hang"]]), "tool_call", **CONTINUE),
            "queued": begin(survivor, "tool", "next", **enqueue),
            "queued by the dead": begin(dead, "tool", "dropped", **enqueue),
            "queued to continue": begin(dead, "tool", "last", **enqueue, **CONTINUE),
            "to cancel": begin(dead, "cancel"),
            "stopping": begin(dead, "stopping", script(["set", "key", 1], ["hang"]), "state_changed"),
            "many": [begin(dead, f"many{number}") for number in range(30)],
            "owned": begin(survivor, "left", run_id="run"),
            "left": begin(dead, "left", run_id="run"),
            "stuck": begin(stuck, "stuck"),
            "slow": begin(slow, "slow"),
            "frozen": begin(
                frozen,
                "frozen",
                script(
                    ["say", "early"],
                    ["wait_for", go],
                    ["say", "late"],
                    ["tool", "pay", 1, ["note", str(log)]],
                ),
            ),
            "shielded": begin(frozen, "shielded", script(["pid"], ["shield", ["hang"]]), "custom"),
        }
        eventually(
            lambda: (
                database.sql(
                    "SELECT count(*) FROM callers JOIN sessions ON key = session WHERE session_id = 'left'"
                )
                == "2"
            )
        )
        scene.streams["owned"].call.cancel()
        rewinding = api.CancelRequest(session_id="stopping", rewind=True, grace={"seconds": 600})
        scene.rewinding = dead.api.stub.Cancel.future(rewinding)
        scene.streams["stopping"].until("run_stopping")
        scene.stalled = [
            replica.api.start(f"stall{seconds}", "hello", labels={"stall": str(seconds)})
            for replica, seconds in [(stuck, 600), (slow, 5)]
        ]
        eventually(
            lambda: database.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "2"
        )

        dead.kill(), frozen.freeze(), stuck.freeze()
        scene.go.touch()
        scene.cancel = other.api.stub.Cancel.future(api.CancelRequest(session_id="cancel"))
        scene.slow = slow
        yield scene


def ending(scene, name):
    stream = scene.streams[name]
    watcher = scene.other.api.watch(stream.session_id, stream.run_id)
    watcher.run = watcher.finish()
    assert watcher.events[: len(stream.events)] == stream.events
    return watcher


@pytest.mark.parametrize("name", ["in a tool", "frozen", "stuck"])
def test_a_lost_replicas_run_is_closed(scene, name):
    run = ending(scene, name).run
    assert (run.status, run.failure.code) == (pb.RUN_STATUS_FAILED, "SERVER_LOST")


def test_its_open_call_is_closed_as_unknown(scene):
    assert [result.outcome for result in ending(scene, "in a tool").of("tool_result")] == [
        pb.TOOL_OUTCOME_UNKNOWN
    ]


def test_its_queue_goes_on_without_the_runs_whose_callers_went_with_it(scene):
    scene.streams["queued"].finish()
    assert scene.streams["queued"].text == "echo: next"
    assert ending(scene, "queued by the dead").run.stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert ending(scene, "queued to continue").text == "echo: last"


def test_a_cancel_that_waited_for_it_is_answered(scene):
    assert scene.cancel.result().session.active_run_id == ""
    assert scene.cancel.result().run == ending(scene, "to cancel").run


def test_a_stop_and_rewind_that_it_had_accepted_complete(scene):
    run = ending(scene, "stopping").run
    assert (run.status, run.stop.method) == (pb.RUN_STATUS_CANCELLED, pb.STOP_METHOD_FENCED)
    scene.other.api.watch("stopping").until("rewound")
    assert scene.other.api.state("stopping") == {}


def test_a_run_whose_last_caller_went_with_it_is_stopped(scene):
    assert ending(scene, "left").run.stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_survivors_that_race_to_recover_end_each_run_once(scene):
    for stream in scene.streams["many"]:
        assert scene.other.api.watch(stream.session_id, stream.run_id).finish().failure.code == "SERVER_LOST"
        assert scene.survivor.api.run(stream.session_id, "again").events[0].sequence == len(stream.events) + 3
    assert "Traceback" not in scene.survivor.server.log + scene.other.server.log


def test_a_commit_that_outlasts_a_lease_does_not_cost_the_lease(scene):
    assert scene.stalled[1].finish().status == pb.RUN_STATUS_COMPLETED
    assert scene.slow.api.Cancel(session_id="slow").run.stop.method == pb.STOP_METHOD_COOPERATIVE


def test_a_frozen_replicas_workers_have_stopped_when_their_runs_end_despite_a_shield(scene):
    (worker,) = ending(scene, "shielded").of("custom")
    assert cannot_act(int(worker.value_json))


def test_a_frozen_replica_that_wakes_writes_nothing_and_serves_again(scene):
    closed = ending(scene, "frozen")
    successor = begin(scene.survivor, "frozen")
    scene.frozen.wake()
    # Its caller hears of the failure, or of the ending that another replica wrote.
    with suppress(grpc.RpcError):
        scene.streams["frozen"].finish()
    assert scene.streams["frozen"].events == closed.events[: len(scene.streams["frozen"].events)]
    eventually(
        lambda: (
            scene.frozen.api.stub.Cancel.future(api.CancelRequest(session_id="frozen")).code().name == "OK"
        )
    )
    assert successor.finish().stop.cause == pb.STOP_CAUSE_REQUESTED
    assert scene.frozen.api.run("frozen", "again").text == "echo: again"
    whole = scene.other.api.watch("frozen")
    whole.until(lambda event: kind(event) == "text_delta" and "again" in event.text_delta.text)
    assert whole.events[: len(closed.events) + len(successor.events)] == closed.events + successor.events
    assert "late" not in whole.text
    assert not scene.log.exists()
