"""Recovery, pause, proceed and steering, for plain agents. tests/conformance has them for each framework."""

import json
import os
import random
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from tests.conformance.talk import custom, lines
from tests.harness import AGENTS, Api, answer, eventually, new_id, refused

STEPPING = [f"{AGENTS}/stepping.py:{name}" for name in ("agent", "blocking", "reader", "nesting", "unmarked")]
COMPLETED, CANCELLED, FAILED = pb.RUN_STATUS_COMPLETED, pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_FAILED


@pytest.fixture(scope="module")
def server(serve_agents, new_ledger):
    return serve_agents(*STEPPING, "--max-queue", "3", db=new_ledger())


class Job:
    """One session with an agent of stepping.py."""

    def __init__(self, api, folder):
        self.api, self.folder, self.session = api, folder, new_id()

    def start(self, steps, **fields):
        return self.api.start(self.session, f"{self.folder} {steps}", **fields)

    def steer(self, steps, **fields):
        stream = self.start(steps, on_busy=rpc.ON_BUSY_STEER, **fields)
        stream.until("run_accepted")
        return stream

    def proceed(self, **fields):
        return self.api.run(self.session, proceed=True, **fields)

    def pause(self, stream, **fields):
        request = rpc.CancelRequest(session_id=self.session, after_step=True, **fields)
        pausing = self.api.stub.Cancel.future(request)
        stream.until("run_stopping")
        return pausing

    def release(self, step):
        (self.folder / step).touch()

    @property
    def log(self):
        return " ".join(lines(self.folder / "log"))

    def said(self):
        messages = self.api.messages(self.session)
        return "".join(
            each.text for each in messages if each.role == pb.ROLE_ASSISTANT and not each.incomplete
        )

    def asked(self):
        messages = self.api.messages(self.session)
        return [each.text.partition(" ")[2] for each in messages if each.role == pb.ROLE_USER]


def reach(stream, step):
    """Gives the worker's process id."""
    return int(stream.until(custom(step)).custom.value_json)


def kill_in(stream, step):
    os.kill(reach(stream, step), signal.SIGKILL)


@pytest.fixture
def job(api, tmp_path):
    return Job(api, tmp_path)


# Recovery


def test_a_stream_carries_on_when_its_worker_dies(job):
    stream = job.start("a big fail a look b")
    kill_in(stream, "look")
    reach(stream, "look")
    job.release("look")
    run = stream.finish()
    assert (run.status, run.continuations, job.log) == (COMPLETED, 1, "a big fail a look look b")
    assert stream.text == job.said() == f"a: 1. big: {3 * 2**20}. fail: 0. a: 1. look: 4. b: 1. "
    assert (run.usage.tool_calls, run.usage.input_tokens, run.usage.cost_usd) == (6, 50, 2.5)
    sequences = [event.sequence for event in stream.events]
    assert sequences == list(range(1, len(sequences) + 1))


@pytest.mark.parametrize(
    ("steps", "fields", "words"),
    [
        ("a wait", {}, "its call of 'act' may or may not have had its effect"),
        ("a look", {"on_crash": rpc.ON_CRASH_FAIL}, "died"),
        ("a look", {"agent": "unmarked"}, "died"),
        ("defer look", {}, "it had deferred actions"),
    ],
)
def test_a_run_that_may_not_go_on_fails_and_says_why(job, steps, fields, words):
    stream = job.start(steps, **fields)
    kill_in(stream, steps.split()[-1])
    failure = stream.finish().failure
    assert (failure.code, job.log, stream.of("run_continued")) == ("WORKER_LOST", steps, [])
    assert failure.message.endswith(words)


def test_a_call_in_doubt_is_not_repeated_when_the_run_goes_on(job):
    stream = job.start("wait b", on_crash=rpc.ON_CRASH_CONTINUE)
    kill_in(stream, "wait")
    assert (stream.finish().status, job.log, job.said()) == (COMPLETED, "wait b", "wait: 0. b: 1. ")
    assert stream.of("tool_result")[0].outcome == pb.TOOL_OUTCOME_UNKNOWN


def test_a_run_goes_on_at_most_three_times(job):
    stream = job.start("look")
    for _ in range(4):
        kill_in(stream, "look")
    run = stream.finish()
    assert (run.status, run.continuations) == (FAILED, 3)
    assert "already done so 3 times" in run.failure.message


def test_limits_span_the_attempts(job):
    stream = job.start("a look b c", limits={"max_tool_calls": 3})
    kill_in(stream, "look")
    job.release("look")
    assert stream.finish().stop.cause == pb.STOP_CAUSE_BUDGET
    assert job.log.replace("look look", "look") == "a look b"


