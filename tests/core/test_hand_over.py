"""A run outlives its server: at a restart of a single one, and among replicas."""

import signal
from contextlib import ExitStack

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from runcontrol_server.testing import Server
from tests.core.test_steps import CANCELLED, COMPLETED, STEPPING, Job, reach
from tests.harness import Api, eventually, refused
from tests.ledger.commands import succeeds

DETACHED = {"on_disconnect": rpc.ON_DISCONNECT_CONTINUE}
PATIENT = {"disconnect_grace": {"seconds": 60}}


@pytest.fixture
def jobs(tmp_path):
    def make(server, count):
        folders = [tmp_path / str(number) for number in range(count)]
        for folder in folders:
            folder.mkdir()
        return [Job(Api(server.address, "agent"), folder) for folder in folders]

    return make


def begin_to_drain(server):
    server.process.terminate()
    eventually(lambda: "Draining" in server.log)


def replay(server, stream):
    watcher = Api(server.address).watch(stream.session_id, stream.run_id)
    watcher.run = watcher.finish()
    watcher.causes = [each.cause for each in watcher.of("run_continued")]
    return watcher


def test_runs_that_can_move_stop_between_steps_and_the_others_finish(jobs):
    with Server(*STEPPING, "--drain", "600") as server:
        all_jobs = detached, patient, _, _, _ = jobs(server, 5)
        steps = ["wait b", "wait b", "wait b", "wait b", "wait_defer b"]
        fields = [
            DETACHED | {"on_crash": rpc.ON_CRASH_FAIL},
            PATIENT,
            {},
            DETACHED | {"agent": "unmarked"},
            DETACHED,
        ]
        streams = [job.start(text, **more) for job, text, more in zip(all_jobs, steps, fields, strict=True)]
        for stream, text in zip(streams, steps, strict=True):
            reach(stream, text.split()[0])
        begin_to_drain(server)
        for job, text in zip(all_jobs, steps, strict=True):
            job.release(text.split()[0])
        assert [stream.finish().status for stream in streams[2:]] == [COMPLETED] * 3
        assert refused(streams[1].finish).reason == "SHUTTING_DOWN"
        assert server.process.wait() == 0
        assert [job.log for job in all_jobs] == ["wait", "wait", "wait b", "wait b", "wait_defer b deferred"]
        server.start()
        for job, stream in (detached, streams[0]), (patient, streams[1]):
            seen = replay(server, stream)
            assert (seen.run.status, seen.causes) == (COMPLETED, [pb.CONTINUE_CAUSE_HANDED_OVER])
            assert (job.log, seen.text) == ("wait b", "wait: 4. b: 1. ")
        succeeds("verify", "--db", server.db)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_step_that_outlasts_the_drain_is_treated_as_a_crash(jobs, how):
    with Server(*STEPPING) as server:
        safe, doubtful, alone, deserted, late = jobs(server, 5)
        streams = [
            safe.start("a look b", **DETACHED),
            doubtful.start("a wait b", **DETACHED),
            alone.start("a look b"),
            deserted.start("a look b", disconnect_grace={"nanos": 200_000_000}),
            late.start("a look b", limits={"timeout": {"seconds": 3}}, **DETACHED),
        ]
        for stream in streams:
            stream.until(lambda event: event.custom.name in ("look", "wait"))
        server.stop(how)
        safe.release("look")
        server.start()
        seen = [replay(server, stream) for stream in streams]
        assert (seen[0].run.status, seen[0].causes) == (COMPLETED, [pb.CONTINUE_CAUSE_SERVER_LOST])
        assert (seen[1].run.failure.code, "may or may not" in seen[1].run.failure.message) == (
            "SERVER_LOST",
            True,
        )
        if how == signal.SIGTERM:
            assert seen[2].run.stop.cause == pb.STOP_CAUSE_SHUTDOWN
        else:
            assert seen[2].run.failure.message.endswith("it has no caller left")
        assert [each.run.stop.cause for each in seen[3:]] == [
            pb.STOP_CAUSE_DISCONNECTED,
            pb.STOP_CAUSE_TIMEOUT,
        ]
        assert [job.log for job in (safe, doubtful, alone)] == ["a look look b", "a wait", "a look"]


def test_a_steering_message_that_was_accepted_is_answered_before_the_server_leaves(jobs):
    with Server(*STEPPING, "--drain", "600") as server:
        (job,) = jobs(server, 1)
        reach(job.start("wait b"), "wait")
        steer = job.steer("c")
        begin_to_drain(server)
        job.release("wait")
        assert (steer.finish().status, job.log, server.process.wait()) == (COMPLETED, "wait c", 0)


def test_a_cancel_reaches_a_run_that_waits_for_the_restart(jobs):
    with Server(*STEPPING, "--drain", "600") as server:
        moving, staying = jobs(server, 2)
        stream, holder = moving.start("wait b", **DETACHED), staying.start("wait")
        reach(stream, "wait"), reach(holder, "wait")
        begin_to_drain(server)
        moving.release("wait")
        stream.until("tool_result")
        assert moving.api.Cancel(session_id=moving.session).run.status == CANCELLED
        staying.release("wait")
        assert (server.process.wait(), moving.log) == (0, "wait")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_caller_on_another_replica_sees_one_stream(jobs, postgres, how):
    with ExitStack() as stack:
        db = postgres.new_database()
        first, second = (stack.enter_context(Server(*STEPPING, "--drain", "600", db=db)) for _ in range(2))
        (job,) = jobs(first, 1)
        began = job.start("a look b", **PATIENT)
        reach(began, "look")
        job.api = Api(second.address, "agent")
        stream = job.start("a look b", run_id=began.run_id)
        reach(stream, "look")
        begin_to_drain(first) if how == signal.SIGTERM else first.stop(how)
        if how == signal.SIGKILL:
            reach(stream, "look")
        job.release("look")
        assert (stream.finish().status, stream.text) == (COMPLETED, "a: 1. look: 4. b: 1. ")
        assert job.log == ("a look b" if how == signal.SIGTERM else "a look look b")
        assert [event.sequence for event in stream.events] == list(range(1, len(stream.events) + 1))
        first.process.wait()
