"""What the conformance suite and the differential test do not cover of the OpenAI Agents SDK."""

import json
from dataclasses import make_dataclass
from pathlib import Path

import psutil
import pytest
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.adapters.openai_agents.state import ContextType
from runcontrol_server.agent import AgentError
from runcontrol_server.testing import Server
from tests.adapters.mcp_tests import McpTests
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    NOT_RUN,
    SUCCEEDED,
    call,
    custom,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
)
from tests.harness import NO, ROOT, YES, answer, refused
from tests.providers import MODELS, PNG, Call, Fail, Hold, HttpError, Incomplete, Result, Think, Usage

AGENTS = Path(__file__).with_name("openai_agents_agents.py")
PROVIDERS = ["responses", "chat", "anthropic", "gemini"]
NAMES = [
    *[
        "desk",
        "direct",
        "direct_and_guarded",
        "connected",
        "equipped",
        "forced",
        "travel",
        "airline",
        "configured",
    ],
    "chosen",
    "screened",
    "bounded",
    "unbounded",
    *(f"on_{provider}" for provider in PROVIDERS),
]
TOKENS, MESSAGES = api.STREAMING_TOKENS, api.STREAMING_MESSAGES

on_each_provider = pytest.mark.parametrize("provider", PROVIDERS)
in_each_mode = pytest.mark.parametrize("streaming", [TOKENS, MESSAGES], ids=["tokens", "messages"])


@pytest.fixture(scope="module")
def server(player):
    player._kept.update(resp_known=[], conv_known=[])
    targets = [f"{AGENTS}:{name}" for name in NAMES]
    # The example comes first, since it turns off the tracing that the other agents have.
    with Server(f"example={ROOT}/examples/openai_support.py:agent", *targets, env=player.env()) as server:
        yield server


@pytest.fixture
def desk(talk_to):
    return talk_to("desk")


def authors(stream):
    return [delta.author for delta in stream.of("text_delta") if delta.author]


def failure(talk, text, **fields):
    return talk.run(text, pb.RUN_STATUS_FAILED, **fields).run.failure


def spoken(talk):
    return [
        message.text for message in talk.messages() if message.role in (pb.ROLE_ASSISTANT, pb.ROLE_REASONING)
    ]


# Providers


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
def test_blank_text_and_half_a_character_leave_a_session_usable(talk_to, provider):
    talk = talk_to(f"on_{provider}")
    talk.run(script([call("odd_name")], [["say", "\n\n"]]))
    assert "report-?.txt" in results(talk.next_prompt())[0]


@on_each_provider
def test_a_file_that_the_provider_refuses_is_left_out_afterwards(talk_to, player, provider):
    talk = talk_to(f"on_{provider}")
    talk.run("first", files=[pb.File(name="good.png", media_type="image/png", data=PNG)])
    bad = pb.File(name="bad.pdf", media_type="application/pdf", data=b"not a PDF")
    assert failure(talk, "second", files=[bad]).reason == "REQUEST_REFUSED"
    player.forget()
    prompt = talk.next_prompt()
    assert [entry[1] for entry in prompt if entry[0] == "file"] == ["image/png"]
    assert "'bad.pdf' (application/pdf) was left out" in said(prompt, "user")[-2]


def test_claudes_thinking_goes_only_when_the_callers_tools_change(talk_to, player):
    talk = talk_to("on_anthropic")
    tools = [{"name": "locate", "description": "Finds the user."}]
    thinks = [Think("hm"), "so"]
    with player.script([thinks, [Think("hm"), Call("locate")], thinks, thinks, thinks]) as model:
        talk.run("one", tools=tools)
        talk.run(resume=[answer(*talk.ask("two", tools=tools), "Rome")])
        talk.run("three")
        talk.run("four", tools=tools)
    thoughts = [sum(isinstance(entry, Think) for entry in request.entries) for request in model.requests]
    assert thoughts == [0, 1, 0, 1, 0]


