"""What is particular to Pydantic AI. The conformance suite has the rest."""

import json
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.pydantic_ai.state import Deps
from runcontrol_server.agent import AgentError
from runcontrol_server.testing import Server
from tests.adapters.mcp_sharing import check_survives_a_cancel
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    Talk,
    call,
    has,
    last_prompt,
    lines,
    outcomes,
    results,
    said,
    until_all,
)
from tests.harness import ROOT, YES, Api, answer

AGENTS = Path(__file__).with_name("pydantic_ai_agents.py")
NAMES = "unstreamed dynamic validated guarded compacting shop counting supplied with_mcp screened finishing"
ENV = {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}


@pytest.fixture(scope="module")
def talk_to():
    example = f"example={ROOT}/examples/pydantic_ai_agent.py:agent"
    with Server(*(f"{AGENTS}:{name}" for name in NAMES.split()), example, env=ENV) as server:
        yield lambda agent: Talk(Api(server.address, agent))


def test_the_example_sends_once_approved(talk_to):
    talk = talk_to("example")
    assert talk.run(resume=[answer(*talk.ask("hello"), YES)]).text == "The tool said: Sent 5 characters. "


def test_a_wrapped_agent_with_an_output_validator_can_pause(talk_to, path):
    talk = talk_to("validated")
    stream = talk.run(resume=[answer(*talk.ask(script([call("guarded", path=path, line="a")])), YES)])
    assert (stream.text, stream.run.output_json, lines(path)) == ("ok", '"OK"', ["a"])


def test_a_tool_asks_for_approval_itself_and_emits_an_event(talk_to, path):
    talk = talk_to("dynamic")
    (interrupt,) = talk.ask(script([call("pay", path=path, amount=1), call("pay", path=path, amount=99)]))
    assert (json.loads(interrupt.metadata_json), lines(path)) == ({"why": "large"}, ["1"])
    stream = talk.run(resume=[answer(interrupt, YES)])
    assert [it.value_json for it in stream.of("custom") if it.name == "progress"] == ['{"done":99}']
    assert (results(talk.next_prompt()), lines(path)) == (['"noted 1"', '"noted 99"'], ["1", "99"])


def test_the_caller_gives_the_result_of_a_deferred_call(talk_to):
    talk = talk_to("dynamic")
    talk.run(resume=[answer(*talk.ask(script([call("later")])), "at last")])
    assert results(talk.next_prompt()) == ['"at last"']


def test_a_resume_need_not_repeat_the_client_tools(talk_to):
    talk = talk_to("dynamic")
    (interrupt,) = talk.ask(script([call("pick")]), tools=[pb.ClientTool(name="pick")])
    assert results(last_prompt(talk.run(resume=[answer(interrupt, "red")]))) == ['"red"']


def test_a_client_tool_cannot_take_the_name_of_the_agents_own(talk_to):
    stream = talk_to("dynamic").run("hi", pb.RUN_STATUS_FAILED, tools=[pb.ClientTool(name="pay")])
    assert stream.run.failure.message == "The client tool 'pay' has the name of another tool"


def test_a_retry_is_a_failed_call_that_the_model_reads(talk_to):
    stream = talk_to("dynamic").run(script([call("picky")]))
    assert outcomes(stream) == {"picky": FAILED}
    assert "Try another way." in stream.of("tool_result")[0].result_json
    assert "Try another way." in results(last_prompt(stream))[0]


def test_a_model_that_cannot_stream_answers_whole(talk_to):
    stream = talk_to("unstreamed").run("hi", data_json='{"a": 1}')
    assert (stream.text, stream.run.output_json) == ("system-prompt user-prompt", "")


def test_a_sub_agent_speaks_under_its_own_name(talk_to):
    stream = talk_to("dynamic").run(script([call("delegate", request="hi")]))
    assert [it.author for it in stream.of("text_delta")] == ["unstreamed", "dynamic"]


def test_a_guardrails_text_replaces_what_was_streamed(talk_to):
    talk = talk_to("guarded")
    talk.run(script([["say", "a secret"]]))
    assert [talk.messages()[1].text] == said(talk.next_prompt()) == ["[removed]"]


