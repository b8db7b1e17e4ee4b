"""Graphs of other shapes than the conformance kit's: their inputs, pauses, state and settings."""

import json

import httpx
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agui.fronts import body, events_of, user
from tests.conformance.script import script
from tests.conformance.talk import (
    NOT_RUN,
    SUCCEEDED,
    UNKNOWN,
    call,
    has,
    last_prompt,
    lines,
    outcomes,
    reports,
    results,
    said,
    until_all,
    until_text,
)
from tests.harness import NO, YES, answer, decline, refused
from tests.providers import Pause


def by_line(interrupts):
    return sorted(interrupts, key=lambda interrupt: json.loads(interrupt.tool_call.args_json).get("line", ""))


def output(stream):
    return json.loads(stream.run.output_json)


def test_the_example_drafts_asks_and_publishes(talk_to):
    talk = talk_to("example")
    stream = talk.run("cats", pb.RUN_STATUS_INPUT_REQUIRED)
    assert (stream.text, len(stream.of("text_delta")) > 1) == ("Here is a post about cats.", True)
    assert talk.run(resume=[answer(stream.run.interrupts[0], True)]).text == "Published."
    assert talk.state() == {"published": 1}


def test_a_node_asks_twice_and_its_tool_runs_once(talk_to, path):
    talk = talk_to("form")
    (name,) = talk.ask(path)
    assert (name.reason, name.message) == ("input_required", "Name?")
    (age,) = talk.ask("", resume=[answer(name, "Ada")])
    assert json.loads(age.metadata_json) == {"value": {"message": "Age?"}}
    assert refused(talk.start, resume=[answer(age, "old")]).reason == "RESUME_PAYLOAD_INVALID"
    assert talk.run(resume=[answer(age, 36)]).text == "Ada is 36"
    assert len(lines(path)) == sum(len(message.tool_calls) for message in talk.messages()) == 1


@pytest.mark.parametrize("refusal", [lambda asked: answer(asked, "no"), decline], ids=["no", "cancelled"])
def test_parallel_tools_of_one_node_each_get_their_own_answer(talk_to, path, refusal):
    talk = talk_to("by_hand")
    asks = [call("asking", path=path, line=line) for line in "ab"]
    others = call("note", path=path, line="free"), call("echo", text="slow", seconds=0.1)
    first, second = by_line(talk.ask(script([*asks, *others])))
    assert (first.message, second.message, lines(path)) == ("a?", "b?", ["free"])
    stream = talk.run(resume=[refusal(first), answer(second, "yes")])
    assert lines(path) == ["free", "b"]
    assert results(last_prompt(stream))[1:] == ['"wrote b"', '"noted free"', '"echoed slow"']
    talk.next_prompt()


def test_sub_agents_of_one_node_keep_their_own_checkpoints_through_two_approvals(talk_to, path):
    talk = talk_to("by_hand")
    gates = [[call("guarded", path=path, line=line)] for line in "abc"]
    once, twice = script(gates[0], [["say", "one"]]), script(*gates[1:], [["say", "two"]])
    first = by_line(talk.ask(script([call("delegate", request=once), call("delegate", request=twice)])))
    assert [(asked.reason, asked.tool_call.author) for asked in first] == [("tool_call", "clerk")] * 2
    (last,) = talk.ask("", resume=[answer(asked, YES) for asked in first])
    stream = talk.run(resume=[answer(last, YES)])
    assert (results(last_prompt(stream)), sorted(lines(path))) == (['"one"', '"two"'], ["a", "b", "c"])
    talk.next_prompt()


def test_a_subgraph_speaks_once_and_its_approval_can_be_edited(talk_to, path):
    talk = talk_to("nested")
    stream = talk.run(script([["say", "first"], call("guarded", path=path, line="a")]), expect=None)
    (interrupt,) = stream.run.interrupts
    assert [(delta.text, delta.author) for delta in stream.of("text_delta")] == [("first", "clerk")]
    assert refused(talk.start, resume=[answer(interrupt, {**YES, "editedArgs": {}})]).reason
    edit = answer(interrupt, {**YES, "editedArgs": {"path": path, "line": "b"}})
    assert (talk.run(resume=[edit]).text, lines(path)) == ("ok", ["b"])


@pytest.mark.parametrize("graph", ["by_hand", "appended", "nested", "remembering"])
def test_a_cancel_keeps_the_steps_inside_any_kind_of_graph(talk_to, path, graph):
    talk = talk_to(graph)
    echo = call("echo", text="a", seconds=0)
    stream = talk.start(script([["say", "one"], echo], [["say", "two"], echo, call("hang", path=path)]))
    until_all(stream, has("hanging"), lambda seen: len(seen.of("tool_result")) == 2)
    talk.cancel()
    stream = talk.start(script([["say", "half"], ["hang"]]))
    until_text(stream, "half")
    talk.cancel()
    prompt = talk.next_prompt()
    assert said(prompt) == ["one", "two", "half"]
    assert ["echoed a" in result for result in results(prompt)] == [True, True, False]


