"""What the conformance suite does not cover of an agent and its middleware."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    has,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
    until_all,
)
from tests.harness import NO, YES, answer

TOKENS = {"streaming": api.STREAMING_TOKENS}


def test_the_private_keys_of_a_pause_are_those_that_the_adapter_clears():
    from agent_framework import _tools

    from runcontrol_server.adapters.agent_framework.sessions import PAUSE_KEYS

    keys = "_TOOL_APPROVAL", "_FUNCTION_INVOCATION_BUDGET", "_FUNCTION_RESULT_PAYLOAD_BUDGET"
    assert {getattr(_tools, f"{key}_STATE_KEY") for key in keys} == PAUSE_KEYS


def test_the_ledger_gets_only_what_middleware_lets_through(talk_to):
    stream = talk_to("layered").run(
        script([call("echo", text="a", seconds=0)], [["say", "a secret"]]), **TOKENS
    )
    assert (stream.text, stream.of("tool_result")[0].result_json) == ("a ***", '"hidden"')


def test_middleware_that_does_not_stream_answers_in_the_models_place(talk_to):
    talk = talk_to("screened")
    assert [talk.run(text).text for text in ("answer", "terminate", "answer in chat")] == [
        "No.",
        "",
        "Never.",
    ]
    assert talk.next_prompt() == [["user", "answer in chat"], ["assistant", "Never."], ["user", "next"]]


def test_a_message_that_middleware_did_not_pass_never_reaches_the_model(talk_to):
    talk = talk_to("screened")
    for text in "raise", "raise in chat":
        talk.run(text, pb.RUN_STATUS_FAILED)
    until_all(talk.start("hang"), has("hanging"))
    talk.cancel()
    talk.until_model_hangs(talk.follow(lambda: talk.start(script([["hang"], ["say", "secret"]]))))
    talk.cancel()
    assert said(talk.next_prompt(), "user") == [script([["hang"], ["say", "***"]]), "next"]


def test_a_providers_state_is_private_and_rewound_and_history_comes_from_the_ledger(talk_to):
    talk = talk_to("layered")
    talk.run("a", state_json='{"counter": {"turns": 50}}')
    talk.rewind(before_run_id=talk.run("b").run_id)
    assert "".join(said(talk.next_prompt())) == "okturn 2"
    assert talk.state() == {"counter": {"turns": 50}}


def test_approval_middleware_asks_one_by_one_and_forgets_a_declined_step(talk_to, path):
    talk = talk_to("one_by_one")
    text = script([call("guarded", path=path, line=line) for line in "ab"])
    talk.ask(text)
    talk.cancel()
    assert len(results(talk.next_prompt())) == 2
    (first,) = talk.ask(text)
    (second,) = talk.ask("", resume=[answer(first, {**YES, "editedArgs": {"path": path, "line": "c"}})])
    talk.run(resume=[answer(second, NO)])
    assert (len(results(talk.next_prompt())), lines(path)) == (4, ["c"])


def test_compaction_is_kept_and_rewound(talk_to):
    talk = talk_to("compacting")
    _, second, _ = (talk.run(text) for text in "abc")
    assert said(talk.fork().next_prompt(), "user") == said(talk.next_prompt(), "user") == ["b", "c", "next"]
    talk.rewind(before_run_id=second.run_id)
    assert said(talk.next_prompt(), "user") == ["a", "next"]


def test_a_custom_agent_streams_and_keeps_state(talk_to):
    talk = talk_to("custom")
    assert ([talk.run(text).text for text in "ab"], talk.state()) == (["A", "B"], {"turns": 2})


def test_only_an_agent_that_can_change_a_reply_sends_whole_messages(talk_to):
    agents = talk_to("masking").api.ListAgents().agents
    whole = {agent.name for agent in agents if agent.default_streaming == api.STREAMING_MESSAGES}
    assert whole == {
        "layered",
        "screened",
        "masking",
        "provided",
        "refusing",
        "checked",
        "observed",
        "saving",
    }


CARD = [["say", "It is 4111"], ["say", " 1111"]]


@pytest.mark.parametrize("name", ["masking", "checked"])
def test_text_that_middleware_rewrites_reaches_neither_the_caller_nor_the_transcript(talk_to, player, name):
    talk = talk_to(name)
    stream = talk.run(script([*CARD, call("echo", text="a", seconds=0)], CARD))
    assert [delta.text for delta in stream.of("text_delta")] == ["It is ****"] * 2
    assert not any("4111" in message.text for message in talk.messages()[1:])
    assert [request.stream for request, _ in player.played] == [False, False]


def test_a_reply_that_middleware_refuses_is_neither_sent_nor_remembered(talk_to):
    talk = talk_to("masking")
    stream = talk.run(script([["say", "forbidden"]]), pb.RUN_STATUS_FAILED)
    assert (stream.of("text_delta"), said(talk.next_prompt())) == ([], [])


def test_a_context_providers_middleware_is_a_check_too(talk_to):
    assert [delta.text for delta in talk_to("provided").run(script(CARD)).of("text_delta")] == ["Masked."]


def test_a_caller_who_asks_for_tokens_has_them_replaced_or_withdrawn(talk_to):
    talk = talk_to("masking")
    assert talk.run(script(CARD), **TOKENS).of("text_delta")[0].text == "It is 4111"
    talk.run(script([["say", "forbidden"]]), pb.RUN_STATUS_FAILED, **TOKENS)
    assert [message.text for message in talk.messages() if message.role == pb.ROLE_ASSISTANT] == [
        "It is ****"
    ]


def test_a_whole_message_comes_before_the_calls_of_its_step(talk_to):
    talk = talk_to("on_responses")
    text = script([["think", "hm"], ["say", "first"], call("echo", text="a", seconds=0)], [["say", "then"]])
    talk.run(text, streaming=api.STREAMING_MESSAGES)
    assert [(message.text, len(message.tool_calls)) for message in talk.messages()[1:]] == [
        ("hm", 0),
        ("first", 1),
        ("", 0),
        ("then", 0),
    ]


def test_a_gated_tool_under_as_tool_fails_the_run_and_says_why(talk_to, path):
    talk = talk_to("delegating")
    text = script([call("clerk", task=script([call("guarded", path=path, line="a")]))])
    stream = talk.run(text, pb.RUN_STATUS_FAILED)
    assert "requested approval for guarded" in stream.run.failure.message
    assert (outcomes(stream), lines(path)) == ({"clerk": FAILED}, [])
    assert len(results(talk.next_prompt())) == 1


def test_a_denials_reason_reaches_the_model_even_if_another_answer_comes_later(talk_to, path):
    talk = talk_to("one_by_one")
    (first,) = talk.ask(script([call("guarded", path=path, line=line) for line in "ab"]))
    (second,) = talk.ask("", resume=[answer(first, {**NO, "reason": "over budget"})])
    for prompt in last_prompt(talk.run(resume=[answer(second, YES)])), talk.next_prompt():
        denied, approved = results(prompt)
        assert "over budget" in denied and "guarded b" in approved


def test_a_tool_that_needs_the_users_consent_waits_for_it(talk_to):
    talk = talk_to("consenting")
    (interrupt,) = talk.ask(script([call("needs_consent")]))
    assert (interrupt.reason, interrupt.tool_call.name) == (
        "agent_framework:oauth_consent_request",
        "needs_consent",
    )
    talk.run(resume=[answer(interrupt, "granted")])
    assert results(talk.next_prompt()) == ['"granted"']


def test_settings_are_a_tools_runtime_arguments(talk_to):
    stream = talk_to("on_responses").run(
        script([call("setting", key="tone")]), settings_json='{"tone": "dry"}'
    )
    assert results(last_prompt(stream)) == ['"found dry"']


def test_host_gives_each_run_its_options_but_never_leaves_the_history_with_the_provider(talk_to, player):
    talk = talk_to("hosted")
    stream = talk.run(script([call("setting", key="session_id")]), settings_json='{"model": "gpt-4o"}')
    assert results(last_prompt(stream)) == [f'"found {talk.session}"']
    assert {(request.model, request.body["store"]) for request, _ in player.played} == {("gpt-4o", False)}


def test_an_agent_that_names_a_conversation_at_its_provider_is_refused():
    from agent_framework import Agent

    from runcontrol_server.adapters.agent_framework import host
    from runcontrol_server.agent import AgentError
    from tests.adapters.agent_framework.agents import model

    with pytest.raises(AgentError, match="all sessions would share"):
        host(Agent(model, default_options={"conversation_id": "conv_1"}))


def test_an_answer_that_a_context_provider_refuses_never_reaches_the_caller(talk_to):
    talk = talk_to("refusing")
    assert talk.run(script([["say", "forbidden"]]), pb.RUN_STATUS_FAILED).text == ""
    assert talk.run(script([["say", "fine"]])).text == "fine"
