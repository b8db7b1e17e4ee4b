"""What depends on a provider's real client: replies, prompts, errors and usage."""

import json
from pathlib import Path

import pytest
from genai_prices import Usage as Priced
from genai_prices import calc_price

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.adapters.adk.conftest import CLIENTS, TOKENS, speeches
from tests.conformance.talk import NOT_RUN, custom, lines, until_text
from tests.harness import NO, YES, answer
from tests.providers import (
    MODELS,
    PNG,
    Call,
    Fail,
    File,
    Hold,
    HttpError,
    Incomplete,
    Result,
    Say,
    Think,
    Usage,
    User,
)

CLAUDES = ["claude", "litellm_claude"]
ECHO = Call("echo", {"text": "a", "seconds": 0})
CARD = ["Your card is 41111111", "11111111."]


def entries(request, kind):
    return [entry for entry in request.entries if isinstance(entry, kind)]


def user_text(request):
    return "\n".join(entry.text for entry in entries(request, User))


# Replies


def test_only_agents_that_can_change_a_reply_default_to_messages(talk_to):
    agents = talk_to("").api.ListAgents().agents
    checking = {agent.name for agent in agents if agent.default_streaming == api.STREAMING_MESSAGES}
    assert checking == {
        *("careful", "plugged", "discreet", "planner", "masked"),
        *("sequence", "delegation", "custom", "charging", "fickle"),
    }


@pytest.mark.parametrize("name", ["masked", "dynamic"])
def test_a_card_number_in_two_chunks_is_masked_before_anyone_sees_it(server, talk_to, stand_in, name):
    with stand_in.script([CARD]):
        assert talk_to(name).run("Which card?").text == "Your card is [card]."
    assert not any(b"41111111" in file.read_bytes() for file in Path(server.db).parent.iterdir())


def test_an_attempt_that_a_retry_replaces_is_withdrawn(talk_to, stand_in):
    talk = talk_to("recovering")
    with stand_in.script([["It is 41", Fail(400)], ["It is 42."]]):
        stream = talk.run("What is it?")
    assert [ended.withdrawn for ended in stream.of("message_ended")] == [True, False]
    assert speeches(talk) == [("agent", "It is 42.")]


def test_settings_are_the_contexts_custom_metadata_for_one_run(talk_to, stand_in):
    talk = talk_to("gemini")
    with stand_in.script([Call("surroundings"), "ok"] * 2):
        streams = talk.run("a", settings_json='{"tone": "dry"}'), talk.run("b")
    found = [json.loads(stream.of("tool_result")[0].result_json)["settings"] for stream in streams]
    assert (found, talk.state()) == ([{"tone": "dry"}, {}], {})


# Approvals


def test_calls_that_share_an_id_are_each_asked_about_and_a_denial_gives_its_reason(talk_to, stand_in, path):
    talk = talk_to("litellm")
    calls = [Call("guarded", {"path": path, "line": line}, id="call_0") for line in "abc"]
    with stand_in.script([calls[:2], calls[2], "done"]) as script:
        first, second = talk.ask("go")
        (third,) = talk.ask("", resume=[answer(first, {**NO, "reason": "over budget"}), answer(second, YES)])
        talk.run(resume=[answer(third, YES)])
    denied, *approved = (result.value for result in entries(script.requests[-1], Result))
    assert "over budget" in denied
    assert (approved, lines(path)) == (['{"result": "guarded b"}', '{"result": "guarded c"}'], ["b", "c"])