def test_a_pending_cancel_wins_over_going_on(job):
    stream = job.start("look b")
    worker = reach(stream, "look")
    pausing = job.pause(stream)
    os.kill(worker, signal.SIGKILL)
    run = pausing.result().run
    assert (run.status, run.stop.method, job.log) == (CANCELLED, pb.STOP_METHOD_KILLED, "look")


def test_a_secret_answer_outlives_a_worker_but_cannot_be_proceeded_with(job):
    (interrupt,) = job.start("secret").finish().interrupts
    stream = job.api.start(job.session, resume=[answer(interrupt, f"{job.folder} look")])
    kill_in(stream, "look")
    reach(stream, "look")
    job.api.Cancel(session_id=job.session)
    assert refused(job.api.start, job.session, proceed=True).reason == "CANNOT_PROCEED"


def test_a_call_inside_a_finished_call_is_not_taken_for_a_later_one_like_it(job):
    stream = job.start("look", agent="nesting")
    kill_in(stream, "look")
    reach(stream, "look")
    job.release("look")
    assert (stream.finish().status, job.log) == (COMPLETED, "b a look look a")


def test_entering_a_finished_call_again_fails_rather_than_repeats_it(job):
    stream = job.start("careless wait", agent="blocking", on_crash=rpc.ON_CRASH_CONTINUE)
    kill_in(stream, "wait")
    assert "was made in an earlier attempt" in stream.finish().failure.message
    assert job.log == "careless wait"


# Pause and proceed


@pytest.mark.parametrize("agent", ["agent", "blocking"])
def test_a_pause_lets_the_step_finish_and_proceed_takes_the_next(job, agent):
    stream = job.start("a wait b", agent=agent)
    reach(stream, "wait")
    pausing = job.pause(stream)
    assert not pausing.done()
    job.release("wait")
    assert (pausing.result().run.status, job.log) == (CANCELLED, "a wait")
    stream.finish()
    assert [result.outcome for result in stream.of("tool_result")] == [pb.TOOL_OUTCOME_SUCCEEDED] * 2
    later = job.proceed(agent=agent).run
    assert (later.status, later.turn_run_id, later.proceeds) == (COMPLETED, stream.run_id, True)
    assert (job.log, job.asked()) == ("a wait b", ["a wait b"])
    assert refused(job.api.start, job.session, proceed=True, agent=agent).reason == "NOTHING_TO_PROCEED"


def test_a_pause_lasts_at_most_its_grace_and_a_plain_cancel_ends_it(job):
    stream = job.start("wait b")
    reach(stream, "wait")
    run = job.pause(stream, grace={"nanos": 50_000_000}).result().run
    assert (run.status, run.stop.after_step) == (CANCELLED, False)
    stream = job.start("wait b")
    reach(stream, "wait")
    pausing = job.pause(stream)
    assert job.api.Cancel(session_id=job.session).run == pausing.result().run
    stream.finish()
    assert [stop.after_step for stop in stream.of("run_stopping")] == [True, False]
    assert job.proceed().text == "0. b: 1. "
    assert job.log == "wait wait b"


def test_proceed_after_a_timeout_keeps_the_settings_and_history_unless_it_has_its_own(job):
    job.start("a").finish()
    stream = job.start("look", settings_json='{"model": "x"}', limits={"timeout": {"nanos": 200_000_000}})
    assert stream.finish().stop.cause == pb.STOP_CAUSE_TIMEOUT
    job.release("look")
    inherited = job.proceed().run
    job.api.Rewind(session_id=job.session, before_run_id=inherited.run_id)
    own = job.proceed(settings_json='{"model": "y"}').run
    outputs = [json.loads(run.output_json) for run in (inherited, own)]
    assert [output["settings"] for output in outputs] == [{"model": "x"}, {"model": "y"}]
    assert outputs[0]["history"] == [f"{job.folder} a", "a: ", "", "1. "]


def test_proceed_retries_only_the_marked_call_that_the_run_failed_with(job):
    assert job.start("needed", agent="reader").finish().status == FAILED
    assert job.proceed(agent="reader").run.status == FAILED
    for name in "optional", "needed":
        (job.folder / name).write_text(name)
    assert job.proceed(agent="reader").run.status == COMPLETED
    assert (job.said(), job.log) == ("needed", "a")


def test_an_edit_and_a_cancel_with_rewind_take_the_whole_turn(job):
    stream = job.start("a wait wait2")
    reach(stream, "wait")
    job.api.Cancel(session_id=job.session)
    later = job.api.start(job.session, proceed=True)
    reach(later, "wait2")
    rewound = job.api.Cancel(session_id=job.session, rewind=True).rewound
    assert (list(rewound.rewound_run_ids), job.asked()) == ([stream.run_id, later.run_id], [])


