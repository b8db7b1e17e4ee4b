"""Every way in which a live agent is stopped, and what becomes of its call."""

import os
import signal
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.system.processes import Process
from tests.harness import eventually, refused
from tests.live.agents import script
from tests.live.support import Call, has_stopped_writing, wait_for_writes


def is_gone(pid):
    process = Process.find(pid)
    return process is None or process.has_exited()


def test_cancel_stops_the_answer_and_leaves_the_call_open(api, session):
    with Call(api, session) as call:
        call.hanging(["unprompted"], ["hear", "Tell me"], ["say", "Once upon"])
        answer = api.Cancel(session_id=session)
        assert (answer.stopped, answer.run.status) == (True, pb.RUN_STATUS_CANCELLED)
        assert call.until("message_ended").incomplete
        assert call.until("run_ended") == answer.run
        assert call.was_cleared
        assert call.until("live_changed").state == pb.LIVE_STATE_RECONNECTED
        seen = call.look()
    assert (seen["reconnected"], seen["connected_with"]) == (True, ["Tell me", "Once upon"])


@pytest.mark.parametrize("tool", ["write_in_task", "write_forever"])
def test_nothing_of_a_tool_acts_once_cancel_has_answered(api, session, path, tool):
    with Call(api, session) as call:
        call.send(text=script(["call", tool, {"path": path}]))
        wait_for_writes(path)
        api.Cancel(session_id=session)
        size = Path(path).stat().st_size
        assert call.until("tool_result").outcome == pb.TOOL_OUTCOME_UNKNOWN
        call.until("run_ended")
        assert has_stopped_writing(path, call)
    assert Path(path).stat().st_size == size


def test_cancel_between_exchanges_stops_what_an_earlier_one_started(api, session, path):
    with Call(api, session) as call:
        call.exchange(["background", path])
        wait_for_writes(path)
        assert not api.Cancel(session_id=session).stopped
        assert has_stopped_writing(path, call)


def test_a_late_cancel_of_an_earlier_exchange_leaves_the_agent_alone(api, session):
    with Call(api, session) as call:
        first = call.exchange(["say", "One"])
        call.exchange(["say", "Two"])
        api.Cancel(session_id=session, run_id=first.run_id)
        assert not call.look()["reconnected"]


def test_a_message_that_waited_behind_a_cancelled_exchange_is_answered(api, session):
    with Call(api, session, settings={"serial": True}) as call:
        call.hanging()
        call.send(text=script(["say", "Second"]))
        call.send(text=script(["say", "Third"]))
        api.Cancel(session_id=session)
        assert [call.until("text_delta").text for _ in range(2)] == ["Second", "Third"]


def test_cancel_after_the_step_lets_a_tool_finish(api, session, path):
    with Call(api, session) as call:
        call.send(text=script(["call", "wait_for_file", {"path": path}], ["say", "Too late"]))
        call.until("tool_call")
        answer = api.stub.Cancel.future(api.request("Cancel", session_id=session, after_step=True))
        call.until("run_stopping")
        Path(path).touch()
        assert call.until("tool_result").outcome == pb.TOOL_OUTCOME_SUCCEEDED
        assert answer.result().stopped
        call.until("run_ended")
        assert call.exchange(["call", "add", {"a": 1, "b": 1}]).status == pb.RUN_STATUS_COMPLETED


def test_a_barge_in_that_cuts_a_blocking_tool_off_stops_it(api, session, path):
    with Call(api, session) as call:
        call.send(text=script(["call", "write_forever", {"path": path}]))
        wait_for_writes(path)
        call.signal("SPEECH_STARTED")
        assert call.until("run_ended").stop.cause == pb.STOP_CAUSE_SUPERSEDED
        assert has_stopped_writing(path, call)


@pytest.mark.parametrize("is_answering", [False, True])
def test_a_rewind_connects_the_agent_again_with_the_rewound_history(api, session, path, is_answering):
    with Call(api, session) as call:
        call.exchange(["unprompted"], ["hear", "One"], ["set", "n", 1])
        second = call.exchange(
            ["unprompted"], ["hear", "Two"], ["set", "n", 2], ["call", "book", {"path": path}]
        )
        if is_answering:
            call.hanging()
        api.Rewind(session_id=session, before_run_id=second.run_id)
        assert Path(path).read_text() == "undone"
        call.until("rewound")
        seen = call.look()
    assert (seen["connected_with"], seen["history"], seen["state"]) == (["One"], ["One"], {"n": 1})


