"""What depends on the provider and its client."""

import pytest
from genai_prices import Usage as Counts
from genai_prices import calc_price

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
from tests.conformance.test_runs import PICK
from tests.harness import NO, YES, answer
from tests.providers import MODELS, PDF, Call, Fail, File, HttpError, Incomplete, Think, Usage

PROVIDERS = ["responses", "chat", "anthropic", "gemini"]
on_each = pytest.mark.parametrize("provider", PROVIDERS)
in_each_mode = pytest.mark.parametrize(
    "streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES], ids=["tokens", "messages"]
)


def test_no_history_is_left_with_the_provider_through_a_stop_a_rewind_and_a_fork(talk_to, player):
    talk = talk_to("on_responses")
    first = talk.run("first")
    stream = talk.start(script([["say", "half"], ["hang"]]))
    hold = talk.until_model_hangs(stream)
    stream.until("text_delta")
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert hold.left.wait(30)
    assert said(talk.next_prompt()) == ["ok", "half"]
    talk.rewind(to_run_id=first.run_id)
    assert said(talk.fork().next_prompt(), "user") == said(talk.next_prompt(), "user") == ["first", "next"]
    options = {
        (request.body["store"], request.body.get("previous_response_id")) for request, _ in player.played
    }
    assert options == {(False, None)}


@on_each
@in_each_mode
def test_a_failure_inside_a_reply_fails_the_run_as_the_providers(talk_to, player, provider, streaming):
    talk = talk_to(f"on_{provider}")
    with player.script([["half", Fail(400)]]):
        failure = talk.run("go", pb.RUN_STATUS_FAILED, streaming=streaming).run.failure
    assert failure.code == "PROVIDER_ERROR"
    talk.next_prompt()


@on_each
def test_a_wrong_key_is_named(talk_to, player, provider):
    with player.script([HttpError(401)]):
        failure = talk_to(f"on_{provider}").run("go", pb.RUN_STATUS_FAILED).run.failure
    assert (failure.reason, failure.http_status, failure.retryable) == ("BAD_KEY", 401, False)


@on_each
@in_each_mode
def test_usage_is_counted_and_priced_in_full(talk_to, player, provider, streaming):
    written = 2000 if provider == "anthropic" else 0
    with player.script([["ok", Usage(9000, 3020, cache_read=4000, cache_write=written, reasoning=3000)]]):
        usage = talk_to(f"on_{provider}").run("go", streaming=streaming).run.usage
    counts = Counts(input_tokens=9000, output_tokens=3020, cache_read_tokens=4000, cache_write_tokens=written)
    assert (usage.input_tokens, usage.output_tokens) == (9000, 3020)
    assert usage.cost_usd == pytest.approx(float(calc_price(counts, MODELS[provider]).total_price))


@in_each_mode
def test_a_client_that_wraps_another_is_counted_once(talk_to, streaming):
    stream = talk_to("wrapping_client").run(script([["say", "a"], ["usage", 5, 1]]), streaming=streaming)
    assert stream.run.usage.input_tokens == 5


def test_a_limit_cannot_be_applied_to_a_client_that_reports_no_usage(talk_to):
    stream = talk_to("example_agent").run("hello", expect=None, limits=api.Limits(max_tokens=100))
    assert stream.run.status == pb.RUN_STATUS_FAILED


@on_each
def test_text_that_a_provider_would_refuse_is_kept_from_prompts(talk_to, provider):
    talk = talk_to(f"on_{provider}")
    calls = [call("odd_text", kind=kind) for kind in ("file name", "half an emoji", "blank")]
    talk.run(script([["say", "\n\n"], *calls], [["say", "\n"]]))
    assert "report-?.txt" in "".join(results(talk.next_prompt()))


@on_each
def test_a_text_file_is_read_in_its_own_encoding(talk_to, provider):
    file = pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode("cp1252"))
    assert "José,Köln" in "".join(said(last_prompt(talk_to(f"on_{provider}").run("", files=[file])), "user"))