def test_a_pause_that_comes_after_a_question_leaves_it_open(job):
    (question,) = job.start("secret").finish().interrupts
    paused = job.api.Cancel(session_id=job.session, after_step=True)
    assert (paused.stopped, list(paused.session.open_interrupts)) == (False, [question])


def test_proceed_is_refused_by_name(job):
    def reason(**fields):
        return refused(job.api.start, job.session, proceed=True, **fields).reason

    assert reason() == "NOTHING_TO_PROCEED"
    assert reason(text="more") == reason(replace_run_id="x") == "INVALID_FIELD"
    stream = job.start("wait", agent="unmarked")
    reach(stream, "wait")
    assert reason(agent="", on_busy=rpc.ON_BUSY_ENQUEUE) == "SESSION_BUSY"
    job.api.Cancel(session_id=job.session)
    assert reason(agent="") == "CANNOT_PROCEED"
    job.start("secret", agent="").finish()
    assert reason(agent="") == "RESUME_REQUIRED"
    job.api.Cancel(session_id=job.session)
    assert reason(agent="") == "NOTHING_TO_PROCEED"
    able = {agent.name: agent.can_continue for agent in job.api.ListAgents().agents}
    assert able == {"agent": True, "blocking": True, "reader": True, "nesting": True, "unmarked": False}


# Steering


def test_steering_needs_no_opt_in_and_goes_ahead_of_the_queue(job, server):
    job.api = Api(server.address, "unmarked")
    stream = job.start("wait deploy")
    reach(stream, "wait")
    queued = job.start("later", on_busy=rpc.ON_BUSY_ENQUEUE)
    queued.until("run_accepted")
    first, second = job.steer("one"), job.steer("two")
    assert refused(job.start, "three", on_busy=rpc.ON_BUSY_STEER).reason == "QUEUE_FULL"
    stream.call.cancel()
    job.release("wait")
    assert [each.finish().status for each in (first, second, queued)] == [CANCELLED, COMPLETED, COMPLETED]
    assert (job.log, job.asked()) == ("wait two later", ["wait deploy", "one", "two", "later"])
    assert job.said().startswith("wait: two")
    job.start("uno", replace_run_id=first.run_id).finish()
    assert job.asked() == ["wait deploy", "uno"]


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_steering_message_whose_caller_leaves_still_arrives(job, leaver):
    reach(job.start("wait"), "wait")
    steers = [job.steer("one"), job.steer("two")]
    steers[leaver].call.cancel()
    eventually(lambda: job.api.GetRun(session_id=job.session, run_id=steers[leaver].run_id).run.stop.cause)
    job.release("wait")
    last = job.api.watch(job.session, steers[1].run_id).finish()
    assert job.asked() == ["wait", "one", "two"]
    assert (last.status, job.log) == ((CANCELLED, "wait") if leaver else (COMPLETED, "wait two"))


def test_an_edit_of_a_steering_message_that_waits_keeps_those_before_it(job):
    reach(job.start("wait"), "wait")
    steers = [job.steer(text) for text in ("one", "two", "three")]
    assert job.start("dos", replace_run_id=steers[1].run_id).finish().status == COMPLETED
    assert (job.log, job.asked()) == ("wait dos", ["wait", "one", "dos"])


def test_steering_an_idle_session_starts_and_a_waiting_one_declines(job):
    assert job.steer("secret").finish().interrupts
    assert (job.steer("a").finish().status, job.asked()) == (COMPLETED, ["secret", "a"])


@pytest.mark.parametrize("seed", range(3))
def test_steering_messages_arrive_in_order_whenever_they_come(job, seed):
    chance, streams, texts = random.Random(seed), [], []
    for number in range(12):
        texts.append(" ".join(f"s{number}.{step}" for step in range(chance.randint(1, 3))))
        streams.append(job.steer(texts[-1]))
        # The queue is short, so every third message has to start before the next is sent.
        moments = ["run_started", "run_ended"] + (["", "", ""] if number % 3 else [])
        if moment := chance.choice(moments):
            streams[-1].until(moment)
    assert [stream.finish().status for stream in streams][-1] == COMPLETED
    steps = job.log.split()
    assert job.asked() == texts and steps == [step for step in " ".join(texts).split() if step in steps]
    assert all(
        result.outcome != pb.TOOL_OUTCOME_UNKNOWN for stream in streams for result in stream.of("tool_result")
    )
