"""A run goes on from its last finished step: after a crash, a hand-over, a pause, a failure or a steer."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import NOT_RUN, SUCCEEDED, UNKNOWN, call, custom, lines, outcomes, results, said
from tests.harness import YES, answer, eventually

pytestmark = pytest.mark.needs("steps")

COMPLETED, CANCELLED = pb.RUN_STATUS_COMPLETED, pb.RUN_STATUS_CANCELLED
PAUSE = ["pause", 0.01]


def three_steps(path, first=None):
    """Two batches of tools, of which the first is parallel, and then an answer."""
    first = first or call("look", path=f"{path}.looks", seconds=0.02)
    return script(
        [["say", "one "], PAUSE, ["say", "two"], PAUSE, call("note", path=path, line="a"), first],
        [["say", "three"], PAUSE, call("note", path=path, line="b")],
        [["say", "four "], PAUSE, ["say", "five"], PAUSE],
    )


def answers(talk):
    """What the assistant has said since the user's latest message, as far as it stands."""
    messages = talk.messages()
    latest = max(index for index, message in enumerate(messages) if message.role == pb.ROLE_USER)
    return [
        message.text
        for message in messages[latest:]
        if message.role == pb.ROLE_ASSISTANT and message.text and not message.incomplete
    ]


def turn_in(prompt, text):
    """The entries that follow the user's text, in an order that does not depend on which tool ended first."""
    entries = prompt[prompt.index(["user", text]) + 1 :]
    kinds = [entry[0] for entry in entries]
    return kinds, said(entries), [entry[2] for entry in entries if entry[0] == "call"], results(entries)


def check_undisturbed(talk, text, path, first=("look", "saw it"), **options):
    assert lines(path) == ["a", "b"]
    assert answers(talk) == ["one two", "three", "four five"]
    kinds, texts, names, values = turn_in(talk.next_prompt(**options), text)
    assert " ".join(kinds) == "assistant call call result result assistant call result assistant user"
    assert (texts, names) == (["one two", "three", "four five"], ["note", first[0], "note"])
    for value, expected in zip(values, ["noted a", first[1], "noted b"], strict=True):
        assert expected in value


def test_a_worker_killed_at_each_event_repeats_no_finished_call(new_talk, tmp_path):
    went_on = 0
    for count in range(1, len(new_talk().run(three_steps(str(tmp_path / "0"))).events)):
        talk, path = new_talk(), str(tmp_path / str(count))
        worker = talk.find_worker()
        stream = talk.start(text := three_steps(path))
        for _ in range(count):
            stream.until(lambda _: True)
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)
        run = stream.finish()
        went_on += run.continuations
        if run.status == COMPLETED:
            assert run.usage.tool_calls == 3
            check_undisturbed(talk, text, path)
        else:
            assert (run.failure.code, "'note'" in run.failure.message) == ("WORKER_LOST", True), run
            talk.run(proceed=True)
            assert lines(path) in (["a", "b"], ["a"], ["b"])
            assert answers(talk) == ["one two", "three", "four five"]
            assert any("may or may not" in result for result in results(talk.next_prompt(repeats=True)))
    assert went_on


def start_and_reach_the_first_batch(talk, path, tool="wait_for_file", **fields):
    """The call of `note` has finished, and the other waits for the file `{path}.go`."""
    text = three_steps(path, call(tool, path=f"{path}.go"))
    stream = talk.start(text, **fields)
    stream.until(lambda _: stream.of("custom") and stream.of("tool_result"))
    return text, stream, int(stream.of("custom")[0].value_json)


def test_a_read_only_call_that_was_cut_off_runs_again_and_is_no_effect(talk, path):
    text, stream, worker = start_and_reach_the_first_batch(talk, path, "look_for_file")
    os.kill(worker, signal.SIGKILL)
    assert stream.until("run_continued").run_continued.cause == pb.CONTINUE_CAUSE_WORKER_LOST
    Path(f"{path}.go").touch()
    assert stream.finish().status == COMPLETED
    effects = talk.rewind(before_run_id=stream.run_id, dry_run=True).effects
    assert [effect.call.name for effect in effects] == ["note", "note"]
    check_undisturbed(talk.fork(), text, path, ("look_for_file", "appeared"))


