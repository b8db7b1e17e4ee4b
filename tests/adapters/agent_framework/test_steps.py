"""A turn that is killed or paused at a gate ends as the same turn does when nothing disturbs it."""

import json
import os
import signal
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.adapters.disturbing import disturbed, pause
from tests.conformance.player import prompt_of
from tests.conformance.script import report, script
from tests.conformance.talk import call, custom, has, last_prompt, lines, results, said, until_all
from tests.conformance.test_runs import PICK
from tests.harness import YES, answer
from tests.providers import Call

GATE = call("gate")
WORK = [["say", "one"], call("mark", line="a")], [GATE], [call("mark", line="b")], [["say", "two"]]
WATCHED = script(
    [["say", "one"], call("jot", line="a"), call("explode", text="no"), call("mark")],
    [call("unlock")],
    [call("photo")],
    [GATE],
    [call("jot", line="b"), call("photo")],
    [["say", "two"]],
)


def pause_at_gate(talk, stream, path):
    pausing = talk.api.stub.Cancel.future(api.CancelRequest(session_id=talk.session, after_step=True))
    stream.until("run_stopping")
    Path(f"{path}.go").touch()
    assert pausing.result().run.status == stream.finish().status == pb.RUN_STATUS_CANCELLED


def play(talk, path, text, disturbance):
    """Plays a turn, with a "yes" to the first thing that it asks, and gives what could be seen of it."""
    Path(path).unlink(missing_ok=True)
    go = Path(f"{path}.go")
    go.unlink() if disturbance else go.touch()
    fields = {"settings_json": json.dumps({"path": path}), "tools": [PICK] if "pick" in text else []}
    streams = [stream := talk.start(text, **fields)]
    has_answered = False
    while True:
        event = stream.until(lambda event: custom("waiting")(event) or event.HasField("run_ended"))
        if event.HasField("run_ended"):
            run = stream.finish()
            if has_answered or not run.interrupts:
                break
            has_answered = True
            resume = [answer(each, YES if each.reason == "tool_call" else "yes") for each in run.interrupts]
            streams.append(stream := talk.start(resume=resume, **fields))
        elif not go.exists() and disturbance == "kill":
            os.kill(int(event.custom.value_json), signal.SIGKILL)
            stream.until("run_continued")
            go.touch()
        elif not go.exists():
            pause_at_gate(talk, stream, path)
            streams.append(stream := talk.start(proceed=True))
    assert run.status in (pb.RUN_STATUS_COMPLETED, pb.RUN_STATUS_INPUT_REQUIRED), run
    events = [event for each in streams for event in each.of("custom") if event.name != "waiting"]
    return {
        "trace": lines(path),
        "said": [
            (each.author, each.role, each.text)
            for each in talk.messages()
            if each.text and not each.incomplete
        ],
        "events": sorted((event.name, event.value_json) for event in events),
        "output": run.output_json,
        "asks": [each.message for each in run.interrupts],
        "state": talk.state(),
    }


@pytest.fixture
def compare(talk_to, path):
    def compare(name, text, replies=None):
        seen = []
        for disturbance in None, "kill", "pause":
            talk = talk_to(name)
            with talk.player.script(replies or talk.player._play) as model:
                seen.append(play(talk, path, text, disturbance))
            seen[-1]["prompts"] = [report(prompt_of(each), each.tools) for each in model.requests]
            for key, value in seen[-1].items():
                assert value == seen[0][key], f"{key} after a {disturbance}"
        return seen[0]

    return compare


@pytest.mark.parametrize("name", ["observed", "saving"])
def test_providers_and_middleware_see_each_step_once(compare, name):
    seen = compare(name, WATCHED)
    assert "after_run {'turns': 1, 'notes': ['a', 'b']} 11" in seen["trace"]
    assert seen["state"] == {"visits": 1}


def test_the_limit_on_iterations_spans_attempts_and_the_output_is_given(compare):
    verdict = {"answer": "yes", "score": 1}
    assert (
        json.loads(compare("limited", script(WORK[0][1:], *WORK[1:3], [["output", verdict]]))["output"])
        == verdict
    )


