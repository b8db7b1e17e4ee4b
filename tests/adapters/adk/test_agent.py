"""Loading an app, and one agent's state, history, callbacks and plugins."""

import json
import shutil

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.adapters.adk.conftest import TOKENS, result_of, speeches
from tests.conformance.script import script
from tests.conformance.talk import (
    NOT_RUN,
    call,
    custom,
    has,
    last_prompt,
    outcomes,
    reports,
    results,
    said,
    until_all,
)
from tests.harness import NO, ROOT, YES, answer, new_id

# Loading


def test_a_folder_is_served_with_its_app_and_env_file(talk_to):
    talk = talk_to("settings")
    (listed,) = (agent for agent in talk.api.ListAgents().agents if agent.name == "settings")
    assert (listed.framework, listed.description, listed.client_tools) == ("adk", "Reads .env.", True)
    assert result_of(talk, "whoami", {"user_id": "ada"}) == {
        "greeting": "hello from .env",
        "app": "settings",
        "user": "ada",
        "session": talk.session,
    }


def test_a_folder_with_a_yaml_agent_is_served(talk_to):
    assert result_of(talk_to("declared"), "echo", text="a", seconds=0) == {"result": "echoed a"}


def test_an_unknown_memory_service_and_two_folders_with_one_name_stop_start_up(env, tmp_path):
    other = shutil.copytree(ROOT / "examples/adk/refunds", tmp_path / "assistant")
    with pytest.raises(RuntimeError) as refusal:
        Server(ROOT / "examples/adk/assistant", f"other={other}", "--adk-memory", "nonesuch://", env=env)
    assert "--adk-memory: Unsupported memory service URI" in str(refusal.value)
    assert "another module is already named 'assistant'" in str(refusal.value)


def test_the_example_assistant_forgets_a_rewound_turn(talk_to):
    talk = talk_to("assistant")
    talk.run("hello")
    talk.start("research otters").until("tool_call")
    assert [effect.call.name for effect in talk.cancel(rewind=True).rewound.effects] == ["research"]
    assert talk.run("what now?").text == 'Your messages in my prompt: "hello", "what now?"'


def test_the_example_refund_waits_for_approval(talk_to):
    talk = talk_to("refunds")
    edit = {**YES, "editedArgs": {"dollars": 5}}
    assert (
        talk.run(resume=[answer(*talk.ask("refund 20"), edit)]).text == "Refunded $5, which makes $5 in all."
    )
    assert talk.run(resume=[answer(*talk.ask("refund 20"), NO)]).text == "Nothing was refunded."


# State, artifacts and history


def test_state_is_stored_as_json_without_temp_keys(solo):
    stream = solo.run(script([call("set_odd_state")], [["say", "done"]]))
    assert solo.state() == {"none": None, "verdict": {"answer": "a", "score": 1}, "answer": "done"}
    assert len(stream.of("state_changed")) == 2


def test_a_temp_key_from_the_caller_lasts_one_run(solo):
    assert result_of(solo, "recall", {"state_json": '{"temp:a": 1}'}, key="temp:a") == {"result": "found 1"}
    assert result_of(solo, "recall", key="temp:a") == {"result": "found nothing"}


def test_a_finished_tools_state_outlives_its_cancelled_sibling(solo, path):
    stream = solo.start(script([call("remember", key="plan", value="pro"), call("hang", path=path)]))
    until_all(stream, has("hanging"), lambda _: stream.of("tool_result"))
    solo.cancel()
    assert solo.state() == {"plan": "pro"}


def test_artifacts_keep_their_form_versions_and_scope(solo, talk_to):
    user = {"user_id": new_id()}
    assert result_of(solo, "files", user) == {"versions": [0, 1, 2], "same": True, "metadata": {"n": 1}}
    assert result_of(solo, "list_files") == {"result": ["f", "user:shared"]}
    assert result_of(talk_to("solo"), "list_files", user) == {"result": ["user:shared"]}


def test_end_invocation_completes_the_run_without_the_model(solo):
    stream = solo.run("hello", state_json='{"end": true}')
    assert (reports(stream), stream.text) == ([], "")


def test_a_tool_ends_the_run_early(solo):
    assert solo.run(script([call("finish")], [["say", "too late"]])).text == ""
    assert len(results(solo.next_prompt())) == 1


