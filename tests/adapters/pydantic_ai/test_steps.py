"""A Pydantic AI agent goes on after a kill or a pause as it would have without."""

import json
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.adapters.disturbing import disturbed, killed_and_paused, steered_in_a_burst, wait
from tests.conformance.script import script
from tests.conformance.talk import call, has, lines, results, said, until_all
from tests.harness import YES, answer
from tests.providers import PNG, Call, File, Output, Result, Think, User

FAILED = pb.RUN_STATUS_FAILED


def values(request):
    return [str(entry.value) for entry in request.entries if isinstance(entry, Result)]


@killed_and_paused
def test_results_deps_reasoning_and_enqueued_messages_are_kept(talk_to, player, provider, path, how):
    talk = talk_to(f"shopper_on_{provider}")
    batch = [Think("hm"), Call("buy", {"path": path}), Call("snap"), wait(path)]
    streaming = api.STREAMING_MESSAGES if provider == "anthropic" else api.STREAMING_TOKENS
    with player.script([batch, Call("tell"), "Done.", "There is an offer."]) as model:
        disturbed(talk, how, path, results=2, streaming=streaming)
    last = model.requests[-1]
    for value, expected in zip(
        values(last), ["total 3", "snapped", "appeared", "{7} (2, 2, 3)"], strict=True
    ):
        assert expected in value
    assert "go [" in values(last)[-1] and talk.state()["items"] == ["tea"]
    assert last.entries.count(File("image/png", PNG)) == 1
    assert provider == "chat" or Think("hm") in last.entries
    assert (last.entries[-1], lines(path)) == (User("Mention the offer."), ["bought"])


def test_a_new_message_after_a_cancel_has_all_that_a_finished_tool_returned(talk_to, player, path):
    talk = talk_to("shopper_on_chat")
    with player.script([[Call("snap"), wait(path)], "Seen."]) as model:
        talk.start("go").until("tool_result")
        talk.cancel()
        talk.run("next")
    assert File("image/png", PNG) in model.requests[-1].entries


@pytest.mark.parametrize(("how", "together"), [("kill", True), ("kill", False), ("pause", True)])
def test_a_tools_retries_span_attempts_and_begin_anew_after_a_failure(talk_to, player, path, how, together):
    talk = talk_to("shopper_on_chat")
    replies = [[Call("picky"), wait(path)]] if together else [Call("picky"), wait(path)]
    with player.script([*replies, Call("picky"), "Never mind."]) as model:
        disturbed(talk, how, path, results=1, expect=FAILED)
        assert "Try another way." in values(model.requests[-1])[0]
        assert talk.run(proceed=True).text == "Never mind."


@killed_and_paused
def test_an_output_tools_retries_span_attempts(talk_to, player, path, how):
    low, high = (Output({"answer": "", "score": score}) for score in (1, 9))
    with player.script([low, wait(path), high]):
        run = disturbed(talk_to("judging"), how, path).run
    assert json.loads(run.output_json) == {"answer": "retry 1", "score": 9}


def test_a_pause_lets_a_validator_finish_and_keeps_its_verdict(talk_to, player, path):
    talk = talk_to("proofreading")
    with player.script([f"{path}.go", "Fine."]) as model:
        assert disturbed(talk, "pause", path).text == "Fine."
    assert "That is a path." in model.requests[-1].entries[-1].text


def test_an_answer_whose_validator_was_cut_off_is_asked_for_again(talk_to, player, path):
    talk = talk_to("proofreading")
    with player.script([f"{path}.go", "Fine."]):
        assert disturbed(talk, "kill", path).text == "Fine."
    assert said(talk.next_prompt()) == ["Fine."]


def test_a_crash_after_the_answer_completes_the_run_with_its_output(talk_to, player, path):
    settings = json.dumps({"until": f"{path}.go"})
    with player.script([Output({"answer": "", "score": 9})]):
        run = disturbed(talk_to("judging_at_length"), "kill", path, settings_json=settings).run
    assert json.loads(run.output_json) == {"answer": "retry 0", "score": 9}


def test_a_limit_of_tool_calls_lets_the_calls_within_it_finish(talk_to, player, path):
    talk, limits = talk_to("researching"), {"max_tool_calls": 1}
    with player.script([[Call("note", {"path": path, "line": line}) for line in "ab"], "Done."]):
        talk.run("go", pb.RUN_STATUS_CANCELLED, limits=limits)
        assert lines(path) == ["a"]
        assert talk.run(proceed=True, limits=limits).text == "Done."
    assert lines(path) == ["a", "b"]


def test_an_output_function_that_has_finished_is_not_called_again(talk_to, player, path):
    with player.script([[Call("final_result", {"path": path, "line": "a"}), wait(path)]]):
        run = disturbed(talk_to("signing"), "kill", path, results=1).run
    assert (run.output_json, lines(path)) == ('"noted a"', ["a"])


