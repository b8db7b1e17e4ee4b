"""Workflows, as graphs and as functions."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.conformance.script import script
from tests.conformance.storage import TURNS, check_linear_growth
from tests.conformance.talk import (
    SUCCEEDED,
    call,
    has,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
    until_all,
)
from tests.conformance.test_runs import PICK
from tests.harness import YES, answer, refused


def test_a_fan_in_forgets_the_branches_of_a_cancelled_turn(talk_to):
    talk = talk_to("uneven")
    until_all(talk.start("hang"), has("hanging"))
    talk.cancel()
    assert json.loads(talk.run("new").run.output_json) == ["new", "new"]


def order(talk, item):
    (interrupt,) = talk.ask("", data_json=json.dumps({"item": item, "price": 1}))
    return interrupt


def buy(talk, interrupt):
    return json.loads(talk.run(resume=[answer(interrupt, "buy")]).run.output_json)


@pytest.mark.parametrize("name", ["shop", "nested"])
def test_a_workflow_asks_and_keeps_its_state_through_declines_rewinds_and_forks(talk_to, name):
    talk, other = talk_to(name), talk_to(name)
    interrupt, others = order(talk, "tea"), order(other, "jam")
    assert interrupt.message == "tea"
    assert refused(talk.start, resume=[answer(interrupt, "steal")]).reason == "RESUME_PAYLOAD_INVALID"
    assert (buy(talk, interrupt), buy(other, others)) == (["tea"], ["jam"])
    kept = talk.api.session(talk.session).head_run_id
    order(talk, "declined")
    talk.cancel()
    assert buy(talk, order(talk, "rice")) == ["tea", "rice"]
    talk.rewind(to_run_id=kept)
    order(talk, "salt")
    fork = talk.fork()
    assert buy(fork, *fork.api.session(fork.session).open_interrupts) == ["tea", "salt"]


def test_a_workflows_state_is_the_sessions(talk_to):
    talk = talk_to("shop")
    talk.ask("", data_json='{"item": "tea", "price": 1}', state_json='{"asked": 10}')
    assert talk.state() == {"asked": 11}


def test_input_that_does_not_fit_a_workflow_is_explained(talk_to):
    failure = talk_to("shop").run("", pb.RUN_STATUS_FAILED, data_json='{"item": "tea"}').run.failure
    assert "Order" in failure.message and "data.price" in failure.message


def test_a_workflow_that_starts_from_json_refuses_text_beside_it(talk_to):
    run = talk_to("shop").run("and hurry", pb.RUN_STATUS_FAILED, data_json='{"item": "tea", "price": 1}').run
    assert "text beside data" in run.failure.message


@pytest.mark.parametrize(("text", "cause"), [("unstorable", "checkpoint"), ("foreign", "argparse:Namespace")])
def test_state_that_cannot_be_checkpointed_fails_the_run_and_spares_the_session(talk_to, text, cause):
    talk = talk_to("pipeline")
    assert cause in talk.run(text, pb.RUN_STATUS_FAILED).run.failure.message
    assert talk.next_prompt() == [["user", "next"]]


def test_a_workflows_agent_keeps_its_finished_steps_after_a_cancel(talk_to, path):
    talk = talk_to("pipeline")
    stream = talk.start(script([call("echo", text="a", seconds=0)], [["say", "half"], ["hang"]]))
    until_all(stream, lambda _: stream.text == "half")
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    prompt = talk.next_prompt()
    assert (results(prompt), said(prompt), talk.state()) == (['"echoed a"'], ["half"], {"taken": 2})


def test_a_workflows_agent_takes_approvals_edits_and_client_tools(talk_to, path):
    talk = talk_to("pipeline")
    talk.ask(script([call("guarded", path=path, line="declined")]))
    talk.cancel()
    text = script([call("guarded", path=path, line="a")], [call("pick", hint="warm")])
    (gate,) = talk.ask(text, tools=[PICK])
    edit = answer(gate, {**YES, "editedArgs": {"path": path, "line": "b"}})
    (pick,) = talk.ask("", resume=[edit], tools=[PICK])
    talk.run(resume=[answer(pick, "crimson")], tools=[PICK])
    declined, approved, picked = results(talk.next_prompt())
    assert "declined" in declined and "guarded b" in approved and "crimson" in picked
    assert (lines(path), talk.state()) == (["b"], {"taken": 3})


def test_an_agent_that_an_executor_calls_is_counted_and_not_shown(talk_to):
    talk = talk_to("by_hand")
    stream = talk.run("a")
    assert (stream.text, outcomes(stream), stream.run.usage.input_tokens) == ("DRAFT", {"echo": SUCCEEDED}, 5)


@pytest.mark.parametrize("name", ["wrapped", "wrapping"])
def test_a_workflow_that_acts_as_an_agent_keeps_sessions_apart(talk_to, name):
    talk_to(name).run("another session")
    stream = talk_to(name).run("mine")
    assert (stream.text, last_prompt(stream)) == ("ok", [["user", "mine"]])


def test_a_handoff_goes_there_and_back(talk_to, path):
    talk = talk_to("handoff")

    def reply(interrupt, payload):
        stream = talk.run(resume=[answer(interrupt, payload)], expect=pb.RUN_STATUS_INPUT_REQUIRED)
        last_prompt(stream)
        return [delta.author for delta in stream.of("text_delta")], *stream.run.interrupts

    (waiting,) = talk.ask("hello")
    authors, waiting = reply(waiting, script([call("handoff_to_b")]))
    assert authors == ["b"]
    _, gate = reply(waiting, script([call("guarded", path=path, line="x")]))
    authors, waiting = reply(gate, YES)
    assert (gate.tool_call.author, authors, lines(path)) == ("b", ["b"], ["x"])
    assert reply(waiting, script([call("handoff_to_a")]))[0] == ["a"]


def test_an_orchestrations_review_is_answered_with_text(talk_to):
    talk = talk_to("reviewed")
    (first,) = talk.ask("write")
    (second,) = talk.ask("", resume=[answer(first, {"messages": script([["say", "shorter"]])})])
    assert talk.run(resume=[answer(second, {"messages": ""})]).text == "shorter"


def test_a_magentic_team_takes_a_task_in_each_turn(talk_to, player):
    items = "is_request_satisfied is_in_loop is_progress_being_made next_speaker instruction_or_question"
    progress = json.dumps({item: {"reason": "so", "answer": True} for item in items.split()})
    talk = talk_to("magentic")
    for task in "first", "second":
        with player.script([["facts"], ["plan"], [progress], [f"{task} is done"]]):
            assert talk.run(task).text == f"{task} is done"


def test_concurrent_agents_answer_under_their_own_names(talk_to):
    deltas = talk_to("concurrent").run("hello").of("text_delta")
    assert sorted((delta.author, delta.text) for delta in deltas) == [("a", "ok"), ("b", "ok")]


@pytest.mark.timeout(180 + TURNS)
def test_a_workflows_storage_grows_linearly(talk_to, server):
    talk = talk_to("pipeline")
    check_linear_growth(talk, server)
    assert len(said(last_prompt(talk.run("next")), "user")) == TURNS + 1


def test_the_examples_ask_and_go_on(talk_to):
    talk = talk_to("example_agent")
    assert "Refunded order 17" in talk.run(resume=[answer(*talk.ask("refund order 17"), YES)]).text
    talk = talk_to("example_workflow")
    assert talk.run(resume=[answer(*talk.ask("Hello"), True)]).text == "Published: Hello"


def test_a_functional_workflow_asks_twice_and_runs_its_step_once(talk_to, player):
    talk = talk_to("functional")
    (first,) = talk.ask("", data_json='{"item": "tea", "price": 3}')
    (second,) = talk.ask("", resume=[answer(first, "buy")])
    assert (first.message, second.message) == ("ok", "How many?")
    last = talk.run(resume=[answer(second, 2)])
    assert json.loads(last.run.output_json) == {"decision": "buy", "total": 6}
    (reopened,) = talk.rewind(before_run_id=last.run_id).reopened_interrupts
    assert json.loads(talk.run(resume=[answer(reopened, 5)]).run.output_json)["total"] == 15
    assert len(player.played) == 1


def test_a_functional_workflow_is_stopped_and_takes_the_next_turn(talk_to):
    talk = talk_to("functional_agent")
    talk.until_model_hangs(talk.start(script([["hang"]])))
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    stream = talk.run(script([["say", "quiet"], ["usage", 5, 1]]))
    assert (stream.text, stream.run.usage.input_tokens) == ("QUIET", 5)
