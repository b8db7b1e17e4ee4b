"""Sub-agents, workflow agents and workflows."""

import json
import os
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1.run_control_pb2 import ON_CRASH_FAIL
from tests.adapters.adk.conftest import scripts, speeches
from tests.conformance.script import script
from tests.conformance.talk import (
    NOT_RUN,
    SUCCEEDED,
    call,
    custom,
    has,
    last_prompt,
    lines,
    outcomes,
    reports,
    results,
    said,
    until_all,
)
from tests.harness import YES, answer, refused


def test_a_transfer_lasts_until_it_is_rewound(talk_to):
    talk = talk_to("team")
    moved = talk.run(
        scripts(boss=[[call("transfer_to_agent", agent_name="expert")]], expert=[[["say", "hi"]]])
    )
    talk.run("who?")
    assert speeches(talk) == [("expert", "hi"), ("expert", "ok")]
    talk.rewind(before_run_id=moved.run_id)
    talk.run("who?")
    assert speeches(talk) == [("boss", "ok")]


def test_a_task_agent_talks_with_the_user_across_runs(talk_to):
    talk = talk_to("team")
    talk.run(scripts(boss=[[call("errand", request="go")], [["say", "thanks"]]]))
    stream = talk.run(script([call("finish_task", result="fetched")]))
    assert speeches(talk) == [("errand", "ok"), ("boss", "thanks")]
    assert "fetched" in results(last_prompt(stream))[0]


def test_cancel_ends_a_task_and_the_next_message_goes_to_its_parent(talk_to):
    talk = talk_to("team")
    talk.run(scripts(boss=[[call("errand", request="go")]]))
    talk.start(script([["hang"]])).until(custom("hanging"))
    talk.cancel()
    assert len(results(talk.next_prompt())) == 1
    assert speeches(talk)[-1] == ("boss", "ok")


@pytest.mark.parametrize("approved", [True, False])
def test_a_sub_agent_that_is_called_as_a_tool_pauses_for_approval(talk_to, path, approved):
    talk = talk_to("team")
    inner = script([call("guarded", path=path, line="a")], [["say", "inner"]])
    (interrupt,) = talk.ask(scripts(boss=[[call("oneshot", request=inner)], [["say", "outer"]]]))
    assert interrupt.tool_call.author == "oneshot"
    if approved:
        talk.run(resume=[answer(interrupt, YES)])
        assert speeches(talk) == [("oneshot", "inner"), ("boss", "outer")]
    else:
        talk.cancel()
    assert ("inner" if approved else "declined") in results(talk.next_prompt())[0]
    assert lines(path) == (["a"] if approved else [])


def test_a_sub_agent_that_is_called_as_a_tool_asks_for_input(talk_to):
    talk, inner = talk_to("team"), script([call("adk_request_input", message="How many?")])
    (interrupt,) = talk.ask(scripts(boss=[[call("oneshot", request=inner)]]))
    talk.run(resume=[answer(interrupt, 7)])
    assert speeches(talk) == [("oneshot", "ok"), ("boss", "ok")]


def test_cancel_in_a_sequence_starts_no_later_step(talk_to, path):
    talk = talk_to("pipeline")
    second = [[call("note", path=f"{path}.second", line="a")]]
    talk.start(scripts(first=[[call("hang", path=path)]], second=second)).until(custom("hanging"))
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    last_prompt(talk.run("again"))
    assert (speeches(talk), lines(f"{path}.second")) == ([("first", "ok"), ("second", "ok")], [])


def test_a_loop_ends_when_its_agent_escalates(talk_to):
    assert talk_to("loop").run("go").text == "okokok"
    assert outcomes(talk_to("loop").run(script([call("exit_loop")]))) == {"exit_loop": SUCCEEDED}


def test_parallel_agents_keep_their_own_text_after_a_crash(talk_to):
    talk = talk_to("parallel")
    replies = {
        side: [[["say", side], ["pause", 0.01], ["say", " half"], ["hang"]]] for side in ("left", "right")
    }
    stream = talk.start(scripts(**replies), on_crash=ON_CRASH_FAIL)
    until_all(stream, has("hanging", 2), lambda _: stream.text.count("half") == 2)
    os.kill(int(stream.of("custom")[-1].value_json), signal.SIGKILL)
    stream.finish()
    prompts = [report["entries"] for report in reports(talk.run("again"))]
    assert sorted(said(prompt) + said(prompt, "context") for prompt in prompts) == [
        ["left half"],
        ["right half"],
    ]


def test_parallel_agents_each_get_their_approval(talk_to, path):
    talk = talk_to("parallel")
    replies = {side: [[call("guarded", path=path, line=side)], [["say", side]]] for side in ("left", "right")}
    talk.run(resume=[answer(interrupt, YES) for interrupt in talk.ask(scripts(**replies))])
    assert sorted(lines(path)) == ["left", "right"]
    assert sorted(speeches(talk)) == [("left", "left"), ("right", "right")]


def test_a_resumable_sequence_goes_on_from_the_step_that_paused(talk_to, path):
    talk = talk_to("resumable")
    (interrupt,) = talk.ask(scripts(second=[[call("guarded", path=path, line="a")]]))
    assert speeches(talk) == [("first", "ok")]
    talk.run(resume=[answer(interrupt, YES)])
    assert (speeches(talk), lines(path)) == ([("first", "ok"), ("second", "ok"), ("third", "ok")], ["a"])


@pytest.mark.parametrize("approved", [True, False])
def test_a_workflow_asks_for_input_and_approval_and_gives_its_output(talk_to, path, approved):
    talk = talk_to("graph")
    (question,) = talk.ask("go", state_json=json.dumps({"path": path}))
    assert (question.reason, question.message) == ("input_required", "Which line?")
    assert refused(talk.start, resume=[answer(question, 5)]).reason == "RESUME_PAYLOAD_INVALID"
    (approval,) = talk.ask("", resume=[answer(question, "12")])
    assert (approval.reason, json.loads(approval.tool_call.args_json)["line"]) == ("tool_call", "12")
    edit = {"approved": approved, "editedArgs": {"path": path, "line": "13"}}
    stream = talk.run(resume=[answer(approval, edit)])
    assert [result.outcome for result in stream.of("tool_result")] == [SUCCEEDED if approved else NOT_RUN]
    assert lines(path) == (["13"] if approved else [])
    assert ("guarded 13" if approved else "declined") in json.dumps(
        json.loads(stream.run.output_json)["report"]
    )