def test_the_model_is_told_of_a_call_in_doubt_when_the_caller_allows_it(talk, path):
    text, stream, worker = start_and_reach_the_first_batch(talk, path, on_crash=api.ON_CRASH_CONTINUE)
    os.kill(worker, signal.SIGKILL)
    assert stream.finish().status == COMPLETED
    assert (outcomes(stream)["wait_for_file"], len(stream.of("custom"))) == (UNKNOWN, 1)
    check_undisturbed(talk, text, path, ("wait_for_file", "may or may not"))


def test_a_run_is_handed_over_between_steps_and_goes_on_after_the_restart(talk, server, path):
    text, stream, _ = start_and_reach_the_first_batch(talk, path, on_disconnect=api.ON_DISCONNECT_CONTINUE)
    drains = server.log.count("Draining")
    server.process.terminate()
    eventually(lambda: server.log.count("Draining") > drains)
    Path(f"{path}.go").touch()
    assert server.process.wait() == 0 and lines(path) == ["a"]
    server.start()
    talk = talk.reconnected(server.address)
    replay = talk.api.watch(talk.session, stream.run_id)
    assert replay.finish().status == COMPLETED
    assert [each.cause for each in replay.of("run_continued")] == [pb.CONTINUE_CAUSE_HANDED_OVER]
    assert len(stream.model_calls.reports()) == 3
    check_undisturbed(talk, text, path, ("wait_for_file", "appeared"))


def pause(talk, stream, let_finish):
    """Cancels after the step, which ends only once the stop has been accepted."""
    pausing = talk.api.stub.Cancel.future(api.CancelRequest(session_id=talk.session, after_step=True))
    stream.until("run_stopping")
    let_finish()
    run = pausing.result().run
    assert (run.status, run.stop.after_step, stream.finish().status) == (CANCELLED, True, CANCELLED)
    assert UNKNOWN not in outcomes(stream).values()


def test_a_pause_in_a_batch_of_tools_lets_it_finish_and_a_fork_can_proceed(talk, path):
    text, stream, _ = start_and_reach_the_first_batch(talk, path)
    pause(talk, stream, Path(f"{path}.go").touch)
    assert (lines(path), len(stream.model_calls.reports())) == (["a"], 1)
    fork = talk.fork()
    later = fork.run(proceed=True)
    assert (later.run.turn_run_id, len(later.model_calls.reports())) == (stream.run_id, 2)
    check_undisturbed(fork, text, path, ("wait_for_file", "appeared"))
    assert said(talk.next_prompt(), "user") == [text, "next"]


def start_and_hold_the_model(talk, path):
    """The model has yet to ask for its tool."""
    stream = talk.start(
        script([["say", "one"], ["hang"], call("note", path=path, line="a")], [["say", "two"]])
    )
    return stream, talk.until_model_hangs(stream)


def test_a_pause_in_a_model_call_keeps_its_reply_for_the_run_that_proceeds(talk, path):
    stream, hold = start_and_hold_the_model(talk, path)
    pause(talk, stream, hold.release)
    assert lines(path) == []
    later = talk.run(proceed=True)
    assert (later.text, lines(path), len(later.model_calls.reports())) == ("two", ["a"], 1)
    prompt = talk.next_prompt()
    assert said(prompt) == ["one", "two"] and "noted a" in results(prompt)[0]


def test_a_new_message_after_a_pause_leaves_the_call_unmade(talk, path):
    stream, hold = start_and_hold_the_model(talk, path)
    pause(talk, stream, hold.release)
    assert (said(talk.next_prompt()), lines(path)) == (["one"], [])


def test_a_pause_in_the_last_step_lets_the_run_complete(talk):
    stream = talk.start(script([["say", "one "], ["hang"], ["say", "two"]]))
    hold = talk.until_model_hangs(stream)
    pausing = talk.api.stub.Cancel.future(api.CancelRequest(session_id=talk.session, after_step=True))
    stream.until("run_stopping")
    hold.release()
    assert (pausing.result().run.status, said(talk.next_prompt())) == (COMPLETED, ["one two"])


def test_proceed_after_a_providers_error_asks_the_model_again(talk, player, path):
    text = three_steps(path)
    player.fail_once_after(results=2)
    assert talk.run(text, pb.RUN_STATUS_FAILED).run.failure.code in ("PROVIDER_ERROR", "AGENT_ERROR")
    talk.run(proceed=True)
    check_undisturbed(talk, text, path)