@pytest.mark.parametrize("name", CLIENTS)
@pytest.mark.parametrize("streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES])
def test_a_call_that_the_token_limit_cut_off_is_not_offered_for_approval(talk_to, stand_in, name, streaming):
    talk = talk_to(name)
    with stand_in.script([[Call("guarded", '{"path": "a", "line": "b'), Incomplete()], "fine"]):
        assert talk.run("go", pb.RUN_STATUS_FAILED, streaming=streaming).of("tool_call") == []
        assert talk.run("again").text == "fine"


def test_a_gated_tool_under_an_agent_tool_fails_the_run_and_says_why(talk_to, stand_in, path):
    talk = talk_to("delegating")
    with stand_in.script(
        [Call("clerk", {"request": "pay"}), Call("guarded", {"path": path, "line": "a"}), "ok"]
    ):
        stream = talk.run("go", pb.RUN_STATUS_FAILED)
        talk.run("again")
    assert "'guarded' must wait for an answer, but ADK cannot pause 'clerk'" in stream.run.failure.message
    assert (stream.of("tool_result")[0].outcome, lines(path)) == (NOT_RUN, [])


# Prompts


@pytest.mark.parametrize("name", CLAUDES)
def test_blank_text_is_kept_from_claude(talk_to, stand_in, name):
    talk = talk_to(name)
    with stand_in.script([["\n\n", Hold()], ["\n\n", ECHO], "done"]) as script:
        talk.start("one").until("text_delta")
        talk.cancel()
        talk.run("two")
    assert entries(script.requests[-1], Say) == []


@pytest.mark.parametrize("name", CLAUDES)
def test_claude_gets_its_reasoning_back_only_while_its_tools_are_the_same(talk_to, stand_in, name):
    talk, pick = talk_to(name), {"tools": [pb.ClientTool(name="pick")]}
    replies = [[Think("1"), ECHO], [Think("2"), "a"], [Think("3"), "b"], [Think("4"), ECHO], "c", "d"]
    with stand_in.script(replies) as script:
        talk.run("one", **pick)
        talk.run("two", **pick)
        talk.run("three")
        talk.run("four")
    thoughts = ["".join(thought.text for thought in entries(request, Think)) for request in script.requests]
    assert thoughts == ["", "1", "12", "", "4", "4"]


def test_half_a_surrogate_pair_from_a_tool_spoils_no_prompt(talk_to, stand_in):
    talk = talk_to("gemini")
    with stand_in.script([Call("list_folder"), "one", "two"]) as script:
        talk.run("list")
        talk.run("again")
    assert entries(script.requests[-1], Result)[0].value == {"name": "report-?.txt"}
    assert talk.state() == {"file": "report-?.txt"}


@pytest.mark.parametrize("name", CLIENTS)
def test_text_files_are_given_as_text_and_a_refused_file_is_left_out(talk_to, stand_in, name):
    talk = talk_to(name)
    texts = [
        pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode("cp1252")),
        pb.File(name="b.json", media_type="application/json", data='"Åre"'.encode("utf-16")),
    ]
    with stand_in.script(["read", "fine"], refusals_expected=True) as script:
        talk.run("read", files=texts)
        broken = pb.File(name="c.png", media_type="image/png", data=b"not an image")
        assert talk.run("look", pb.RUN_STATUS_FAILED, files=[broken]).run.failure.reason == "REQUEST_REFUSED"
        talk.run("next")
    for part in "a.csv:\nJosé,Köln", 'b.json:\n"Åre"', "look", "'c.png' (image/png) was left out":
        assert part in user_text(script.requests[-1])


@pytest.mark.parametrize("name", CLAUDES)
def test_a_file_that_the_client_itself_refuses_is_left_out(talk_to, stand_in, name):
    talk, archive = talk_to(name), pb.File(name="a.zip", media_type="application/zip", data=b"PK")
    with stand_in.script(["fine"]) as script:
        assert talk.run("open", pb.RUN_STATUS_FAILED, files=[archive]).run.failure.reason == "REQUEST_REFUSED"
        talk.run("next")
    assert "'a.zip' (application/zip) was left out" in user_text(script.requests[-1])


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(talk_to, stand_in, path):
    talk = talk_to("gemini")
    with stand_in.script([[Call("photo"), Call("hang", {"path": path})], "seen"]) as script:
        talk.start("look").until("tool_result")
        talk.cancel()
        talk.run("next")
    photo, hung = (part["functionResponse"] for part in script.requests[-1].body["contents"][2]["parts"][:2])
    assert (photo["response"], "parts" in hung) == ({"place": "Oslo"}, False)
    assert "image/png" in json.dumps(photo["parts"])


def test_an_image_stays_in_later_prompts(talk_to, stand_in):
    talk = talk_to("claude")
    with stand_in.script(["seen", HttpError(400), "fine"]) as script:
        talk.run("look", files=[pb.File(name="a.png", media_type="image/png", data=PNG)])
        talk.run("refused", pb.RUN_STATUS_FAILED)
        talk.run("next")
    assert entries(script.requests[-1], File) == [File("image/png", PNG)]


def test_an_edit_and_a_fork_can_use_a_context_cache_that_was_replaced(talk_to, stand_in):
    talk = talk_to("cached")
    with stand_in.script(lambda _: ["ok", Usage(9000, 1)]) as script:
        runs = [talk.run(f"turn {number}") for number in range(3)]
        talk.fork(at_run_id=runs[1].run_id).run("forked")
        talk.rewind(before_run_id=runs[2].run_id)
        talk.run("edited")
    first, second, third, *later = (request.body.get("cachedContent") for request in script.requests)
    assert first is None and second != third and all(later)


