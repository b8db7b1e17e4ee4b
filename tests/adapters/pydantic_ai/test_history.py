"""What a Pydantic AI agent's later prompts hold."""

import pytest
from pydantic_ai import BinaryContent, ModelRequest, UserPromptPart

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.pydantic_ai.files import leave_out
from runcontrol_server.agent import Blob, File
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
    has,
    last_prompt,
    results,
    said,
    until_all,
)
from tests.harness import answer
from tests.providers import PNG, HttpError, Think

PICK = [pb.ClientTool(name="pick")]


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


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(talk_to, path):
    talk = talk_to("dynamic")
    talk.start(script([call("photo"), call("hang", path=path)])).until("tool_result")
    talk.cancel()
    assert ["file", "image/png", PNG.hex()] in talk.next_prompt()


def test_nothing_of_a_rewound_turn_stays_in_a_summary(talk_to):
    talk = talk_to("compacting")
    _, second, _, fourth = (talk.run(word) for word in "abcd")
    assert said(last_prompt(fourth), "user") == ["a+b+c", "d"]
    talk.rewind(before_run_id=fourth.run_id)
    assert said(talk.next_prompt(), "user") == ["a+b+c", "next"]
    talk.rewind(before_run_id=second.run_id)
    assert said(talk.next_prompt(), "user") == ["a", "next"]


def test_a_first_run_that_never_reached_the_model_does_not_cost_the_system_prompt(talk_to):
    talk = talk_to("counting")
    talk.run("lost", pb.RUN_STATUS_FAILED, state_json='{"items": 5}')
    assert talk.run("hi", state_json='{"items": []}').text == "system-prompt user-prompt user-prompt"


def test_claude_goes_on_after_a_blank_answer_and_blank_text_before_a_call(talk_to):
    talk = talk_to("on_anthropic")
    talk.run(script([["say", "\n\n"], call("echo", text="a", seconds=0)], [["say", "\n\n"]]))
    assert said(talk.next_prompt()) == []


def test_claude_with_thinking_goes_on_when_the_client_tools_change(talk_to):
    talk = talk_to("on_anthropic")
    thought = script([["think", "hm"], ["say", "a"]])
    talk.run(thought)
    talk.run(thought, tools=PICK)
    (interrupt,) = talk.ask(script([["think", "hm"], call("pick")]), tools=PICK)
    talk.run(resume=[answer(interrupt, "red")])
    prompt = talk.next_prompt()
    assert (said(prompt), results(prompt)) == (["a", "a", "ok"], ['"red"'])


@pytest.mark.parametrize("fail", [False, True], ids=["result", "retry"])
def test_a_tools_text_with_half_a_character_can_be_sent(talk_to, fail):
    talk = talk_to("on_chat")
    talk.run(script([call("list_files", fail=fail)]))
    assert "report-?.txt" in results(talk.next_prompt())[0]


def test_a_reply_with_half_a_character_is_stored(talk_to):
    talk = talk_to("garbling")
    assert [talk.run("hi").text, talk.run("again").text] == ["1 ?", "3 ?"]


def test_text_files_are_given_as_text(talk_to, provider):
    talk = talk_to(f"on_{provider}")
    files = [
        pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode("cp1252")),
        pb.File(name="b.json", media_type="application/json", data=b"{}"),
    ]
    talk.run("look", files=files)
    assert said(talk.next_prompt(), "user") == ["look", "a.csv:\nJosé,Köln", "b.json:\n{}", "next"]


@pytest.mark.parametrize("media_type", ["image/png", "application/zip", "audio/flac"])
def test_a_file_that_is_refused_is_left_out_of_later_prompts(talk_to, player, provider, media_type):
    talk = talk_to(f"on_{provider}")
    talk.run("good", files=[pb.File(name="good", media_type="image/png", data=PNG)])
    stream = talk.run("bad", None, files=[pb.File(name="bad", media_type=media_type, data=b"")])
    player.refusals.clear()
    # A model that knows what its provider takes may leave the file out by itself.
    assert stream.run.failure.reason == "REQUEST_REFUSED" or "was not sent" in str(last_prompt(stream))
    for prompt in talk.next_prompt(), talk.next_prompt():
        assert said(prompt, "file") == ["image/png"]
        assert "was left out" in str(prompt) or "was not sent" in str(prompt)


def test_a_text_file_that_is_too_large_is_left_out_of_later_prompts(talk_to, player):
    talk = talk_to("on_chat")
    with player.script([HttpError(413)]):
        talk.run(
            "look", pb.RUN_STATUS_FAILED, files=[pb.File(name="a.csv", media_type="text/csv", data=b"1,2")]
        )
    _, note, _ = said(talk.next_prompt(), "user")
    assert "'a.csv' (text/csv) was left out" in note


def test_a_reply_of_only_reasoning_is_retried_and_leaves_the_session_usable(talk_to, player, provider):
    talk = talk_to(f"on_{provider}")
    with player.script([[Think("hm")], ["done"]]):
        assert talk.run("go").text == "done"
    assert talk.run("next").text == "ok"


def test_a_refused_text_file_is_left_out_of_a_history_that_has_its_bytes():
    prompt = UserPromptPart([BinaryContent(b"a,b", media_type="text/csv")])
    file = File("a.csv", "text/csv", b"a,b", Blob("", "a.csv", "text/csv", 3))
    leave_out([file], [ModelRequest([prompt])], untried=False)
    assert "'a.csv' (text/csv) was left out" in prompt.content[0]
