"""An OpenAI agent goes on after a kill or a pause as it would have without."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.adapters.disturbing import disturbed, killed_and_paused, pause, steered_in_a_burst, wait
from tests.adapters.openai_agents.helpers import MESSAGES, TOKENS, authors, on_each_provider
from tests.conformance.script import script
from tests.conformance.talk import call, custom, lines, said
from tests.harness import YES, answer
from tests.providers import Call, Result, Think, User

FAILED = pb.RUN_STATUS_FAILED
TRANSFER = Call("transfer_to_expert")


def values(request):
    return [str(entry.value) for entry in request.entries if isinstance(entry, Result)]


def waiting_at(place, path, **others):
    return {"settings_json": json.dumps({"at": place, "until": f"{path}.go", "log": path, **others})}


def checks(stream):
    return [json.loads(event.value_json)[0] for event in stream.of("custom") if event.name == "checked"]


@killed_and_paused
@on_each_provider
def test_results_the_context_and_reasoning_are_kept(talk_to, player, provider, path, how):
    batch = [Think("hm"), Call("buy", {"path": path}), Call("nothing", {"path": path}), wait(path)]
    streaming = MESSAGES if provider == "anthropic" else TOKENS
    with player.script([batch, "Done."]) as model:
        stream = disturbed(talk_to(f"shopper_on_{provider}"), how, path, results=2, streaming=streaming)
    last = model.requests[-1]
    for value, expected in zip(values(last), ["total=3", "None", "appeared"], strict=True):
        assert expected in value
    assert provider == "anthropic" or last.system == "started bought"
    assert provider not in ("responses", "anthropic") or Think("hm") in last.entries
    assert sorted(lines(path)) == ["bought", "nothing"]
    assert sum(event.name == "receipt" for event in stream.of("custom")) == (how == "kill")


def test_a_recalled_image_is_still_an_image(talk_to, player, path):
    with player.script([[Call("photo"), wait(path)], "Seen."]) as model:
        disturbed(talk_to("shopper_on_responses"), "kill", path, results=1)
    (photo,), _ = (item["output"] for item in model.requests[-1].body["input"] if "output" in item)
    assert photo["type"] == "input_image"


def test_a_recalled_result_can_be_the_output(talk_to, player, path):
    with player.script([[Call("buy", {"path": path}), wait(path)]]):
        run = disturbed(talk_to("cashier"), "kill", path, results=1).run
    assert (run.output_json, lines(path)) == ('{"total":3}', ["bought"])


def test_a_result_that_cannot_be_the_answer_does_not_wait_for_the_guardrails(talk_to, player, path):
    with player.script([[Call("note", {"path": path, "line": "a"}), wait(path)], "Done."]) as model:
        disturbed(talk_to("stopping"), "kill", path, results=1, deadline=60)
    assert (values(model.requests[-1]), lines(path)) == (["noted a", "appeared"], ["a"])


def test_the_note_of_a_call_in_doubt_is_never_the_output(talk_to, player, path):
    with player.script([Call("wait_for_file", {"path": f"{path}.go"}), '{"total": 0}']) as model:
        run = disturbed(talk_to("cashier"), "kill", path, on_crash=api.ON_CRASH_CONTINUE).run
    assert (run.output_json, "may or may not" in values(model.requests[-1])[0]) == ('{"total":0}', True)


def test_a_crash_after_the_answer_completes_the_run_with_its_output(talk_to, player, path):
    with player.script(['{"total": 5}']):
        run = disturbed(talk_to("cashier_at_length"), "kill", path, **waiting_at("", path)).run
    assert run.output_json == '{"total":5}'


@killed_and_paused
def test_max_turns_and_a_forced_call_span_attempts_and_a_retry_counts_anew(talk_to, player, path, how):
    talk, echo = talk_to("rationed"), Call("echo", {"text": "a", "seconds": 0})
    with player.script([echo, wait(path), echo, "Done."]) as model:
        assert disturbed(talk, how, path, expect=FAILED).run.failure.code == "LIMIT_EXCEEDED"
        assert talk.run(proceed=True).text == "Done."
    assert [bool(request.must_call) for request in model.requests] == [True, False, False, False]


@pytest.mark.parametrize(
    ("how", "place"),
    [
        ("kill", "tool"),
        ("pause", "tool"),
        ("kill", "filter"),
        ("pause", "ticket"),
        ("kill", "expert's entry"),
    ],
)
def test_a_handoff_is_made_once_with_its_filter_and_its_agents_guardrails(talk_to, player, path, how, place):
    talk = talk_to("reception")
    first = wait(path) if place == "tool" else Call("echo", {"text": "a", "seconds": 0})
    with player.script([first, [Think("hm"), TRANSFER], "Solved."]) as model:
        stream = disturbed(talk, how, path, **waiting_at(place, path))
    assert (model.requests[-1].entries, authors(stream)[-1]) == ([User("go")], "expert")
    assert (lines(path), checks(stream)) == (["ticket"], ["reception", "expert"][how == "pause" :])


@killed_and_paused
def test_a_turn_that_the_next_agents_guardrail_refuses_is_dropped_and_stays_refused(
    talk_to, player, path, how
):
    talk = talk_to("reception")
    with player.script([TRANSFER]):
        disturbed(talk, how, path, expect=FAILED, **waiting_at("filter", path, refuses="expert"))
        assert "'entry' refused" in talk.run("", FAILED, proceed=True).run.failure.message
    assert talk.next_prompt() == [["user", "next"]]


@pytest.mark.parametrize("refuses", ["reception", ""])
def test_an_input_guardrail_that_was_cut_off_runs_again(talk_to, path, refuses):
    talk, expect = talk_to("reception"), FAILED if refuses else pb.RUN_STATUS_COMPLETED
    stream = disturbed(
        talk, "kill", path, expect=expect, **waiting_at("reception's entry", path, refuses=refuses)
    )
    assert checks(stream) == ["reception"]
    assert said(talk.next_prompt(), "user") == (["next"] if refuses else ["go", "next"])


def test_a_pause_lets_an_input_guardrail_finish(talk_to, path):
    talk, text = talk_to("reception"), script([call("note", path=path, line="a")])
    stream = disturbed(talk, "pause", path, text, **waiting_at("reception's entry", path))
    assert (checks(stream), lines(path), said(talk.next_prompt(), "user")) == ([], ["a"], [text, "next"])


def test_an_answer_whose_guardrail_was_cut_off_is_asked_for_again(talk_to, player, path):
    with player.script([TRANSFER, "Unchecked.", "Checked."]):
        assert disturbed(talk_to("reception"), "kill", path, **waiting_at("review", path)).text == "Checked."


@pytest.mark.parametrize("streaming", [TOKENS, MESSAGES])
def test_a_pause_lets_an_output_guardrail_make_its_calls(talk_to, player, path, streaming):
    talk = talk_to("reception")
    with player.script([TRANSFER, "Solved."]):
        stream = talk.start("go", streaming=streaming, **waiting_at("review", path))
        stream.until(custom("waiting"))
        assert pause(talk, stream, path).status == pb.RUN_STATUS_COMPLETED


def test_a_guardrail_checks_all_steering_messages_as_one(talk_to):
    assert steered_in_a_burst(talk_to("reception")) == ["one\n\ntwo\n\nthree"]


def test_a_marked_tools_agent_gets_its_own_finished_calls_back_and_no_others(talk_to, path):
    note = call("note", path=path, line="a")
    cut_off = script([note], [call("look_for_file", path=f"{path}.go")])
    text = script([note], [call("clerk", request=cut_off)], [call("clerk", request=script([note]))])
    disturbed(talk_to("researching"), "kill", path, text)
    assert lines(path) == ["a"] * 3


@killed_and_paused
def test_an_agent_that_is_a_tool_uses_its_approval_once(talk_to, path, how):
    talk = talk_to("researching")
    inner = script([call("guarded", path=path, line="a")], [call("look_for_file", path=f"{path}.go")])
    (interrupt,) = talk.ask(script([call("clerk", request=inner)], [["say", "Done."]]))
    assert disturbed(talk, how, path, "", resume=[answer(interrupt, YES)]).text == "Done."
    assert lines(path) == ["a"]


def test_the_approval_of_a_providers_tool_is_not_sent_twice(talk_to, path):
    talk = talk_to("hesitant")
    request = {
        "type": "mcp_approval_request",
        "id": "ar",
        "name": "ask",
        "arguments": "{}",
        "server_label": "wiki",
    }
    resume = [answer(*talk.ask(json.dumps([[request]])), YES)]
    fields = waiting_at("mcp_approval_response", path)
    stream = disturbed(talk, "kill", path, "", resume=resume, on_crash=api.ON_CRASH_CONTINUE, **fields)
    *_, response = json.loads(stream.of("custom")[-1].value_json)
    assert (response["approve"], "may or may not" in response["reason"]) == (False, True)


@killed_and_paused
def test_shell_calls_are_one_step_and_are_not_repeated(talk_to, path, how):
    shell = {"type": "shell_call", "status": "completed"}
    reply = [{**shell, "id": name, "call_id": name, "action": {"commands": [name]}} for name in ("a", "b")]
    fields = {"on_crash": api.ON_CRASH_CONTINUE, **waiting_at("a", path)}
    stream = disturbed(talk_to("hesitant"), how, path, json.dumps([reply]), **fields)
    outputs = [json.dumps(item) for item in json.loads(stream.of("custom")[-1].value_json)[-2:]]
    assert all(("may or may not" if how == "kill" else "ran") in output for output in outputs)


def test_marks_and_mcps_hints_are_found_and_a_plain_handoff_is_read_only(talk_to):
    names = ["plain", "above", "below", "peek", "put"]
    stream = talk_to("marked").run(script(list(map(call, names)), [call("transfer_to_clerk")]))
    safeties = {made.name: made.safety for made in stream.of("tool_call")}
    reads, repeats = pb.TOOL_SAFETY_READ_ONLY, pb.TOOL_SAFETY_SAFE_TO_REPEAT
    assert [safeties[name] for name in names] == [pb.TOOL_SAFETY_UNSPECIFIED, reads, repeats, reads, repeats]
    assert safeties["transfer_to_clerk"] == reads


def test_only_an_agent_with_a_custom_handoff_cannot_continue(desk):
    assert [agent.name for agent in desk.api.ListAgents().agents if not agent.can_continue] == ["routing"]