def test_a_dry_run_and_a_refused_rewind_leave_the_agent_alone(api, session):
    with Call(api, session) as call:
        run_id = call.exchange(["say", "One"]).run_id
        api.Rewind(session_id=session, before_run_id=run_id, dry_run=True)
        refused(api.Rewind, session_id=session, before_run_id=run_id, expected_head_run_id="other")
        assert not call.look()["reconnected"]


@pytest.mark.parametrize(
    ("limits", "step", "cause"),
    [
        ({"max_tokens": 5}, ["spend", 9], pb.STOP_CAUSE_BUDGET),
        ({"max_tool_calls": 1}, ["call", "add", {"a": 1, "b": 1}], pb.STOP_CAUSE_BUDGET),
        ({"timeout": {"nanos": 500_000_000}}, ["say", "Slow"], pb.STOP_CAUSE_TIMEOUT),
    ],
)
def test_a_limit_stops_one_exchange(api, session, limits, step, cause):
    with Call(api, session, limits=limits) as call:
        assert call.exchange(step, step, ["hang"]).stop.cause == cause
        assert call.until("live_changed").state == pb.LIVE_STATE_RECONNECTED


@pytest.mark.parametrize("how", ["cancel", "hang_up"])
def test_the_tools_stop_when_the_caller_leaves(api, session, path, how):
    with Call(api, session) as call:
        pid = call.look()["pid"]
        call.send(text=script(["call", "write_forever", {"path": path}]))
        wait_for_writes(path)
        call.hang_up() if how == "hang_up" else call.rpc.cancel()
    watch = api.watch(session)
    watch.until(lambda event: event.live_changed.state == pb.LIVE_STATE_CLOSED)
    watch.call.cancel()
    assert watch.of("run_ended")[-1].stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert is_gone(pid)
    assert refused(api.start, session, proceed=True).reason == "CANNOT_PROCEED"
    assert api.run(session, "Hello").run.status == pb.RUN_STATUS_COMPLETED


def test_an_agent_that_returns_ends_the_call_and_leaves_nothing(api, session, path):
    with Call(api, session) as call:
        call.exchange(["background", path])
        wait_for_writes(path)
        call.send(text="bye")
        call.finish()
    with Call(api, session) as call:
        assert has_stopped_writing(path, call)


@pytest.mark.parametrize("is_answering", [False, True])
def test_deleting_the_session_ends_the_call(api, session, is_answering):
    with Call(api, session) as call:
        call.hanging() if is_answering else call.look()
        api.DeleteSession(session_id=session)
        assert call.refusal().reason == "SESSION_NOT_FOUND"
    assert refused(api.GetSession, session_id=session).reason == "SESSION_NOT_FOUND"


def test_the_call_outlives_its_worker(api, session):
    with Call(api, session) as call:
        os.kill(call.hanging(["unprompted"], ["hear", "Hello"]), signal.SIGKILL)
        assert call.until("run_ended").failure.code == "WORKER_LOST"
        seen = call.look()
        assert seen["connected_with"] == ["Hello"]
        os.kill(seen["pid"], signal.SIGKILL)
        eventually(lambda: is_gone(seen["pid"]))
        assert "died" in call.until("live_changed").reason
        assert call.look()["pid"] != seen["pid"]


@pytest.mark.parametrize("serial", [False, True])
def test_a_failed_exchange_leaves_the_call_open(api, session, serial):
    with Call(api, session, settings={"serial": serial}) as call:
        for _ in range(5):
            assert call.exchange(["fail"]).failure.message == "It went wrong"


@pytest.mark.parametrize(
    ("at_once", "words", "connections"),
    [
        ("fail", "The key is wrong", 1),
        ("write", "only to an exchange", 1),
        ("drop", "4 times", 4),
        ("exit", "died", 4),
    ],
)
def test_an_agent_that_cannot_connect_ends_the_call_with_the_cause(api, session, at_once, words, connections):
    with Call(api, session, settings={"at_once": at_once}) as call:
        assert call.refusal().reason == "AGENT_FAILED"
    assert words in call.error.details()
    assert len(call.events) == connections + 1