def test_the_interactions_api_gets_the_repaired_history_once_and_then_chains_on(talk_to, stand_in, path):
    talk = talk_to("interactions")
    with stand_in.script([[Think("private"), Call("hang", {"path": path})], "two", "three"]) as script:
        talk.start("one").until(custom("hanging"))
        talk.cancel()
        talk.run("next")
        talk.run("last")
    _, repaired, chained = script.requests
    assert (len(entries(repaired, Result)), entries(repaired, Say)) == (1, [])
    assert ["previous_interaction_id" in request.body for request in (repaired, chained)] == [False, True]


# Errors


@pytest.mark.parametrize("name", CLIENTS)
def test_a_providers_error_fails_the_run_with_its_cause(talk_to, stand_in, name):
    talk = talk_to(name)
    with stand_in.script([HttpError(401), ["half", Fail(400)], "fine"]):
        refused, broken = (talk.run("hello", pb.RUN_STATUS_FAILED).run.failure for _ in range(2))
        talk.run("again")
    assert (refused.reason, refused.http_status, refused.retryable) == ("BAD_KEY", 401, False)
    assert broken.code == "PROVIDER_ERROR"


def test_a_reply_that_is_cut_short_with_nothing_said_fails_the_run_but_an_empty_one_does_not(
    talk_to, stand_in
):
    talk = talk_to("claude")
    with stand_in.script([[Think("hm"), Incomplete()], []]):
        stream = talk.run("hello", pb.RUN_STATUS_FAILED)
        assert talk.run("again", streaming=api.STREAMING_MESSAGES).text == ""
    assert stream.run.failure.message == "The agent ended with the error MAX_TOKENS"


# Usage


@pytest.mark.parametrize(
    ("name", "model", "counts"),
    [
        ("claude", "anthropic", {"cache_write_tokens": 60_000}),
        ("litellm_claude", "anthropic", {"cache_write_tokens": 60_000}),
        ("long_cached", "anthropic", {"cache_write_tokens": 60_000, "cache_write_1h_tokens": 60_000}),
        ("gemini", "gemini", {}),
        ("interactions", "interactions", {}),
        ("litellm", "chat", {}),
        ("responses", "responses", {}),
    ],
)
def test_the_cost_is_that_of_the_providers_full_usage(talk_to, stand_in, name, model, counts):
    used = Usage(100_000, 3020, 30_000, counts.get("cache_write_tokens", 0), reasoning=3000)
    full = Priced(input_tokens=100_000, output_tokens=3020, cache_read_tokens=30_000, **counts)
    for streaming in api.STREAMING_TOKENS, api.STREAMING_MESSAGES:
        with stand_in.script([[Think("hm"), "a", "b", used]]):
            usage = talk_to(name).run("hello", streaming=streaming).run.usage
        assert (usage.input_tokens, usage.output_tokens) == (100_000, 3020)
        assert usage.cost_usd == pytest.approx(float(calc_price(full, MODELS[model]).total_price))


@pytest.mark.parametrize("name", CLIENTS)
def test_a_model_that_loops_is_stopped_for_its_budget(talk_to, stand_in, name):
    with stand_in.script(lambda _: ECHO) as script:
        run = talk_to(name).run("loop", None, limits=api.Limits(max_tokens=1)).run
    assert (run.stop.cause, len(script.requests)) == (pb.STOP_CAUSE_BUDGET, 1)


def test_a_limit_fails_a_run_whose_model_reports_no_usage(solo):
    stream = solo.run("hello", pb.RUN_STATUS_FAILED, limits=api.Limits(max_tokens=1000))
    assert "usage" in stream.run.failure.message


def test_cancel_closes_geminis_stream_and_counts_its_tokens(talk_to, stand_in):
    talk, hold = talk_to("gemini"), Hold()
    with stand_in.script([["half", hold, Usage(1000, 5)]]):
        until_text(talk.start("hello", **TOKENS), "half")
        assert talk.cancel().run.usage.input_tokens == 1000
        assert hold.left.wait(30)


# Workers


@pytest.mark.parametrize("name", CLIENTS)
@pytest.mark.parametrize("streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES])
def test_neither_a_turn_nor_a_cancelled_reply_leaves_anything_in_the_worker(
    talk_to, stand_in, name, streaming
):
    def worker_of_a_new_session():
        stream = talk_to(name).run("where?", streaming=streaming)
        return json.loads(stream.of("tool_result")[0].result_json)["pid"]

    talk, hold, turn = talk_to(name), Hold(), [Call("surroundings"), "ok"]
    with stand_in.script([*turn, ["half", hold], *turn]):
        first = worker_of_a_new_session()
        stream = talk.start("hello", streaming=streaming)
        assert hold.reached.wait(30)
        until_text(stream, "half" if streaming == api.STREAMING_TOKENS else "")
        assert talk.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
        assert hold.left.wait(30)
        assert worker_of_a_new_session() == first