def test_proceed_after_a_budget_and_after_a_cancel_in_the_middle_of_a_reply(talk, path):
    text = three_steps(path)
    assert talk.run(text, CANCELLED, limits={"max_tool_calls": 2}).run.stop.cause == pb.STOP_CAUSE_BUDGET
    stream = talk.start(proceed=True)
    stream.until("text_delta")
    if talk.cancel().run.status == CANCELLED:
        talk.run(proceed=True)
    check_undisturbed(talk, text, path, repeats=True)


def test_proceed_with_a_message_that_never_reached_the_agent(talk, path):
    stream = talk.start(text := three_steps(path))
    stream.until("run_started")
    talk.cancel(after_step=True)
    talk.run(proceed=True)
    check_undisturbed(talk, text, path, repeats=True)


def test_steering_messages_all_arrive_after_the_step_and_its_calls_do_not_run(talk, path):
    stream, hold = start_and_hold_the_model(talk, path)
    steers = []
    for text in "use staging", "and hurry", "please":
        steers.append(talk.start(text, on_busy=api.ON_BUSY_STEER))
        steers[-1].until("run_accepted")
    hold.release()
    assert stream.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    assert [steer.finish().status for steer in steers] == [CANCELLED, CANCELLED, COMPLETED]
    assert (outcomes(stream), lines(path)) == ({"note": NOT_RUN}, [])
    prompt = talk.next_prompt()
    assert said(prompt, "user")[1:] == ["use staging", "and hurry", "please", "next"]
    assert said(prompt) == ["one", "ok"] and "did not run" in results(prompt)[0]


@pytest.mark.needs("approvals")
def test_an_approval_is_used_once_wherever_the_worker_is_killed(new_talk, tmp_path):
    for moment in "run_started", "tool_call", "tool_result", "text_delta":
        talk, path = new_talk(), str(tmp_path / moment)
        worker = talk.find_worker()
        (interrupt,) = talk.ask(script([call("guarded", path=path, line="a")], [["say", "one"], PAUSE]))
        stream = talk.start(resume=[answer(interrupt, YES)], on_crash=api.ON_CRASH_CONTINUE)
        stream.until(moment)
        os.kill(worker, signal.SIGKILL)
        assert stream.finish().status == COMPLETED
        (result,) = stream.of("tool_result")
        assert lines(path) == ["a"] if result.outcome == SUCCEEDED else lines(path) in ([], ["a"])
        assert said(talk.next_prompt())[1:] == ["one"]


@pytest.mark.needs("approvals")
def test_a_run_that_was_about_to_ask_for_approval_asks_when_it_goes_on(talk, path):
    stream = talk.start(script([["say", "one"], ["hang"], call("guarded", path=path, line="a")]))
    pause(talk, stream, talk.until_model_hangs(stream).release)
    (interrupt,) = talk.ask("", proceed=True)
    assert lines(path) == []
    talk.run(resume=[answer(interrupt, YES)])
    assert lines(path) == ["a"]
    assert "guarded a" in results(talk.next_prompt(repeats=True))[0]


@pytest.mark.needs("state")
def test_what_a_finished_call_put_in_the_state_outlives_a_crash(talk, path):
    remember, wait = call("remember", key="plan", value="a"), call("look_for_file", path=path)
    stream = talk.start(script([remember, wait], [call("recall", key="plan")]))
    stream.until(lambda _: stream.of("custom") and stream.of("tool_result"))
    os.kill(int(stream.of("custom")[0].value_json), signal.SIGKILL)
    stream.until("run_continued")
    Path(path).touch()
    assert stream.finish().status == COMPLETED
    assert talk.state()["plan"] == "a" and "found a" in stream.of("tool_result")[-1].result_json


@pytest.mark.needs("sub_agents")
def test_a_pause_lets_a_sub_agent_in_a_tool_finish(talk, path):
    inner = script([call("wait_for_file", path=f"{path}.go")], [call("note", path=path, line="a")])
    stream = talk.start(script([call("helper", request=inner)], [call("note", path=path, line="b")]))
    stream.until(custom("waiting"))
    pause(talk, stream, Path(f"{path}.go").touch)
    assert (lines(path), outcomes(stream)["helper"]) == (["a"], SUCCEEDED)
    talk.run(proceed=True)
    assert lines(path) == ["a", "b"]
