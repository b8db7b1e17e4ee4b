"""What a caller is told of a Pydantic AI agent's replies."""

import pytest
from pydantic_ai import Agent, ModelResponse, TextOutput
from pydantic_ai.capabilities import (
    HandleDeferredToolCalls,
    Hooks,
    Instrumentation,
    ModelFallback,
    RetryOnModelErrors,
    Thinking,
)
from pydantic_ai.models.fallback import FallbackModel

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.adapters.pydantic_ai.guards import Guards
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
    has,
    results,
    said,
    until_all,
)
from tests.harness import YES, answer
from tests.providers import Cut, Fail, HttpError, Think

MODES = pytest.mark.parametrize(
    "streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES], ids=["tokens", "messages"]
)


def spoken(talk):
    return [message.text for message in talk.messages() if message.role == pb.ROLE_ASSISTANT and message.text]


@MODES
def test_the_example_sends_once_approved(talk_to, streaming):
    talk = talk_to("example")
    resume = [answer(*talk.ask("hello", streaming=streaming), YES)]
    assert talk.run(resume=resume, streaming=streaming).text == "The tool said: Sent 5 characters. "


def test_a_model_that_cannot_stream_answers_whole(talk_to):
    stream = talk_to("unstreamed").run("hi", data_json='{"a": 1}')
    assert (stream.text, stream.run.output_json) == ("system-prompt user-prompt", "")


def test_whole_messages_come_from_an_unstreamed_call_with_their_reasoning(talk_to, player):
    talk = talk_to("on_chat")
    with player.script([[Think("Hm."), "One ", "two."]]) as played:
        talk.run("hi", streaming=api.STREAMING_MESSAGES)
    assert [request.stream for request in played.requests] == [False]
    assert [(message.role, message.text) for message in talk.messages()[1:]] == [
        (pb.ROLE_REASONING, "Hm."),
        (pb.ROLE_ASSISTANT, "One two."),
    ]


@pytest.mark.parametrize(
    ("streaming", "sent"),
    [(api.STREAMING_UNSPECIFIED, "It is 42."), (api.STREAMING_TOKENS, "It is 41.It is 42.")],
    ids=["default", "tokens"],
)
def test_an_answer_that_a_validator_rejects_is_withdrawn(talk_to, player, streaming, sent):
    talk = talk_to("guarded")
    with player.script(["It is 41.", "It is 42."]):
        assert talk.run("6 times 7?", streaming=streaming).text == sent
    assert spoken(talk) == ["It is 42."]


def test_an_answer_stands_when_an_enqueued_message_makes_the_agent_go_on(talk_to):
    talk = talk_to("guarded")
    talk.run(script([["say", "first"]]))
    assert spoken(talk) == ["first", "ok"]


def test_by_default_only_a_guards_own_text_is_sent(talk_to):
    talk = talk_to("guarded")
    stream = talk.run(script([["think", "a secret"], ["say", "a sec"], ["say", "ret"]]))
    assert [delta.text for delta in stream.of("text_delta")] == said(talk.next_prompt()) == ["[removed]"]


def test_a_guards_text_replaces_what_was_streamed(talk_to):
    talk = talk_to("guarded")
    talk.run(script([["say", "a secret"]]), streaming=api.STREAMING_TOKENS)
    assert spoken(talk) == ["[removed]"]


@MODES
@pytest.mark.parametrize("guard", ["capability", "validator"])
def test_an_answer_that_a_guard_raises_at_is_withdrawn(talk_to, guard, streaming):
    talk = talk_to("guarded")
    step = [["say", "looking"], call("echo", text="a", seconds=0)]
    talk.run(script(step, [["say", f"refused by a {guard}"]]), pb.RUN_STATUS_FAILED, streaming=streaming)
    assert spoken(talk) == ["looking"]
    prompt = talk.next_prompt()
    assert (said(prompt), results(prompt)) == (["looking"], ['"echoed a"'])


@MODES
def test_an_answer_that_is_stopped_in_its_validator_is_kept_only_if_it_was_sent(talk_to, streaming):
    talk = talk_to("guarded")
    until_all(talk.start(script([["say", "hang"]]), streaming=streaming), has("hanging"))
    talk.cancel()
    sent = ["hang"] if streaming == api.STREAMING_TOKENS else []
    assert spoken(talk) == said(talk.next_prompt()) == sent


def test_a_sub_agents_calls_have_its_name_and_its_text_is_not_speech(talk_to):
    inner = script([["say", "private"], call("echo", text="a", seconds=0)], [["say", "private"]])
    stream = talk_to("delegating").run(script([call("delegate", request=inner)], [["say", "public"]]))
    assert [made.author for made in stream.of("tool_call")] == ["delegating", "clerk"]
    assert stream.text == "public"


@pytest.mark.parametrize(
    ("ending", "reason"), [(Fail(529), "PROVIDER_FAILED"), (Cut(), "NO_CONNECTION")], ids=["error", "cut"]
)
def test_a_stream_that_the_provider_breaks_fails_the_run_and_its_text_stays(
    talk_to, player, provider, ending, reason
):
    talk = talk_to(f"on_{provider}")
    with player.script([["Half", ending]]):
        failure = talk.run("hi", pb.RUN_STATUS_FAILED).run.failure
    assert (failure.code, failure.reason, failure.retryable) == ("PROVIDER_ERROR", reason, True)
    assert said(talk.next_prompt()) == ["Half"]


def test_a_wrong_key_is_named(talk_to, player, provider):
    with player.script([HttpError(401)]):
        failure = talk_to(f"on_{provider}").run("hi", pb.RUN_STATUS_FAILED).run.failure
    assert (failure.reason, failure.http_status) == ("BAD_KEY", 401)


def shout(text: str):
    return text.upper()


def is_rude(response: ModelResponse):
    return "rude" in response.text


@pytest.mark.parametrize(
    ("options", "checks"),
    [
        ({}, False),
        ({"capabilities": [Thinking(), Instrumentation(), RetryOnModelErrors()]}, False),
        ({"capabilities": [HandleDeferredToolCalls(lambda ctx, requests: None)]}, False),
        ({"capabilities": [Hooks(before_tool_execute=print).prefix_tools("a")]}, False),
        ({"model": FallbackModel("test", "test")}, False),
        ({"capabilities": [Hooks(after_model_request=print)]}, True),
        ({"capabilities": [Hooks(after_run=print).prefix_tools("a")]}, True),
        ({"capabilities": [lambda ctx: None]}, True),
        ({"capabilities": [ModelFallback("test", fallback_on=is_rude)]}, True),
        ({"model": FallbackModel("test", "test", fallback_on=is_rude)}, True),
        ({"output_type": [int, TextOutput(shout)]}, True),
    ],
)
def test_only_what_can_touch_a_reply_counts_as_a_check(options, checks):
    assert Guards(Agent(**options), {}).check_replies == Guards(Agent(), options).check_replies == checks