@pytest.mark.parametrize("provider", ["responses", "chat", "anthropic", "gemini"])
def test_a_workflows_agent_keeps_its_reasoning_and_asks_for_approval(compare, provider):
    first = [["think", "hm"], *WORK[0]]
    text = script(first, [["think", "so"], call("risky", line="c")], *WORK[1:])
    assert compare(f"thinking_{provider}", text)["trace"] == ["a", "c", "b"]


def test_a_client_tools_answer_is_taken_once(compare):
    prompt = compare("clerk", script([call("pick", hint="warm")], *WORK))["prompts"][-1]["entries"]
    assert results(prompt)[:2] == ['"yes"', '"marked a"']


def test_a_sub_agent_in_a_marked_tool_repeats_none_of_its_steps(compare):
    assert compare("repeating", script([call("clerk", request=script(*WORK))]))["trace"] == ["a", "b"]


def test_a_loop_of_fans_keeps_its_messages_state_and_attributes(compare):
    assert json.loads(compare("fanned", "go")["output"]) == {"request": "2 {2: 'kg'}", "rounds": 3}


@pytest.mark.parametrize("name", ["nesting", "nesting_agent"])
def test_a_workflow_inside_another_keeps_its_position(compare, name):
    seen = compare(name, script(*WORK))
    assert (seen["trace"][-2:], json.loads(seen["output"])) == (["a", "b"], {"last": "before"})


def test_a_pause_waits_for_messages_that_can_be_stored(compare):
    assert compare("unstorable", "go")["trace"] == ["locks", "unlocks", "after"]


@pytest.mark.parametrize("name", ["sequential", "chatting"])
def test_agents_that_take_turns_keep_their_place(compare, name):
    replies = [[Call("mark", {"line": "a"})], ["first"], ["well", Call("gate", {})], ["second"]]
    assert compare(name, "go", replies)["trace"] == ["a"]


def test_concurrent_agents_repeat_no_call(talk_to, path):
    for disturbance in None, "kill", "pause":
        seen = play(talk_to("side_by_side"), path, script(*WORK[:2], WORK[3]), disturbance)
        assert seen["trace"] == ["a", "a"]
        assert sorted(author for author, _, text in seen["said"] if text == "two") == ["a", "b"]


def test_a_handoff_is_made_once(compare):
    replies = [[Call("handoff_to_b", {})], [Call("gate", {})], [Call("handoff_to_a", {})], ["back"], ["bye"]]
    assert [author for author, _, text in compare("handing", "go", replies)["said"] if text == "back"] == [
        "a"
    ]


def test_a_magentic_team_keeps_its_plan(compare):
    def ledger(is_satisfied):
        answers = {"is_request_satisfied": is_satisfied, "is_in_loop": False, "is_progress_being_made": True}
        answers |= {"next_speaker": "a", "instruction_or_question": "work"}
        return [json.dumps({name: {"reason": "so", "answer": value} for name, value in answers.items()})]

    replies = [["facts"], ["plan"], ledger(False), [Call("gate", {})], ["worked"], ledger(True), ["done"]]
    assert compare("managed", "go", replies)["said"][-1][2] == "done"


def test_a_functional_workflow_repeats_no_finished_step(compare):
    seen = compare("stepping", "go")
    assert seen["trace"] == ["weigh 1", "weigh 2", "errand", "weigh 1"]
    assert json.loads(seen["output"])["weighed"] == 3


def test_a_new_message_after_a_pause_in_a_sub_workflow_keeps_its_finished_calls(talk_to, path):
    talk, settings = talk_to("nesting"), json.dumps({"path": path})
    stream = talk.start(script(*WORK), settings_json=settings)
    stream.until(custom("waiting"))
    pause_at_gate(talk, stream, path)
    prompt = last_prompt(talk.run("next", settings_json=settings))
    assert results(prompt) == ['"marked a"', '"appeared"']
    assert lines(path) == ["before", "inside", "a", "before", "inside"]


def test_proceed_asks_again_for_an_answer_that_failed_the_run(talk_to, player):
    talk = talk_to("limited")
    with player.script([["no verdict"], ['{"answer": "yes", "score": 1}']]):
        talk.run("judge", pb.RUN_STATUS_FAILED)
        assert json.loads(talk.run(proceed=True).run.output_json)["score"] == 1
    assert len(said(talk.run("next", None).model_calls.reports()[-1]["entries"])) == 1