def test_a_cancel_closes_the_calls_of_a_graph_whose_input_has_no_messages(talk_to, path):
    talk = talk_to("ticket")
    until_all(
        talk.start(data_json=json.dumps({"request": script([call("hang", path=path)])})), has("hanging")
    )
    talk.cancel()
    (result,) = results(last_prompt(talk.run(data_json='{"request": "next"}')))
    assert "may or may not" in result


def test_a_cancel_keeps_the_writes_of_a_parallel_node_that_finished(talk_to):
    talk = talk_to("branches")
    until_all(talk.start("hang"), has("hanging"), lambda seen: seen.text == "fast")
    talk.cancel()
    assert talk.run("again").text == "fast"
    assert talk.state() == {"quick": "!!"}


def test_the_middleware_may_ask_for_each_call_and_limit_the_decisions(talk_to, path):
    talk = talk_to("per_call")
    calls = call("echo", text="?", seconds=0), call("guarded", path=path, line="a")
    question, free, strict = by_line(talk.ask(script([*calls, call("note", path=path, line="b")])))
    edit = {**YES, "editedArgs": {"path": path, "line": "edited"}}
    resume = [answer(question, "blue"), answer(free, edit)]
    assert refused(talk.start, resume=[*resume, answer(strict, edit)]).reason == "RESUME_PAYLOAD_INVALID"
    stream = talk.run(resume=[*resume, answer(strict, {**NO, "reason": "over budget"})])
    assert sorted(result.outcome for result in stream.of("tool_result")) == [SUCCEEDED, SUCCEEDED, NOT_RUN]
    replied, edited, denied = results(talk.next_prompt())
    assert (replied, lines(path)) == ('"blue"', ["edited"])
    assert "guarded edited" in edited and "over budget" in denied


def test_a_breakpoint_is_an_interrupt(talk_to, path):
    talk = talk_to("stepped")
    (interrupt,) = talk.ask(script([call("note", path=path, line="a")]))
    assert (interrupt.reason, lines(path)) == ("langgraph:breakpoint", [])
    assert (talk.run(resume=[answer(interrupt, None)]).text, lines(path)) == ("ok", ["a"])


def test_a_graph_with_a_tools_channel_hands_calls_to_its_caller(talk_to):
    talk, pick = talk_to("front_end"), pb.ClientTool(name="pick")
    first, second = talk.ask(script([call("pick"), call("pick")]), tools=[pick])
    assert first.reason == "runcontrol:client_tool"
    stream = talk.run(resume=[answer(first, "red"), decline(second)], tools=[pick])
    picked, cancelled = results(last_prompt(stream))
    assert (picked, "declined" in cancelled, reports(stream)[0]["tools"]) == ('"red"', True, ["pick"])
    assert reports(talk.run("without"))[0]["tools"] == []


def test_a_graph_without_messages_takes_and_gives_json(talk_to):
    talk = talk_to("tally")
    first = talk.run(data_json='{"number": 1}')
    assert output(first) == talk.state() == {"number": 1, "seen": [1], "large": "x"}
    assert [(event.name, event.value_json) for event in first.of("custom")] == [
        ("langgraph:custom", '{"counting":1}')
    ]
    second = talk.run(data_json='{"number": 2}')
    assert output(second)["seen"] == [1, 2]
    talk.rewind(before_run_id=second.run_id)
    assert output(talk.run(data_json='{"number": 3}'))["seen"] == [1, 3]
    assert "large, number, seen" in talk.run("words", pb.RUN_STATUS_FAILED).run.failure.message


@pytest.mark.parametrize("graph", ["tally", "functional"])
def test_a_graph_without_messages_refuses_what_it_would_not_see(talk_to, graph):
    talk, file = talk_to(graph), pb.File(name="a.txt", media_type="text/plain", data=b"a")
    for text, files in ("and hurry", []), ("", [file]):
        failure = talk.run(text, pb.RUN_STATUS_FAILED, data_json='{"number": 1}', files=files).run.failure
        assert "takes no files, nor text beside data" in failure.message


def test_the_caller_overwrites_a_reducers_channel_and_a_large_one_leaves_the_state(talk_to):
    talk = talk_to("tally")
    talk.run(data_json='{"number": 1}')
    assert len(output(talk.run(data_json='{"number": 20000}', state_json='{"seen": [7]}'))["large"]) == 20000
    assert talk.state() == {"number": 20000, "seen": [7, 20000]}


def test_the_functional_api_resumes_and_remembers(talk_to):
    talk = talk_to("functional")
    totals = [output(talk.run(resume=[answer(*talk.ask("", data_json="5"), 1)])) for _ in range(2)]
    assert totals == [11, 22]


