"""What an OpenAI agent's guardrails keep from the caller and the model."""

import json
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.openai_agents.helpers import (
    MESSAGES,
    TOKENS,
    failure,
    in_each_mode,
    spoken,
)
from tests.conformance.script import script
from tests.conformance.talk import (
    SUCCEEDED,
    call,
    custom,
    lines,
    outcomes,
    results,
    said,
)
from tests.providers import Call, Hold, Think


def test_only_an_agent_that_checks_its_replies_gives_whole_messages_by_default(desk):
    modes = {agent.name: agent.default_streaming for agent in desk.api.ListAgents().agents}
    checking = {"desk", "direct_and_guarded", "reception", "cashier", "cashier_at_length", "stopping"}
    assert {name for name, mode in modes.items() if mode == MESSAGES} == checking


@pytest.mark.parametrize("word", ["secret", "unchecked"])
def test_an_answer_that_a_guardrail_refuses_or_raises_at_reaches_nobody(desk, player, word):
    with player.script([[Think(f"I will say {word}"), word[:3], word[3:]]]):
        stream = desk.run("go", pb.RUN_STATUS_FAILED)
    assert word not in str(stream.events)
    assert desk.next_prompt() == [["user", "go"], ["user", "next"]]


def test_a_refused_answer_is_withdrawn_from_a_caller_who_asked_for_tokens(desk):
    stream = desk.run(script([["think", "hm"], ["say", "a secret"]]), pb.RUN_STATUS_FAILED, streaming=TOKENS)
    assert "discreet" in stream.run.failure.message
    assert [ended.withdrawn for ended in stream.of("message_ended")] == [True, True]
    assert (spoken(desk), said(desk.next_prompt())) == ([], [])


def test_a_tools_result_that_is_refused_as_the_answer_reaches_nobody(talk_to, player):
    talk = talk_to("direct_and_guarded")
    stream = talk.run(script([call("echo", text="secret", seconds=0)]), pb.RUN_STATUS_FAILED)
    assert (outcomes(stream), "echoed" in str(stream.events)) == ({"echo": SUCCEEDED}, False)
    assert "withheld" in results(talk.next_prompt())[0]
    stream = talk.run(script([call("echo", text="a", seconds=0)]))
    assert (stream.text, stream.of("tool_result")[0].result_json) == ("echoed a", '"echoed a"')


@in_each_mode
def test_nothing_is_said_or_done_before_a_parallel_input_guardrail_has_passed(
    talk_to, player, path, streaming
):
    talk, hold, flag = talk_to("screened"), Hold(), Path(f"{path}.flag")
    hold.release()
    with player.script([["Sure. ", Call("note", {"path": path, "line": "a"}), hold]], when="screen me"):
        stream = talk.start(
            "screen me", settings_json=json.dumps({"refuse_at": str(flag)}), streaming=streaming
        )
        assert hold.reached.wait(30)
        # This one passes, and takes long enough for the first to have acted.
        assert talk_to("screened").run("hi", streaming=streaming).text == "ok"
        flag.touch()
        assert "slow_to_judge" in stream.finish().failure.message
    assert (stream.text, lines(path), talk.next_prompt()) == ("", [], [["user", "next"]])


def test_a_message_that_a_parallel_guardrail_was_checking_stays_out_and_one_that_passed_stays_in(
    talk_to, path
):
    talk, hangs = talk_to("screened"), script([["hang"]])
    talk.until_model_hangs(talk.start(hangs, settings_json=json.dumps({"refuse_at": path})))
    talk.cancel()
    assert talk.next_prompt() == [["user", "next"]]
    talk.until_model_hangs(talk.start(hangs))
    talk.cancel()
    assert said(talk.next_prompt(), "user") == ["next", hangs, "next"]


def test_a_message_that_a_blocking_guardrail_refused_or_was_checking_never_reaches_the_model(desk):
    assert "polite" in failure(desk, "rude").message
    desk.start("hang").until(custom("hanging"))
    desk.cancel()
    assert desk.next_prompt() == [["user", "next"]]


def test_an_agent_in_a_guardrail_is_counted_and_not_shown(desk):
    stream = desk.run(script([["say", "judge me"], ["usage", 10, 1]]))
    assert (stream.text, stream.run.usage.input_tokens) == ("judge me", 17)
