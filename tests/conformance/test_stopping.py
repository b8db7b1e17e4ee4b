"""However a run ends, its code stops, its finished steps stay, and the next run works."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.acts import acts, first_act, gone, still_acts
from tests.conformance.script import script, with_action
from tests.conformance.talk import (
    FAILED,
    SUCCEEDED,
    UNKNOWN,
    call,
    custom,
    has,
    lines,
    outcomes,
    results,
    said,
    until_all,
    until_text,
)


def busy_run(pause=0):
    """Two replies, the first with parallel tools."""
    tools = [call("echo", text="a", seconds=0), call("echo", text="b", seconds=2 * pause)]
    return [[["think", "hm"], ["say", "one "], ["say", "two"], *tools], [["say", "three "], ["say", "four"]]]


def check_kept(talk, stream):
    """The next prompt has the text and the results that the caller saw."""
    prompt = talk.next_prompt()
    assert "".join(said(prompt)) == stream.text
    for result in stream.of("tool_result"):
        for text in "echoed a", "echoed b":
            if text in result.result_json:
                assert sum(text in result for result in results(prompt)) == 1
    return prompt


def test_cancel_at_each_point_of_the_models_replies(new_talk):
    for text, spoken in with_action(busy_run(), ["hang"]):
        talk = new_talk()
        stream = talk.start(text)
        talk.until_model_hangs(stream)
        until_text(stream, spoken)
        assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
        assert stream.finish().status == pb.RUN_STATUS_CANCELLED
        assert said(check_kept(talk, stream), "user") == [text, "next"]


def test_failure_at_each_point_of_the_models_replies(new_talk):
    for text, _ in with_action(busy_run(), ["fail"]):
        talk = new_talk()
        stream = talk.run(text, pb.RUN_STATUS_FAILED)
        assert stream.run.failure.code in ("AGENT_ERROR", "PROVIDER_ERROR")
        assert said(check_kept(talk, stream), "user") == [text, "next"]


def test_cancel_in_a_race_with_each_event(new_talk):
    paced = [[step for action in reply for step in (action, ["pause", 0.003])] for reply in busy_run(0.003)]
    for count in range(1, len(new_talk().run(script(*paced)).events)):
        talk = new_talk()
        stream = talk.start(script(*paced))
        for _ in range(count):
            stream.until(lambda _: True)
        talk.cancel()
        assert stream.finish().status in (pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_COMPLETED)
        assert said(check_kept(talk, stream), "user") == [script(*paced), "next"]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_failure_of_one_parallel_tool(talk, seconds):
    text = script([["say", "one"], call("echo", text="a", seconds=seconds), call("explode", text="boom")])
    stream = talk.run(text, expect=None)
    assert outcomes(stream)["explode"] == FAILED
    check_kept(talk, stream)


def test_text_cut_off_by_a_second_client_stays_and_is_marked(talk):
    stream = talk.start(script([["say", "half an "], ["say", "ans"], ["hang"]]))
    stream.until(lambda _: stream.text == "half an ans")
    watcher = talk.api.watch(talk.session, stream.run_id)
    talk.cancel()
    for follower in stream, watcher:
        assert follower.finish().status == pb.RUN_STATUS_CANCELLED
        assert len(follower.of("run_ended")) == 1
    assert [(message.text, message.incomplete) for message in talk.messages()[1:]] == [("half an ans", True)]
    assert said(talk.next_prompt()) == ["half an ans"]


def test_a_message_stays_although_its_run_never_reached_the_agent(talk):
    first = script([call("wait_for_file", path=__file__)])
    stream = talk.start(first)
    worker = psutil.Process(int(stream.until(custom("waiting")).custom.value_json))
    stream.finish()
    worker.suspend()
    talk.start("unheard").until("run_started")
    talk.cancel()
    assert said(talk.next_prompt(), "user") == [first, "unheard", "next"]


def start_one_finished_and_one_hanging(talk, path):
    stream = talk.start(script([call("echo", text="a", seconds=0), call("hang", path=path)]))
    until_all(stream, has("hanging"), lambda seen: seen.of("tool_result"))
    return stream


def check_one_finished_and_one_unknown(talk, stream, path):
    assert outcomes(stream) == {"echo": SUCCEEDED, "hang": UNKNOWN}
    for prompt in talk.next_prompt(), talk.fork().next_prompt():
        finished, cut_off = results(prompt)
        assert "echoed a" in finished and "may or may not" in cut_off
    assert len(lines(path)) == 1


def test_cancel_keeps_the_parallel_tool_that_finished(talk, path):
    stream = start_one_finished_and_one_hanging(talk, path)
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    stream.finish()
    check_one_finished_and_one_unknown(talk, stream, path)


def test_a_worker_killed_in_a_tool_fails_the_run_and_loses_nothing(talk, path):
    talk.run("before")
    stream = start_one_finished_and_one_hanging(talk, path)
    os.kill(int(lines(path)[0]), signal.SIGKILL)
    assert stream.finish().failure.code == "WORKER_LOST"
    check_one_finished_and_one_unknown(talk, stream, path)
    assert talk.next_prompt()[:2] == [["user", "before"], ["assistant", "ok"]]


def test_a_worker_killed_in_a_message_leaves_its_text(talk):
    stream = talk.kill_in_a_reply([["say", "half"]], "half")
    assert stream.finish().failure.code == "WORKER_LOST"
    assert said(talk.next_prompt()) == ["half"]


@pytest.mark.parametrize("tool", ["await_signal", "block_on_signal"])
def test_a_tool_sees_the_signal_and_finishes_within_the_grace(talk, path, tool):
    stream = talk.start(script([call(tool, label="it")], [call("note", path=path, line="a")]))
    stream.until(custom("waiting"))
    stopped = talk.cancel(grace={"seconds": 60}, reason="enough").run
    assert (stopped.status, stopped.stop.method) == (pb.RUN_STATUS_CANCELLED, pb.STOP_METHOD_COOPERATIVE)
    stream.finish()
    assert (outcomes(stream)[tool], lines(path)) == (SUCCEEDED, [])
    assert "it saw enough" in results(talk.next_prompt())[0]


def test_a_sleeping_sync_tool_is_stopped_without_harm_to_another_run(talk, new_talk, path):
    other = new_talk().start(script([call("wait_for_file", path=f"{path}.go")]))
    other.until(custom("waiting"))
    stream = talk.start(script([call("sleep_then_note", path=path, seconds=600)]))
    worker = int(stream.until(custom("waiting")).custom.value_json)
    assert talk.cancel().run.stop.method in (pb.STOP_METHOD_KILLED, pb.STOP_METHOD_INTERRUPTED)
    assert gone(worker)
    Path(f"{path}.go").touch()
    assert other.finish().status == pb.RUN_STATUS_COMPLETED
    talk.next_prompt()


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        *(("block_unruly", name) for name in ("setsid", "pool_imap", "driven")),
        *(("await_unruly", name) for name in ("call_later", "retries", "subshell")),
    ],
)
def test_nothing_that_a_tool_has_started_outlives_a_cancel(talk, tmp_path, tool, name):
    talk.start(script([call(tool, name=name, folder=str(tmp_path))]))
    first_act(tmp_path)
    assert talk.cancel().run.status == pb.RUN_STATUS_CANCELLED
    assert all(map(gone, acts(tmp_path)))
    assert name != "retries" or len(acts(tmp_path)) <= 2
    talk.next_prompt()


@pytest.mark.parametrize("name", ["tidy", "trap"])
def test_a_sync_tool_unwinds_normally_and_takes_no_next_step(talk, tmp_path, name):
    talk.start(script([call("block_unruly", name=name, folder=str(tmp_path))]))
    first_act(tmp_path)
    talk.cancel()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["acts", "finally"]


def test_a_tool_does_not_outlive_a_run_that_its_sibling_has_ended(talk, tmp_path):
    """A framework either fails the run, or tells the model and waits for the other tool."""
    folder = str(tmp_path)
    calls = (
        call("block_unruly", name="spin", folder=folder),
        call("await_unruly", name="raise_soon", folder=folder),
    )
    stream = talk.start(script(calls))
    stream.until("tool_result")
    talk.cancel()
    stream.finish()
    assert acts(tmp_path) and all(map(gone, acts(tmp_path)))


def test_what_a_finished_turn_leaves_running_is_its_sessions(talk, new_talk, tmp_path, path):
    talk.run(script([call("leave_running", folder=str(tmp_path))]))
    for stopped in new_talk(), talk:
        stopped.start(script([call("hang", path=path)])).until(custom("hanging"))
        stopped.cancel()
        assert still_acts(tmp_path) and still_acts(tmp_path)
    talk.api.DeleteSession(session_id=talk.session)
    assert all(map(gone, acts(tmp_path)))


def test_a_late_cancel_leaves_the_next_run_alone(talk, path):
    first = talk.run("first")
    second = talk.start(script([call("wait_for_file", path=path)]))
    second.until(custom("waiting"))
    assert not talk.cancel(run_id=first.run_id).stopped
    Path(path).touch()
    assert second.finish().status == pb.RUN_STATUS_COMPLETED


def test_cancel_closes_the_connection_to_the_provider(talk):
    stream = talk.start(script([["say", "token"], ["hang"]]))
    hold = talk.until_model_hangs(stream)
    until_text(stream, "token")
    talk.cancel()
    assert hold.left.wait(30)