def test_structured_input_reaches_the_model_as_json(solo):
    assert last_prompt(solo.run(data_json='{"city":"Åre"}')) == [["user", '{"city": "Åre"}']]


def test_an_agent_that_changes_old_events_in_memory_does_not_change_later_prompts(solo):
    solo.run(script([call("echo", text="a", seconds=0)], [["say", "kept"]]))
    assert "vandalized" in json.dumps(last_prompt(solo.run(script([call("vandalize")]))))
    assert "vandalized" not in json.dumps(solo.next_prompt())


def test_nothing_of_a_rewound_turn_survives_in_a_summary(talk_to):
    talk = talk_to("compacting")
    talk.run("word1")
    second = talk.run("word2")
    assert (second.run.usage.input_tokens, second.run.usage.output_tokens) == (50, 5)
    assert "summary of word1 word2" in json.dumps(last_prompt(talk.run("word3")))
    talk.rewind(before_run_id=second.run_id)
    assert said(last_prompt(talk.run("word4")), "user") == ["word1", "word4"]
    prompt = json.dumps(talk.next_prompt())
    assert "summary of word1 word4" in prompt and "word2" not in prompt


# Callbacks and plugins


def test_a_model_callback_sees_each_token_before_the_caller_does(talk_to):
    assert talk_to("careful").run(script([["say", "darn "], ["say", "it"]]), **TOKENS).text == "**** it"


def test_the_final_text_replaces_tokens_that_a_callback_let_through(talk_to):
    talk = talk_to("careful")
    assert talk.run(script([["say", "da"], ["say", "rn"]]), **TOKENS).text == "darn"
    assert speeches(talk) == [("careful", "****")]


def test_a_plan_that_was_streamed_as_text_is_not_left_as_an_answer(talk_to):
    talk = talk_to("planner")
    plan = [["say", "/*PLAN"], ["say", "NING*/ Echo."], call("echo", text="a", seconds=0)]
    talk.run(script(plan, [["say", "/*FINAL_ANSWER*/"], ["say", "Done."]]), **TOKENS)
    assert speeches(talk) == [("planner", "Done.")]


def test_the_ledger_has_calls_and_results_as_tool_callbacks_left_them(talk_to):
    talk = talk_to("careful")
    stream = talk.run(script([call("echo", text="private", seconds=0)]))
    assert json.loads(stream.of("tool_call")[0].args_json)["text"] == "PRIVATE"
    assert json.loads(stream.of("tool_result")[0].result_json) == {"result": "redacted"}
    assert outcomes(talk.run(script([call("echo", text="blocked", seconds=0)]))) == {"echo": NOT_RUN}
    assert outcomes(talk.run(script([call("nonesuch", text="a")]))) == {"nonesuch": NOT_RUN}


def test_a_plugin_rewrites_tokens_and_hears_of_a_cancel(talk_to):
    talk = talk_to("plugged")
    stream = talk.start(script([["say", "quiet"], ["hang"]]), **TOKENS)
    stream.until(lambda _: stream.text == "QUIET")
    talk.cancel()
    assert stream.until(custom("after_run")).custom.value_json == "true"


def test_a_message_that_a_plugin_refused_never_reaches_the_model(talk_to):
    talk = talk_to("plugged")
    talk.run("forbidden", pb.RUN_STATUS_FAILED)
    assert last_prompt(talk.run("allowed")) == [["user", "allowed"]]


def test_a_custom_agent_hides_its_sub_agents_tokens_and_gives_an_image(talk_to):
    talk = talk_to("discreet")
    stream = talk.run(script([["say", "private"]]), **TOKENS)
    assert (len(reports(stream)), stream.text) == (1, "public")
    (image,) = stream.of("artifact_saved")
    assert (image.media_type, talk.api.blob(talk.session, image.blob_id)) == ("image/png", b"png")


def test_a_tools_result_is_stored_as_a_plugin_leaves_its_event(talk_to):
    talk = talk_to("plugged")
    assert result_of(talk, "echo", text="secret", seconds=0) == {"result": "masked"}
    refused = result_of(talk, "echo", {"expect": pb.RUN_STATUS_FAILED}, text="refused", seconds=0)
    assert "not passed on" in refused["error"]
