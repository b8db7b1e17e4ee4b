"""The answer and the transcript hold what the graph put in its messages, once that has been checked."""

import json
import os
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import call, custom, has, last_prompt, results, said, until_all, until_text
from tests.harness import YES, answer, eventually
from tests.providers import Fail, Hold

TOKENS, MESSAGES = api.STREAMING_TOKENS, api.STREAMING_MESSAGES
each_mode = pytest.mark.parametrize("streaming", [TOKENS, MESSAGES], ids=["tokens", "messages"])


def shown(talk):
    roles = pb.ROLE_ASSISTANT, pb.ROLE_REASONING
    return [message.text for message in talk.messages() if message.role in roles and message.text]


def test_only_an_agent_that_can_check_its_replies_defaults_to_messages(talk_to):
    agents = talk_to("plain").api.ListAgents().agents
    checking = {agent.name for agent in agents if agent.default_streaming == MESSAGES}
    factories = {"factory", "managed", "with_runtime", "per_run"}
    steppers = {"checked", "structured", "returning"}
    assert (
        checking == {"censored", "censored_inside", "careful", "masked", "second_try"} | factories | steppers
    )


@pytest.mark.parametrize("agent", ["censored", "censored_inside"])
@each_mode
def test_what_middleware_makes_of_a_reply_takes_its_place(talk_to, agent, streaming):
    talk, words = talk_to(agent), ["call", "step", "answer", "remove"]
    sent = [talk.run(script([["say", word]]), streaming=streaming).text for word in words]
    checked = ["[call]", "[step]", "[answer]"]
    assert shown(talk) == checked
    assert sent == ([*checked, ""] if streaming == MESSAGES else words)


@pytest.mark.parametrize("agent", ["censored", "censored_inside"])
@pytest.mark.parametrize("text", ["raise in call", "raise in step"])
def test_an_answer_that_middleware_raises_at_never_reaches_the_caller(talk_to, agent, text):
    talk = talk_to(agent)
    assert (talk.run(script([["say", text]]), pb.RUN_STATUS_FAILED).text, shown(talk)) == ("", [])
    # By the time of `after_model`, LangGraph has put the root graph's reply in a checkpoint.
    assert said(talk.next_prompt()) == [text] * ((agent, text) == ("censored", "raise in step"))


@each_mode
def test_a_cancel_during_a_check_withdraws_the_reply(talk_to, streaming):
    talk = talk_to("censored")
    stream = talk.start(script([["say", "hang"]]), streaming=streaming)
    until_all(stream, has("hanging"))
    talk.cancel()
    stream.finish()
    assert (stream.text, shown(talk)) == ("hang" * (streaming == TOKENS), [])


def test_an_answer_that_middleware_sends_back_to_the_model_is_withdrawn(talk_to):
    assert talk_to("second_try").run(script([["say", "wrong"]])).text == "ok"


def test_a_subgraph_repeats_nothing_after_a_pause(talk_to):
    talk = talk_to("greeting")
    talk.run(resume=[answer(*talk.ask("hi"), "Ada")])
    assert shown(talk) == ["Hello.", "Hello, Ada."]


def test_a_node_that_comes_from_the_cache_is_heard(talk_to, player):
    assert [talk_to("memoised").run("hi").text for _ in range(2)] == ["ok", "ok"]
    assert len(player.played) == 1


def test_an_agent_that_a_node_builds_sends_nothing_unchecked(talk_to):
    talk = talk_to("built_late")
    assert [talk.run(script([["say", word]])).text for word in ("step", "fine")] == ["[step]", "fine"]


def test_a_reply_waits_through_an_approval_for_its_check(talk_to, path):
    talk = talk_to("careful")
    asked = talk.run(script([["say", "step"], call("guarded", path=path, line="a")]), expect=None)
    assert asked.text == ""
    talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert shown(talk) == ["[step]", "ok"]


@each_mode
def test_a_later_node_may_rewrite_a_reply(talk_to, streaming):
    talk = talk_to("guard_node")
    stream = talk.run(script([["say", "quiet"]]), streaming=streaming)
    assert (stream.text, shown(talk)) == ("quiet" if streaming == TOKENS else "QUIET", ["QUIET"])


def test_a_whole_message_that_a_later_node_raises_at_is_never_sent(talk_to):
    talk = talk_to("guard_node")
    stream = talk.run(script([["say", "forbidden"]]), pb.RUN_STATUS_FAILED, streaming=MESSAGES)
    assert (stream.text, shown(talk)) == ("", [])


@pytest.mark.parametrize("ending", ["cancel", "crash"])
def test_a_private_reply_stays_out_when_its_node_is_cut_off(talk_to, player, ending):
    talk = talk_to("routed")
    stream = talk.start(script([["think", "hm"], ["say", "hang"]]), on_crash=api.ON_CRASH_FAIL)
    worker = stream.until(custom("hanging")).custom.value_json
    if ending == "cancel":
        talk.cancel()
        assert shown(talk) == []
    else:
        os.kill(int(worker), signal.SIGKILL)
    stream.finish()
    assert (said(last_prompt(talk.run("next"))), player.refusals) == ([], [])


def test_a_sub_agent_in_a_tool_is_not_heard(talk_to):
    talk = talk_to("by_hand")
    stream = talk.start(script([call("delegate", request=script([["say", "private"], ["hang"]]))]))
    eventually(lambda: len(talk.player.played) == 2)
    talk.cancel()
    stream.finish()
    assert (stream.text, said(talk.next_prompt())) == ("", [])


def test_a_cancel_keeps_the_calls_of_an_agent_that_a_node_invokes(talk_to, path):
    talk = talk_to("wrapped")
    first = [["think", "hm"], ["say", "private"], call("note", path=path, line="a")]
    stream = talk.start(script(first, [["say", "half"], ["hang"]]))
    until_text(stream, "privatehalf")
    talk.cancel()
    prompt = talk.next_prompt()
    assert (said(prompt), results(prompt), shown(talk)) == (["half"], ['"noted a"'], ["half", "ok"])


def test_a_cancel_in_a_fallback_keeps_only_its_text(talk_to, player):
    talk = talk_to("plain")
    with player.script([["lost", Fail(400)], ["half", Hold()]]):
        until_text(talk.start("hi"), "losthalf")
        talk.cancel()
    assert shown(talk) == said(talk.next_prompt()) == ["half"]


def test_a_graph_without_messages_says_the_replies_that_it_returns(talk_to):
    talk = talk_to("joker")
    talk.run(data_json=json.dumps({"topic": script([["say", "knock knock"]])}))
    assert shown(talk) == ["knock knock"]


@pytest.mark.parametrize("agent", ["redacting", "masking_in_a_thread"])
def test_a_tools_result_is_stored_as_middleware_leaves_it(talk_to, agent):
    stream = talk_to(agent).run(script([call("customer")]))
    (result,) = stream.of("tool_result")
    assert (result.outcome, result.result_json[:11]) == (pb.TOOL_OUTCOME_SUCCEEDED, '"Write to [')
    assert "ada@" not in str(stream.events)


def test_a_result_that_middleware_blocks_reaches_neither_the_caller_nor_a_later_prompt(talk_to):
    talk = talk_to("blocking")
    stream = talk.run(script([call("customer")]), pb.RUN_STATUS_FAILED)
    assert (stream.run.failure.code, stream.run.failure.retryable) == ("AGENT_ERROR", False)
    assert stream.of("tool_result")[0].outcome == pb.TOOL_OUTCOME_SUCCEEDED
    assert "ada@" not in str([stream.events, talk.next_prompt()])