def test_a_resumed_step_keeps_its_order_and_shows_the_edit(talk_to, player, path):
    talk = talk_to("on_responses")
    calls = [Call("guarded", {"path": path, "line": "a"}), Call("note", {"path": path, "line": "free"})]
    with player.script([[Think("hm"), *calls], "done"]) as model:
        talk.run(resume=[answer(*talk.ask("go"), {**YES, "editedArgs": {"path": path, "line": "b"}})])
    _, thought, gated, free, *outputs = model.requests[-1].entries
    assert (thought, gated.args["line"], free.name) == (Think("hm"), "b", "note")
    assert [output.value for output in outputs] == ["noted free", "guarded b"]


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(desk, player, path):
    desk.start(script([call("photo"), call("hang", path=path)])).until("tool_result")
    desk.cancel()
    with player.script(["seen"]) as model:
        desk.run("next")
    (photo,), _ = (item["output"] for item in model.requests[0].body["input"] if "output" in item)
    assert (photo["type"], photo["image_url"]) == ("input_image", "data:image/png;base64,//4=")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_text_files_and_data_reach_the_model_as_text(desk, encoding):
    file = pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode(encoding))
    desk.run("read", files=[file], data_json='{"n":1}')
    assert said(desk.next_prompt(), "user") == ['read\n\n{"n": 1}', "a.csv:\nJosé,Köln", "next"]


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


# The bound on model calls


def test_the_sdks_bound_holds_unless_the_operator_lifts_it(talk_to):
    text = script(*[[call("echo", text="a", seconds=0)]] * 11)
    stream = talk_to("on_responses").run(text, pb.RUN_STATUS_FAILED)
    assert (stream.run.failure.code, len(stream.of("tool_call"))) == ("LIMIT_EXCEEDED", 10)
    assert "host(agent, max_turns=" in stream.run.failure.message
    assert talk_to("unbounded").run(text).text == "ok"


@in_each_mode
def test_the_bound_is_on_a_turn_however_often_it_pauses(talk_to, path, streaming):
    talk, gated = talk_to("bounded"), [call("guarded", path=path, line="a")]
    talk.run(resume=[answer(*talk.ask(script(gated)), YES)], streaming=streaming)
    (second,) = talk.ask("", resume=[answer(*talk.ask(script(gated, gated)), YES)], streaming=streaming)
    assert failure(talk, "", resume=[answer(second, YES)], streaming=streaming).code == "LIMIT_EXCEEDED"
    assert lines(path) == ["a"] * 3


# Contexts and `host`


def test_an_attribute_of_the_context_is_refused_rather_than_lost(desk):
    assert outcomes(desk.run(script([call("seat")]))) == {"seat": FAILED}


def test_a_dataclass_contexts_plain_fields_last_until_rewound_and_no_caller_sets_them(talk_to):
    talk = talk_to("travel")

    def book(day, **fields):
        request = script([call("booker", request=script([call("book", day=day)]))])
        asked = talk.run(request, pb.RUN_STATUS_INPUT_REQUIRED, user_id="ada", **fields)
        booked = talk.run(resume=[answer(*asked.run.interrupts, YES)])
        return asked.run_id, json.loads(booked.of("tool_result")[0].result_json)

    book(1)
    assert talk.state() == {}
    second, result = book(2, state_json='{"user_id": "eve", "days": []}')
    assert result == "ada [1, 2] False"
    talk.rewind(before_run_id=second)
    assert book(3)[1] == "ada [1, 3] False"


def test_a_pydantic_context_keeps_what_finished_before_a_cancel(talk_to, player, path):
    talk = talk_to("airline")
    calls = [Call("rename", {"name": "Bo"}), Call("hang", {"path": path})]
    with player.script([Call("transfer_to_seating"), calls, "done"]) as model:
        stream = talk.start("hi")
        stream.until("tool_result")
        stream.until("tool_result")
        talk.cancel()
        talk.run("again")
    assert [request.system for request in model.requests[1:]] == ["Ada on 7", "Bo on 7"]


@pytest.mark.parametrize("kind", [psutil.Process, make_dataclass("Needy", [("account", int)])])
def test_a_context_that_cannot_be_built_is_refused_at_the_start(kind):
    with pytest.raises(AgentError, match=r"host\(agent, context="):
        ContextType(kind)