@pytest.mark.parametrize("guard", ["capability", "validator"])
def test_an_answer_that_a_guard_raises_at_is_withdrawn(talk_to, guard):
    talk = talk_to("guarded")
    step = [["say", "looking"], call("echo", text="a", seconds=0)]
    talk.run(script(step, [["say", f"refused by a {guard}"]]), pb.RUN_STATUS_FAILED)
    assert [it.text for it in talk.messages() if it.role == pb.ROLE_ASSISTANT and it.text] == ["looking"]
    prompt = talk.next_prompt()
    assert (said(prompt), results(prompt)) == (["looking"], ['"echoed a"'])


def test_an_answer_that_is_stopped_in_its_validator_is_kept_once(talk_to):
    talk = talk_to("guarded")
    until_all(talk.start(script([["say", "hang"]])), has("hanging"))
    talk.cancel()
    assert said(talk.next_prompt()) == ["hang"]


def test_a_message_that_a_guard_did_not_pass_never_reaches_the_model(talk_to):
    talk = talk_to("screened")
    talk.run("raise", pb.RUN_STATUS_FAILED)
    until_all(talk.start("hang"), has("hanging"))
    talk.cancel()
    assert talk.next_prompt() == [["user", "next"]]


def test_a_capability_answers_in_the_agents_place_and_the_history_stays(talk_to):
    talk = talk_to("screened")
    talk.run("first")
    assert talk.run("answer").text == "No."
    assert said(talk.next_prompt(), "user") == ["first", "next"]


def test_an_output_function_is_a_call(talk_to, path):
    talk = talk_to("finishing")
    stream = talk.run(script([call("final_result_picky")], [call("final_result_note", path=path, line="a")]))
    assert (outcomes(stream)["final_result_picky"], stream.run.output_json) == (FAILED, '"noted a"')
    until_all(talk.start(script([call("final_result_hang", path=path)])), has("hanging"))
    talk.cancel()
    assert "may or may not" in results(talk.next_prompt())[-1]
    assert len(talk.rewind(before_run_id=stream.run_id).effects) == 3


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(talk_to, path):
    talk = talk_to("dynamic")
    talk.start(script([call("photo"), call("hang", path=path)])).until("tool_result")
    talk.cancel()
    assert "image/png" not in results(talk.next_prompt())[0]


def test_nothing_of_a_rewound_turn_stays_in_a_summary(talk_to):
    talk = talk_to("compacting")
    _, second, _, fourth = (talk.run(word) for word in "abcd")
    assert said(last_prompt(fourth), "user") == ["a+b+c", "d"]
    talk.rewind(before_run_id=fourth.run_id)
    assert said(talk.next_prompt(), "user") == ["a+b+c", "next"]
    talk.rewind(before_run_id=second.run_id)
    assert said(talk.next_prompt(), "user") == ["a", "next"]


def test_typed_state_is_checked_and_other_keys_stay(talk_to):
    talk = talk_to("shop")
    talk.run(script([call("add", item="b")]), state_json='{"items": ["a"], "other": 1}')
    assert talk.state() == {"items": ["a", "b"], "other": 1}
    assert "items" in talk.run("hi", pb.RUN_STATUS_FAILED, state_json='{"items": 5}').run.failure.message


def test_a_first_run_that_never_reached_the_model_does_not_cost_the_system_prompt(talk_to):
    talk = talk_to("counting")
    talk.run("lost", pb.RUN_STATUS_FAILED, state_json='{"items": 5}')
    assert talk.run("hi", state_json='{"items": []}').text == "system-prompt user-prompt user-prompt"


def test_host_supplies_deps_and_options(talk_to):
    talk = talk_to("supplied")
    assert results(last_prompt(talk.run(script([call("whoami")]), user_id="ada"))) == ['"ada"']
    failed = talk.run(script([call("whoami")], [call("whoami")]), pb.RUN_STATUS_FAILED)
    assert "request_limit of 2" in failed.run.failure.message


def test_an_agent_whose_deps_cannot_be_built_is_refused_at_the_start():
    with pytest.raises(AgentError, match=r"needs deps of type str.*host\(agent, deps="):
        Deps(str)


def test_an_mcp_server_survives_the_cancel_of_the_run_that_started_it(talk_to):
    check_survives_a_cancel(talk_to("with_mcp"), talk_to("with_mcp"))
