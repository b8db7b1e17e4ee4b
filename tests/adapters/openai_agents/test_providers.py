"""An OpenAI agent on each provider's client: usage, errors and odd replies."""

import pytest
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.openai_agents.helpers import (
    MESSAGES,
    TOKENS,
    failure,
    in_each_mode,
    on_each_provider,
)
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    lines,
    outcomes,
    results,
    said,
)
from tests.harness import NO, YES, answer
from tests.providers import MODELS, Call, Fail, HttpError, Incomplete, Result, Think, Usage


@on_each_provider
@in_each_mode
def test_a_reply_of_only_reasoning_leaves_the_session_usable(talk_to, player, provider, streaming):
    talk = talk_to(f"on_{provider}")
    with player.script([[Think("hm")]]):
        talk.run("go", streaming=streaming)
    assert talk.run("next").text == "ok"


@on_each_provider
@in_each_mode
def test_a_budget_stops_a_model_that_loops(talk_to, player, provider, streaming):
    with player.script(lambda request: [Call("worker"), Usage(50, 5)]) as model:
        run = talk_to(f"on_{provider}").run("go", None, streaming=streaming, limits={"max_tokens": 100}).run
    assert (run.usage.input_tokens, len(model.requests), run.stop.cause) == (100, 2, pb.STOP_CAUSE_BUDGET)
    assert {request.stream for request in model.requests} == {streaming == TOKENS}


def test_a_budget_fails_the_run_of_a_model_that_reports_no_usage(talk_to, player):
    with player.script(lambda request: [Call("worker"), Usage(0, 0)]):
        assert "usage" in failure(talk_to("on_chat"), "go", limits={"max_tokens": 100}).message


@in_each_mode
def test_claudes_cache_is_priced_in_full(talk_to, player, streaming):
    with player.script([["hi", Usage(10_000, 100, cache_read=2000, cache_write=7000)]]):
        usage = talk_to("on_anthropic").run("go", streaming=streaming).run.usage
    counts = PricedUsage(
        input_tokens=10_000, output_tokens=100, cache_read_tokens=2000, cache_write_tokens=7000
    )
    assert usage.cost_usd == pytest.approx(float(calc_price(counts, MODELS["anthropic"]).total_price))


@on_each_provider
@in_each_mode
def test_a_providers_error_has_its_own_code(talk_to, player, provider, streaming):
    with player.script([HttpError(401)]):
        failed = failure(talk_to(f"on_{provider}"), "go", streaming=streaming)
    assert (failed.code, failed.reason, failed.http_status) == ("PROVIDER_ERROR", "BAD_KEY", 401)


@in_each_mode
def test_a_response_that_fails_or_is_incomplete_fails_the_run(talk_to, player, streaming):
    talk = talk_to("on_responses")
    with player.script([[Think("hm"), "half", Fail(429)], [Think("hm"), Incomplete(), Usage(9, 4)]]):
        failed = failure(talk, "one", streaming=streaming)
        run = talk.run("two", pb.RUN_STATUS_FAILED, streaming=streaming).run
    assert (failed.code, failed.reason, failed.retryable) == ("PROVIDER_ERROR", "RATE_LIMITED", True)
    assert ("max_output_tokens" in run.failure.message, run.usage.output_tokens) == (True, 4)
    assert said(talk.next_prompt()) == (["half"] if streaming == TOKENS else [])


@pytest.mark.parametrize("provider", ["responses", "chat"])
@in_each_mode
def test_calls_with_one_id_are_each_asked_about_and_answered(talk_to, player, path, provider, streaming):
    talk = talk_to(f"on_{provider}")
    first, second, third = (Call("guarded", {"path": path, "line": line}, "call_0") for line in "abc")
    with player.script([[first, second], [first], "done", [third], "done"]) as model:
        asked = talk.ask("go", streaming=streaming)
        (again,) = talk.ask("", resume=[answer(asked[0], YES), answer(asked[1], NO)], streaming=streaming)
        talk.run(resume=[answer(again, YES)], streaming=streaming)
        talk.run(resume=[answer(*talk.ask("more"), YES)])
    assert lines(path) == ["a", "a", "c"]
    assert len({entry.id for entry in model.requests[-1].entries if isinstance(entry, Result)}) == 4


@pytest.mark.parametrize("provider", ["chat", "anthropic"])
def test_a_gated_call_that_was_cut_off_fails_and_nobody_is_asked(talk_to, player, path, provider):
    talk = talk_to(f"on_{provider}")
    with player.script([[Call("guarded", f'{{"path": "{path}", "line": "hal'), Incomplete()], "sorry"]):
        stream = talk.run("go")
    assert (outcomes(stream), lines(path)) == ({"guarded": FAILED}, [])
    assert "cut off" in results(talk.next_prompt())[0]


@on_each_provider
def test_neither_a_completed_run_nor_a_cancel_in_a_stream_costs_the_worker(talk_to, provider):
    def worker(streaming):
        stream = talk_to(f"on_{provider}").run(script([call("worker")]), streaming=streaming)
        return stream.of("tool_result")[0].result_json

    first, talk = worker(TOKENS), talk_to(f"on_{provider}")
    stream = talk.start(script([["say", "half"], ["hang"]]))
    hold = talk.until_model_hangs(stream)
    stream.until("text_delta")
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert hold.left.wait(30)
    assert [worker(MESSAGES), worker(TOKENS), worker(TOKENS)] == [first] * 3