def test_host_supplies_a_context_and_a_config_which_holds_through_a_pause(talk_to, player, path):
    talk = talk_to("configured")
    with player.script([Call("guarded", {"path": path, "line": "a"}), "done"]) as model:
        asked = talk.run("go", pb.RUN_STATUS_INPUT_REQUIRED, user_id="ada")
        resumed = talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert (resumed.text, lines(path), talk.state()) == ("done", ["a"], {})
    assert [len(stream.of("custom")) for stream in (asked, resumed)] == [1, 0]
    assert {(request.model, request.system) for request in model.requests} == {("gpt-4o", "ADA ON NONE")}


def test_a_runs_settings_choose_its_config_whose_guardrails_hold_the_reply(talk_to, player):
    with player.script([["a ", "secret"]]) as model:
        stream = talk_to("chosen").run("go", pb.RUN_STATUS_FAILED, settings_json='{"model": "gpt-4o-mini"}')
    assert (model.requests[0].model, stream.of("text_delta")) == ("gpt-4o-mini", [])


# Tools and approvals


def prompt_items(stream):
    return json.loads(stream.of("custom")[-1].value_json)


@pytest.mark.parametrize("approved", [True, False])
def test_a_shell_call_waits_for_approval(talk_to, approved):
    talk = talk_to("equipped")
    shell = {"type": "shell_call", "id": "sh", "call_id": "sh", "status": "completed"}
    (interrupt,) = talk.ask(json.dumps([[{**shell, "action": {"commands": ["ls"]}}]]))
    edit = answer(interrupt, {**YES, "editedArgs": {}})
    assert refused(talk.start, resume=[edit]).reason == "RESUME_PAYLOAD_INVALID"
    stream = talk.run(resume=[answer(interrupt, {"approved": approved})])
    assert [result.outcome for result in stream.of("tool_result")] == [SUCCEEDED if approved else NOT_RUN]
    *_, output = prompt_items(stream)
    assert (output["type"], "ran ls" in json.dumps(output)) == ("shell_call_output", approved)


def test_the_providers_own_tools_are_approved_and_stored(talk_to):
    talk = talk_to("equipped")
    wiki = {"name": "ask", "arguments": "{}", "server_label": "wiki"}
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search"}}
    replies = [
        [search, {"type": "mcp_approval_request", "id": "ar", **wiki}],
        [{"type": "mcp_call", "id": "mc", "approval_request_id": "ar", "output": "42", **wiki}],
    ]
    asked = talk.run(json.dumps(replies), pb.RUN_STATUS_INPUT_REQUIRED)
    resumed = talk.run(resume=[answer(*asked.run.interrupts, YES)])
    assert (outcomes(asked), outcomes(resumed)) == ({"web_search": SUCCEEDED}, {"ask": SUCCEEDED})
    assert {"type": "mcp_approval_response", "approval_request_id": "ar", "approve": True} in prompt_items(
        resumed
    )


def test_a_forced_call_that_is_denied_is_not_forced_again_and_the_model_is_told_why(talk_to, player, path):
    talk = talk_to("forced")
    with player.script([Call("guarded", {"path": path, "line": "a"}), "fine"]) as model:
        talk.run(resume=[answer(*talk.ask("go"), {**NO, "reason": "over budget"})])
    assert [request.must_call for request in model.requests] == [["guarded"], []]
    assert "over budget" in model.requests[1].entries[-1].value


def test_handled_errors_and_timeouts_are_failed_and_the_agents_hooks_run(desk):
    stream = desk.run(script([call("breaks"), call("slow")]))
    assert outcomes(stream) == {"breaks": FAILED, "slow": FAILED}
    broke, timed_out = results(last_prompt(stream))
    assert "custom failure" in broke and "timed out" in timed_out
    assert sum(event.name == "own hook" for event in stream.of("custom")) == 2


def test_a_tool_guardrail_still_applies_to_an_approved_call(desk, path):
    (interrupt,) = desk.ask(script([call("barred", path=path, line="a")]))
    (result,) = desk.run(resume=[answer(interrupt, YES)]).of("tool_result")
    assert (result.outcome, result.result_json, lines(path)) == (NOT_RUN, '"not allowed"', [])


def test_a_tools_result_can_be_the_answer(talk_to, path):
    talk = talk_to("direct")
    (interrupt,) = talk.ask(script([call("guarded", path=path, line="a")]))
    assert talk.run(resume=[answer(interrupt, YES)]).text == "guarded a"
    assert results(talk.next_prompt()) == ['"guarded a"']


