"""What a Pydantic AI agent's model calls count and cost."""

import pytest
from genai_prices import Usage as Counts
from genai_prices import calc_price

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.providers import MODELS, Call, Usage


def listed_price(provider, model, **counts):
    return pytest.approx(float(calc_price(Counts(**counts), model, provider_id=provider).total_price))


@pytest.mark.parametrize("streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES])
def test_claudes_cache_reads_and_writes_have_their_own_prices(talk_to, player, streaming):
    with player.script([["ok", Usage(9000, 50, cache_read=1000, cache_write=7000)]]):
        usage = talk_to("on_anthropic").run("hi", streaming=streaming).run.usage
    counts = {
        "input_tokens": 9000,
        "output_tokens": 50,
        "cache_read_tokens": 1000,
        "cache_write_tokens": 7000,
    }
    assert usage.cost_usd == listed_price("anthropic", MODELS["anthropic"], **counts)


def test_reasoning_counts_as_output(talk_to, player, provider):
    with player.script([["ok", Usage(10, 3020, reasoning=3000)]]):
        assert talk_to(f"on_{provider}").run("hi").run.usage.output_tokens == 3020


@pytest.mark.parametrize(
    ("agent", "listing"),
    [("on_bedrock", ("aws", "us.amazon.nova-pro-v1:0")), ("on_groq", ("groq", "llama-3.3-70b-versatile"))],
)
def test_a_model_has_its_providers_price(talk_to, agent, listing):
    cost = talk_to(agent).run("hi").run.usage.cost_usd
    assert cost == listed_price(*listing, input_tokens=1000, output_tokens=100)


def test_a_limit_fails_a_run_whose_model_reports_no_usage(talk_to):
    stream = talk_to("unmetered").run("hi", pb.RUN_STATUS_FAILED, limits=api.Limits(max_tokens=1))
    assert "reported no usage" in stream.run.failure.message


def test_direct_model_calls_count_and_are_not_speech(talk_to, player):
    private = ["private", Usage(10, 1)]
    with player.script([[Call("ask_directly"), Usage(100, 1)], private, private, ["ok", Usage(100, 1)]]):
        stream = talk_to("dynamic").run("hi")
    assert (stream.text, stream.run.usage.input_tokens) == ("ok", 220)