def test_the_context_has_its_defaults_and_the_sessions_user(talk_to):
    assert talk_to("with_context").run("hi", user_id="ada", state_json='{"tone": "x"}').text == "ada calm"


def test_a_context_with_required_fields_comes_from_host(talk_to):
    message = talk_to("needy").run("hi", pb.RUN_STATUS_FAILED).run.failure.message
    assert "tone is required" in message and "host(graph, context=" in message
    assert talk_to("supplied").run("hi", user_id="ada", labels={"tone": "dry"}).text == "ada dry"


def test_a_change_in_place_is_stored_and_a_rewind_takes_it_back(talk_to):
    talk = talk_to("in_place")
    _, second, third = (talk.run("a") for _ in range(3))
    assert (second.text, third.text) == ("a!", "a!!")
    talk.rewind(before_run_id=third.run_id)
    assert talk.run("a").text == "a!!"


def test_messages_without_a_reducer_still_add_up(talk_to):
    talk = talk_to("unreduced")
    assert [talk.run("a").text for _ in range(3)] == ["1", "3", "5"]


def test_a_model_that_streams_in_a_thread_stops_at_its_next_token(talk_to, player):
    talk = talk_to("threaded")
    with player.script([["drip ", Pause(0.01)] * 3000]):
        talk.start("go").until("text_delta")
        assert talk.cancel().run.stop.method in (pb.STOP_METHOD_COOPERATIVE, pb.STOP_METHOD_INTERRUPTED)


def test_the_result_of_a_tool_that_returns_directly_is_the_answer(talk_to):
    talk = talk_to("direct")
    assert talk.run(script([call("echo", text="a", seconds=0)])).text == "echoed a"
    assert said(talk.next_prompt()) == []


def test_settings_fill_the_context_for_one_run(talk_to):
    talk = talk_to("with_context")
    assert talk.run("hi", user_id="ada", settings_json='{"tone": "dry", "other": 1}').text == "ada dry"
    assert talk.run("hi").text == "ada calm"
    assert talk_to("needy").run("hi", user_id="ada", settings_json='{"tone": "dry"}').text == "ada dry"


def test_an_ag_ui_pages_configurable_reaches_the_graph(server, session):
    props = {"config": {"configurable": {"model": "small"}}}
    request = body(session, user("hi"), forwardedProps=props)
    events = events_of(
        httpx.post(f"{server.http}/agui/configured", json=request, trust_env=False, timeout=60)
    )
    assert [event["delta"].split()[0] for event in events if "delta" in event] == ["small"]


def test_data_with_messages_adds_each_of_them(talk_to):
    talk = talk_to("by_hand")
    given = [["user", "one"], {"role": "assistant", "content": "two"}, {"type": "human", "content": "three"}]
    stream = talk.run(data_json=json.dumps({"messages": given}))
    assert stream.text == "ok"
    assert last_prompt(stream) == [["user", "one"], ["assistant", "two"], ["user", "three"]]


def test_data_with_faulty_messages_fails_its_own_run_only(talk_to):
    talk = talk_to("by_hand")
    failure = talk.run(
        "hi", pb.RUN_STATUS_FAILED, data_json='{"messages": [{"role": "king", "content": "?"}]}'
    ).run.failure
    assert "are not messages" in failure.message and "king" in failure.message
    assert talk.next_prompt() == [["user", "next"]]


def test_claudes_thinking_is_left_out_once_the_client_tools_change(talk_to, player):
    talk, pick = talk_to("front_end"), pb.ClientTool(name="pick")
    thinking = script([["think", "hm"], ["say", "yes"]])
    for given in [], [pick], [pick], []:
        talk.run(thinking, tools=given)
    assert [request.raw.count(b'"signature"') for request, _ in player.played] == [0, 0, 1, 0]
    (interrupt,) = talk.ask(script([["think", "hm"], call("pick")]), tools=[pick])
    assert talk.run(resume=[answer(interrupt, "red")]).text == "ok"
    assert (said(talk.next_prompt()), player.refusals) == (["yes"] * 4 + ["ok"], [])


def test_a_blank_reply_of_claudes_leaves_the_session_usable(talk_to):
    talk = talk_to("by_hand")
    talk.run(script([["say", "\n\n"]]))
    assert said(talk.next_prompt()) == []


def test_a_call_that_its_node_gives_up_on_is_closed(talk_to, path):
    stream = talk_to("timed").run(path)
    assert (stream.text, outcomes(stream)) == ("gave up", {"hang": UNKNOWN})


def test_a_setting_cannot_name_the_user_through_an_alias(talk_to):
    assert talk_to("aliased").run("hi", user_id="ada", settings_json='{"userId": "bob"}').text == "ada calm"


def test_a_target_that_takes_the_config_builds_a_graph_for_each_run(talk_to):
    talk = talk_to("per_run")
    texts = [talk.run("hi", settings_json=json.dumps({"greeting": word})).text for word in ("hello", "hej")]
    assert texts == ["hello", "hej"]