@pytest.mark.parametrize("name", [*(f"on_{provider}" for provider in PROVIDERS), "checked"])
def test_a_file_that_the_provider_refuses_is_left_out_of_later_turns(talk_to, player, name):
    talk = talk_to(name)
    broken = pb.File(name="broken.png", media_type="image/png", data=b"not an image")
    assert talk.run("look", pb.RUN_STATUS_FAILED, files=[broken]).run.failure.reason == "REQUEST_REFUSED"
    player.refusals.clear()
    for _ in range(2):
        assert "'broken.png' (image/png) was left out" in "".join(said(talk.next_prompt(), "user"))


@pytest.mark.parametrize("provider", ["responses", "chat"])
@in_each_mode
def test_calls_with_one_id_are_each_asked_about_and_answered(talk_to, player, path, provider, streaming):
    talk = talk_to(f"on_{provider}")
    calls = [Call("guarded", {"path": path, "line": line}, id="call_0") for line in "abc"]
    with player.script([calls[:2], calls[2:], ["done"]]):
        first, second = talk.ask("go", streaming=streaming)
        (third,) = talk.ask("", resume=[answer(first, NO), answer(second, YES)], streaming=streaming)
        talk.run(resume=[answer(third, YES)], streaming=streaming)
    assert (lines(path), len(results(talk.next_prompt()))) == (["b", "c"], 3)


def test_a_gated_call_that_was_cut_off_fails_and_is_not_offered(talk_to, player):
    talk = talk_to("on_chat")
    with player.script([[Call("guarded", '{"path": "a", "li'), Incomplete()]]):
        stream = talk.run("go", pb.RUN_STATUS_FAILED)
    assert "cut off" in stream.run.failure.message
    assert outcomes(stream) == {"guarded": FAILED}
    talk.next_prompt()


def test_claudes_thinking_does_not_tie_a_session_to_the_callers_tools(talk_to, player):
    talk = talk_to("on_anthropic")
    thinks = script([["think", "hm"], ["say", "yes"]])
    for tools, kept in ([PICK], 0), ([PICK], 1), ([], 0), ([], 1), ([PICK], 0):
        talk.run(thinks, tools=tools)
        assert player.played[-1][0].entries.count(Think("hm")) == kept


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(talk_to, player, path):
    talk = talk_to("camera")
    stream = talk.start(script([call("photo"), call("hang", path=path)]))
    until_all(stream, has("hanging"), lambda _: stream.of("tool_result"))
    talk.cancel()
    talk.run("next")
    outputs = [item["output"] for item in player.played[-1][0].body["input"] if "output" in item]
    assert "input_image" in [part["type"] for part in outputs[0]]


@on_each
def test_neither_a_turn_nor_a_stop_in_a_stream_leaves_anything_in_the_worker(talk_to, provider):
    def worker_pid():
        stream = talk_to(f"on_{provider}").run(script([call("worker_pid")]))
        return stream.of("tool_result")[0].result_json

    first, talk = worker_pid(), talk_to(f"on_{provider}")
    stream = talk.start(script([["say", "half"], ["hang"]]))
    hold = talk.until_model_hangs(stream)
    stream.until("text_delta")
    assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert hold.left.wait(30)
    assert worker_pid() == first


@on_each
@in_each_mode
@pytest.mark.parametrize("ending", [Incomplete(), "\n"], ids=["out_of_tokens", "blank"])
def test_a_reply_of_only_reasoning_leaves_the_session_usable(talk_to, player, provider, streaming, ending):
    talk = talk_to(f"on_{provider}")
    with player.script([[Think("hm"), ending]]):
        talk.run("go", streaming=streaming)
    assert talk.run("next").text == "ok"


@pytest.mark.parametrize(
    ("provider", "media_type", "is_sent"),
    [
        ("anthropic", "application/pdf", False),
        ("chat", "application/pdf", True),
        ("chat", "video/mp4", False),
        ("responses", "application/pdf", True),
        ("responses", "video/mp4", False),
    ],
)
def test_the_model_is_told_of_a_file_that_its_client_cannot_send(
    talk_to, player, provider, media_type, is_sent
):
    file = pb.File(name="report", media_type=media_type, data=PDF)
    with player.script([["ok"]]) as played:
        talk_to(f"on_{provider}").run("read", files=[file])
    (request,) = played.requests
    is_noted = f"'report' ({media_type}) was left out" in request.text
    assert (File(media_type, PDF) in request.entries, is_noted) == (is_sent, not is_sent)