def test_proceed_asks_again_for_an_answer_that_failed_an_executor(talk_to, player):
    talk = talk_to("counting")
    with player.script([["many"], ["3"]]):
        talk.run("count", pb.RUN_STATUS_FAILED)
        assert talk.run(proceed=True).run.output_json == "3"


@pytest.mark.parametrize("name", ["screened", "wrapped"])
def test_a_burst_of_steering_messages_is_joined_where_only_one_is_taken(talk_to, name):
    talk = talk_to(name)
    first = talk.start(script([["hang"], ["say", "one"]]))
    hold, steers = talk.until_model_hangs(first), []
    for text in "use staging", "and hurry":
        steers.append(talk.start(text, on_busy=api.ON_BUSY_STEER))
        steers[-1].until("run_accepted")
    hold.release()
    assert steers[-1].finish().status == pb.RUN_STATUS_COMPLETED
    assert said(talk.next_prompt(), "user")[1:] == ["use staging\n\nand hurry", "next"]


def test_an_agent_whose_steps_cannot_be_seen_cannot_continue(talk_to):
    agents = talk_to("custom").api.ListAgents().agents
    assert [agent.name for agent in agents if not agent.can_continue] == ["custom"]


def steer(talk, path, first, *steers):
    """Each input is a dict of fields. The later ones come while the first waits at the gate."""
    settings = json.dumps({"path": path})
    talk.start(**first, settings_json=settings).until(custom("waiting"))
    for fields in steers:
        stream = talk.start(**fields, settings_json=settings, on_busy=api.ON_BUSY_STEER)
        stream.until("run_accepted")
    Path(f"{path}.go").touch()
    return stream.finish()


def test_a_burst_that_a_workflow_cannot_take_as_one_json_value_fails(talk_to, path):
    run = steer(
        talk_to("ordering"), path, *({"data_json": json.dumps({"weights": {n: "kg"}})} for n in "123")
    )
    assert "2 steering messages" in run.failure.message
    assert len(lines(path)) == 1


def test_a_later_participant_gets_the_message_of_a_turn_that_was_steered(talk_to, player, path):
    talk = talk_to("sequential")
    with player.script([Call("gate", {}), *"abcd"]) as model:
        assert steer(talk, path, {"text": "write"}, {"text": "in French"}).status == pb.RUN_STATUS_COMPLETED
        talk.run("next")
    heard = [said(prompt_of(request), "user") for request in model.requests[1:]]
    assert heard == [["write", "in French"]] * 2 + [["write", "in French", "next"]] * 2


def test_an_agent_does_not_go_on_without_a_tool_that_a_finished_call_added(talk_to, player, path):
    talk, settings = talk_to("equipping"), json.dumps({"path": path})
    with player.script([Call("equip", {}), Call("gate", {}), "done"]):
        run = disturbed(talk, "kill", path, expect=pb.RUN_STATUS_FAILED, settings_json=settings).run
        assert "'equip' added the tool 'made'" in run.failure.message
        assert talk.run("next", settings_json=settings).text == "done"


@pytest.mark.parametrize("name", ["unstorable_fan", "unstorable_inside", "unstorable_steps"])
def test_code_that_is_repeated_for_an_unstorable_message_repeats_no_finished_call(talk_to, path, name):
    for how in "kill", "pause":
        talk, own = talk_to(name), f"{path}{how}"
        stream = talk.start("go", settings_json=json.dumps({"path": own}))
        until_all(stream, has("waiting"), lambda seen: len(seen.of("tool_result")) == 3)
        if how == "kill":
            waiting = next(event for event in stream.of("custom") if event.name == "waiting")
            os.kill(int(waiting.value_json), signal.SIGKILL)
            stream.until("run_continued")
            Path(f"{own}.go").touch()
            assert stream.finish().status == pb.RUN_STATUS_COMPLETED
        elif pause(talk, stream, own).status == pb.RUN_STATUS_CANCELLED:
            talk.run(proceed=True)
        assert sorted(line for line in lines(own) if line != "before") == ["errand", "made", "took made"]
