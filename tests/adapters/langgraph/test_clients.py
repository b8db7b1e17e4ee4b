"""What depends on a provider's real client."""

import json

import pytest
from genai_prices import Usage as Tokens
from genai_prices import calc_price

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.script import script
from tests.conformance.talk import FAILED, call, last_prompt, lines, outcomes, results, said, until_text
from tests.harness import NO, YES, answer
from tests.providers import MODELS, PNG, Call, Fail, HttpError, Incomplete, Think, Usage

each_provider = pytest.mark.parametrize("provider", ["anthropic", "chat", "responses", "gemini"])
each_mode = pytest.mark.parametrize(
    "streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES], ids=["tokens", "messages"]
)


@each_provider
@each_mode
def test_usage_is_priced_in_full(talk_to, player, provider, streaming):
    written = 3000 if provider == "anthropic" else 0
    with player.script(
        [["hi", Usage(9000, 700, cache_read=4000, cache_write=written, reasoning=500)]]
    ) as played:
        usage = talk_to(f"on_{provider}").run("hi", streaming=streaming).run.usage
    tokens = Tokens(input_tokens=9000, output_tokens=700, cache_read_tokens=4000, cache_write_tokens=written)
    assert (usage.input_tokens, usage.output_tokens) == (9000, 700)
    assert usage.cost_usd == pytest.approx(float(calc_price(tokens, MODELS[provider]).total_price))
    assert played.requests[0].stream == (streaming == api.STREAMING_TOKENS)


def test_a_budget_stops_a_looping_model_behind_a_base_url(talk_to, player):
    with player.script(lambda _: [Call("worker")]) as played:
        run = talk_to("on_chat").run("go", pb.RUN_STATUS_CANCELLED, limits=api.Limits(max_tokens=1)).run
    assert (run.stop.cause, len(played.requests)) == (pb.STOP_CAUSE_BUDGET, 1)


def test_a_limit_fails_a_run_whose_model_reports_no_usage(talk_to):
    run = talk_to("example").run("cats", pb.RUN_STATUS_FAILED, limits=api.Limits(max_tokens=1000)).run
    assert "usage" in run.failure.message


def test_a_reply_from_langchains_cache_is_said_and_costs_nothing(talk_to):
    first, second = (talk_to("cached").run(script([["say", "hi"], ["usage", 5, 1]])) for _ in range(2))
    assert (first.run.usage.input_tokens, second.run.usage.input_tokens, second.text) == (5, 0, "hi")


@each_provider
def test_a_providers_error_has_its_own_code(talk_to, player, provider):
    with player.script([[HttpError(401)]]):
        failure = talk_to(f"on_{provider}").run("hi", pb.RUN_STATUS_FAILED).run.failure
    assert (failure.code, failure.reason, failure.http_status) == ("PROVIDER_ERROR", "BAD_KEY", 401)


@each_provider
def test_an_error_inside_a_stream_is_the_providers(talk_to, player, provider):
    with player.script([["half", Fail(500)]]):
        assert talk_to(f"on_{provider}").run("hi", pb.RUN_STATUS_FAILED).run.failure.code == "PROVIDER_ERROR"


@pytest.mark.parametrize("agent", ["on_anthropic", "on_chat", "on_responses", "by_hand"])
@each_mode
def test_a_call_that_was_cut_short_fails_and_is_not_offered_for_approval(
    talk_to, player, path, agent, streaming
):
    talk = talk_to(agent)
    with player.script([[Call("guarded", f'{{"path": "{path}", "line": "pay 10'), Incomplete()]]):
        stream = talk.run("pay 1000", streaming=streaming)
    assert (outcomes(stream), lines(path)) == ({"guarded": FAILED}, [])
    assert "cut off" in stream.of("tool_result")[0].result_json
    assert len(results(talk.next_prompt())) == 1


@each_mode
def test_calls_with_one_id_each_get_their_own_answer(talk_to, player, path, streaming):
    talk = talk_to("on_chat")
    gated = [Call("guarded", {"path": path, "line": line}, "call_0") for line in "ab"]
    with player.script([gated, [Call("note", {"path": path, "line": "c"}, "call_0")], ["done"]]) as played:
        first, second = talk.ask("go", streaming=streaming)
        talk.run(resume=[answer(first, {**NO, "reason": "over budget"}), answer(second, YES)])
    assert lines(path) == ["b", "c"]
    assert b"over budget" in played.requests[1].raw


@each_provider
def test_text_that_cannot_be_encoded_leaves_the_session_usable(talk_to, provider):
    talk = talk_to(f"on_{provider}")
    talk.run(script([call("list_files")]))
    assert "report-?.txt" in results(talk.next_prompt())[0]


@each_provider
def test_a_text_file_is_given_as_text(talk_to, provider):
    file = pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode("cp1252"))
    stream = talk_to(f"on_{provider}").run("read", files=[file])
    assert said(last_prompt(stream), "user") == ["read", "a.csv:\nJosé,Köln"]


@pytest.mark.parametrize("provider", ["anthropic", "chat"])
@pytest.mark.parametrize("media_type", ["image/png", "video/mp4"], ids=["by_the_provider", "by_its_client"])
def test_a_refused_file_is_left_out_of_later_turns(talk_to, player, provider, media_type):
    talk = talk_to(f"on_{provider}")
    talk.run("keep", files=[pb.File(name="good.png", media_type="image/png", data=PNG)])
    bad = pb.File(name="bad", media_type=media_type, data=b"broken")
    assert talk.run("look", pb.RUN_STATUS_FAILED, files=[bad]).run.failure.reason == "REQUEST_REFUSED"
    for prompt in talk.next_prompt(), talk.next_prompt():
        assert [entry[0] for entry in prompt].count("file") == 1
        assert sum("'bad'" in text and "left out" in text for text in said(prompt, "user")) == 1
    player.refusals.clear()


@each_provider
def test_a_cancel_in_a_stream_keeps_the_worker_for_the_next_session(talk_to, provider):
    def worker():
        (result,) = talk_to(f"on_{provider}").run(script([call("worker")])).of("tool_result")
        return json.loads(result.result_json)

    before, talk = worker(), talk_to(f"on_{provider}")
    until_text(talk.start(script([["say", "half"], ["hang"]])), "half")
    talk.cancel()
    assert worker() == before


@each_provider
@each_mode
def test_a_reply_that_ran_out_of_tokens_in_its_reasoning_leaves_the_session_usable(
    talk_to, player, provider, streaming
):
    talk = talk_to(f"on_{provider}")
    with player.script([[Think("hm"), Incomplete()]]):
        talk.run("go", streaming=streaming)
    assert talk.run("next").text == "ok"