def test_a_tool_whose_error_ends_the_run_is_failed_and_says_why(desk):
    stream = desk.run(script([call("fatal")]), pb.RUN_STATUS_FAILED)
    assert (outcomes(stream), stream.run.failure.message) == ({"fatal": FAILED}, "out of paper")


# Handoffs and agents inside agents


def test_a_handoff_lasts_until_it_is_rewound(desk):
    stream = desk.run(script([["say", "wait"], call("transfer_to_clerk")], [["say", "hello"]]))
    assert (authors(stream), outcomes(stream)) == (["desk", "clerk"], {"transfer_to_clerk": SUCCEEDED})
    assert authors(desk.fork().run("again")) == ["clerk"]
    assert "polite" in desk.run("rude", pb.RUN_STATUS_FAILED).run.failure.message
    desk.rewind(before_run_id=stream.run_id)
    assert authors(desk.run("again")) == ["desk"]


def test_what_a_handoff_filters_out_stays_out(talk_to):
    desk = talk_to("desk")
    desk.run(script([call("echo", text="private", seconds=0)]))
    # With its call filtered out, the vault's model makes the call again, which fails.
    stream = desk.run(script([call("transfer_to_vault")]), expect=None)
    assert results(last_prompt(stream)) == []
    later = desk.run("next")
    assert authors(later) == ["vault"]
    assert "echoed private" not in json.dumps(last_prompt(later))


def test_a_handoff_beside_a_gated_call_happens_on_resume(desk, path):
    (interrupt,) = desk.ask(script([call("guarded", path=path, line="a"), call("transfer_to_clerk")]))
    stream = desk.run(resume=[answer(interrupt, YES)])
    assert (authors(stream), len(results(desk.next_prompt())), lines(path)) == (["clerk"], 2, ["a"])


@pytest.mark.parametrize("helper", ["clerk", "streamer", "chained", "conversing"])
@in_each_mode
def test_an_agent_that_is_a_tool_goes_on_from_its_own_approvals(desk, path, helper, streaming):
    steps = (
        [call("note", path=path, line="before")],
        *([call("guarded", path=path, line=line)] for line in "ab"),
    )
    (interrupt,) = desk.ask(script([call(helper, request=script(*steps, [["say", "inner"]]))]))
    if helper == "clerk":
        (interrupt,) = desk.ask("", resume=[answer(interrupt, YES)])
    assert interrupt.tool_call.author == helper
    edit = {**YES, "editedArgs": {"path": path, "line": "edited"}}
    (second,) = desk.ask("", resume=[answer(interrupt, edit)], streaming=streaming)
    stream = desk.run(resume=[answer(second, NO)], streaming=streaming)
    assert (authors(stream), lines(path)) == (["desk"], ["before", "edited"])
    assert results(desk.next_prompt()) == ['"inner"']


def test_an_agent_that_a_tool_runs_cannot_ask_unless_the_tool_answers(desk, path):
    request = script([call("guarded", path=path, line="a")])
    message = failure(desk, script([call("delegate", request=request, approves=False)])).message
    assert ("'guarded' needs approval" in message, lines(path)) == (True, [])
    desk.run(script([call("delegate", request=request, approves=True)]))
    assert lines(path) == ["a"]


# Guardrails


def test_only_an_agent_that_checks_its_replies_gives_whole_messages_by_default(desk):
    modes = {agent.name: agent.default_streaming for agent in desk.api.ListAgents().agents}
    assert {name for name, mode in modes.items() if mode == MESSAGES} == {"desk", "direct_and_guarded"}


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


class TestMcp(McpTests):
    agent = "connected"

    def test_the_model_reads_an_error(self, talk_to):
        stream = talk_to(self.agent).run(script([call("refuse")]))
        assert "no such order" in results(last_prompt(stream))[0]


def test_the_example_hands_off_and_asks(talk_to):
    talk = talk_to("example")
    (interrupt,) = talk.ask("refund order 17")
    assert (interrupt.tool_call.name, interrupt.tool_call.author) == ("refund", "billing")
    assert "Refunded order 17" in talk.run(resume=[answer(interrupt, YES)]).text