@killed_and_paused
def test_usage_limits_span_attempts_with_a_sub_agents_share(talk_to, player, path, how):
    talk, note = talk_to("rationed"), Call("note", {"path": path, "line": "a"})
    replies = [[Call("research", {"request": "look"}), wait(path)], note, "Found.", note, "Done."]
    with player.script(replies):
        stream = disturbed(talk, how, path, results=2, expect=FAILED)
        assert ("request_limit of 4" in stream.run.failure.message, lines(path)) == (True, ["a", "a"])
        assert talk.run(proceed=True).text == "Done."


def test_a_marked_tools_sub_agent_gets_its_own_finished_calls_back_and_no_others(talk_to, path):
    note = call("note", path=path, line="a")
    cut_off = script([note], [call("look_for_file", path=f"{path}.go")])
    text = script([note], [call("research", request=cut_off)], [call("research", request=script([note]))])
    disturbed(talk_to("researching"), "kill", path, text)
    assert lines(path) == ["a"] * 3


@killed_and_paused
def test_answers_are_applied_once(talk_to, player, path, how):
    talk, locate = talk_to("shopper_on_chat"), [{"name": "locate"}]
    asking = [Call("guarded", {"path": path, "line": "a"}), Call("locate")]
    with player.script([asking, wait(path), "Done."]) as model:
        approval, question = talk.ask("go", tools=locate)
        disturbed(talk, how, path, "", resume=[answer(approval, YES), answer(question, "Rome")], tools=locate)
    assert (sorted(values(model.requests[-1])), lines(path)) == (["Rome", "appeared", "guarded a"], ["a"])


def test_a_tool_that_asked_for_approval_before_a_cancel_still_asks(talk_to, path):
    talk = talk_to("shopper_on_chat")
    stream = talk.start(script([call("pay", path=path, amount=99), call("look_for_file", path=f"{path}.go")]))
    until_all(stream, has("waiting"))
    talk.cancel()
    Path(f"{path}.go").touch()
    (interrupt,) = talk.ask("", proceed=True)
    talk.run(resume=[answer(interrupt, YES)])
    assert (interrupt.metadata_json, lines(path)) == ('{"why":"large"}', ["99"])
    assert "noted 99" in results(talk.next_prompt(repeats=True))[0]


def test_an_agent_that_screens_its_input_gets_all_steering_messages_as_one(talk_to):
    assert steered_in_a_burst(talk_to("screened")) == ["one\n\ntwo\n\nthree"]


def test_marks_are_found_on_functions_tools_and_wrapped_toolsets(talk_to, player):
    with player.script([[Call(name) for name in ("plain", "above", "other_plain", "final_result")]]):
        stream = talk_to("marked").run("go")
    assert {made.name: made.safety for made in stream.of("tool_call")} == {
        "plain": pb.TOOL_SAFETY_UNSPECIFIED,
        "above": pb.TOOL_SAFETY_READ_ONLY,
        "other_plain": pb.TOOL_SAFETY_SAFE_TO_REPEAT,
        "final_result": pb.TOOL_SAFETY_READ_ONLY,
    }


def test_an_mcp_tools_hints_are_marks(talk_to):
    stream = talk_to("hinted").run(script([call("peek"), call("put")]))
    assert {made.name: made.safety for made in stream.of("tool_call")} == {
        "peek": pb.TOOL_SAFETY_READ_ONLY,
        "put": pb.TOOL_SAFETY_SAFE_TO_REPEAT,
    }


def test_a_finished_call_keeps_the_output_that_it_submitted(talk_to, player, path):
    with player.script([[Call("settle", {"args": {"total": 3}}), wait(path)], Output({"total": 9})]):
        run = disturbed(talk_to("submitting"), "kill", path, results=1).run
    assert json.loads(run.output_json) == {"total": 3}


def test_a_rejected_submission_uses_up_the_same_retry_after_a_kill(talk_to, player, path):
    bad = Call("settle", {"args": {"total": "many"}})
    with player.script([[bad, wait(path)], bad]) as model:
        disturbed(talk_to("submitting"), "kill", path, results=1, expect=FAILED)
    assert "integer" in values(model.requests[-1])[0]


def test_an_output_function_that_a_call_submits_to_runs_once(talk_to, player, path):
    with player.script([[Call("settle", {"args": {"path": path, "line": "a"}}), wait(path)]]):
        disturbed(talk_to("submitting_to_a_function"), "kill", path, results=1)
    assert lines(path) == ["a"]


@killed_and_paused
def test_a_finished_call_keeps_the_capability_that_it_loaded(talk_to, player, path, how):
    with player.script([[Call("open_refunds"), wait(path)], Call("refund"), "Done."]) as model:
        disturbed(talk_to("loading"), how, path, results=1)
    assert values(model.requests[-1])[-1] == "refund"
