"""ADK's `run_live` behind LiveRun, on the real google-genai client."""

import base64
import json
import os
from pathlib import Path
from unittest.mock import ANY

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import live_pb2 as live
from tests.harness import Api, new_id
from tests.live.adk.conftest import COMPLETED, FAILED, MANUAL
from tests.providers import Call, Result, Say, Usage, User
from tests.providers.live import Instruction, Media, Signal, Turns

PCM = "audio/pcm;rate=16000"


# Exchanges


def test_only_an_agent_with_a_live_model_can_go_live(line):
    talk = line("text_only")
    assert talk.call.refusal().reason == "CANNOT_GO_LIVE"
    assert "text_only" in talk.call.error.details()
    cannot = {agent.name for agent in talk.api.ListAgents().agents if not agent.can_go_live}
    assert cannot == {"text_only", "looping"}


def test_a_spoken_exchange_is_a_run_and_its_media_is_not_stored(line, adk_server):
    heard, seen, spoken = os.urandom(640), os.urandom(900), os.urandom(960)
    with line() as talk:
        handle = talk.model.offer_handle()
        talk.call.audio(heard)
        talk.call.send(image=live.Media(data=seen, media_type="image/jpeg"))
        assert [talk.model.next(), talk.model.next()] == [Media(PCM, heard), Media("image/jpeg", seen)]
        talk.model.hear("I live in Oslo.")
        call_id = talk.model.call("remember", city="Oslo")
        assert Result(call_id, {"noted": "Oslo"}) in (talk.model.next(), talk.model.next())
        talk.model.speak("Noted.", spoken)
        talk.model.complete(300, 40)
        run = talk.call.until("run_ended")
        assert (run.status, run.usage.input_tokens, run.usage.output_tokens) == (COMPLETED, 300, 40)
        assert [(media.data, media.author) for media in talk.call.media] == [(spoken, "voice")]
        assert talk.api.state(talk.session_id) == {"city": "Oslo"}
        assert Instruction(ANY) in talk.model.received
        assert talk.text_run() == [
            User("I live in Oslo."),
            Call("remember", {"city": "Oslo"}, ANY),
            Result(ANY, {"noted": "Oslo"}),
            Say("Noted."),
        ]
    stored = b"".join(path.read_bytes() for path in Path(adk_server.db).parent.glob("ledger.db*"))
    assert b"I live in Oslo." in stored
    assert handle.encode() not in stored
    for media in heard, seen, spoken:
        forms = media, base64.b64encode(media), base64.urlsafe_b64encode(media)
        assert not any(form[:24] in stored for form in forms)


@pytest.mark.parametrize("agent", ["voice", "older", "masked"])
def test_frames_pass_in_order_both_ways(line, agent):
    frames = [os.urandom(640) for _ in range(20)]
    with line(agent) as talk:
        for frame in frames:
            talk.call.audio(frame)
            talk.model.play(frame)
        assert [talk.model.next() for _ in frames] == [Media(PCM, frame) for frame in frames]
        talk.model.complete()
        talk.call.until("run_ended")
        assert [media.data for media in talk.call.media] == frames


def test_a_call_goes_on_from_a_text_run(line, adk_server, stand_in):
    session_id = new_id()
    with stand_in.text.script([["Hello, Ann."]]):
        Api(adk_server.address).run(session_id, "I am Ann.", agent="voice")
    with line("voice", session_id) as talk:
        assert talk.model.next() == Turns([User("I am Ann."), Say("Hello, Ann.")], complete=False)
        assert talk.exchange("Who am I?", "Ann.").status == COMPLETED


def test_a_transcript_that_comes_late_is_still_the_question(line):
    with line() as talk:
        talk.model.call("recall", query="x")
        talk.model.next()
        talk.model.speak("Nothing ")
        talk.model.hear("What do you know?")
        talk.answer("yet.")
        assert talk.text_run() == [User("What do you know?"), ANY, Result(ANY, ANY), Say("Nothing yet.")]


def test_the_two_turns_of_an_older_model_are_one_exchange(line):
    with line("older") as talk:
        talk.model.hear("I live")
        talk.model.hear(" in Rome.")
        talk.model.call("remember", city="Rome")
        assert talk.model.next() == Result(ANY, {"noted": "Rome"})
        assert talk.answer("Noted.").usage.tool_calls == 1
        talk.call.hang_up()
    assert [text for _, text in talk.said()] == ["I live in Rome.", "Noted."]
    with line("older", talk.session_id) as talk:
        assert talk.model.next().entries == [User("I live in Rome."), ANY, ANY, Say("Noted.")]


def test_the_settings_choose_text_a_voice_and_who_detects_speech(line):
    voice = {"voice_config": {"prebuilt_voice_config": {"voice_name": "Kore"}}}
    settings = {"live": {**MANUAL["live"], "response_modalities": ["TEXT"], "speech_config": voice}}
    with line(settings=settings) as talk:
        assert "Kore" in str(talk.model.reader.generation)
        assert "contextWindowCompression" in talk.model.reader.setup
        for signal in "SPEECH_ENDED", "SPEECH_STARTED", "SPEECH_ENDED":
            talk.call.signal(signal)
        assert [talk.model.next(), talk.model.next()] == [Signal("activityStart"), Signal("activityEnd")]
        talk.model.write("Hm.", thought=True)
        talk.model.write("In ")
        talk.model.write("writing.")
        talk.model.complete()
        talk.call.until("run_ended")
        assert [(message.role, message.text) for message in talk.messages()] == [
            (pb.ROLE_REASONING, "Hm."),
            (pb.ROLE_ASSISTANT, "In writing."),
        ]


@pytest.mark.parametrize("option", [{"save_live_blob": True}, {"response_modalities": 3}])
def test_an_option_that_is_not_offered_is_refused_by_name(line, option):
    call = line(settings={"live": option}).call
    assert call.refusal().reason == "AGENT_FAILED"
    assert next(iter(option)) in call.error.details()


def test_a_recording_is_answered_after_the_caller_has_sent_it_all(line):
    with line() as talk:
        talk.call.audio(b"\0\1")
        talk.call.done_sending()
        assert [talk.model.next(), talk.model.next()] == [Media(PCM, b"\0\1"), Signal("audioStreamEnd")]
        talk.model.hear("Hello.")
        assert talk.answer("Hi.").status == COMPLETED
        talk.call.finish()
        assert talk.model.closed.wait(30)


def test_a_text_model_between_speech_services_can_go_live(line, stand_in):
    talk = line("cascade")
    with talk.call, stand_in.text.script([[Call("remember", {"city": "Oslo"})], ["Noted.", Usage(50, 7)]]):
        talk.call.audio(b"I live in Oslo.")
        run = talk.call.until("run_ended")
        assert (run.status, run.usage.tool_calls, run.usage.output_tokens) == (COMPLETED, 1, 8)
        assert [media.data for media in talk.call.media] == [b"Noted."]
        assert [text for _, text in talk.said()] == ["I live in Oslo.", "Noted."]


# Tools


def test_the_model_and_the_caller_are_told_that_a_tool_failed_or_needs_an_approval(line, path):
    with line() as talk:
        talk.ask("Try.")
        for tool, args, outcome in ("fail", {}, "FAILED"), ("pay", {"path": path}, "NOT_RUN"):
            talk.model.call(tool, **args)
            told, result = talk.model.next().value["error"], talk.call.until("tool_result")
            assert result.outcome == pb.ToolOutcome.Value(f"TOOL_OUTCOME_{outcome}")
        assert "approv" in told and "live call" in told
        assert told in result.result_json
        assert talk.answer("Sorry.").status == COMPLETED
        assert not Path(path).exists()
        assert talk.text_run()[-1] == Say("Sorry.")


def test_a_streaming_tool_sees_the_frames_and_can_write_between_exchanges(line):
    with line() as talk:
        talk.ask("Look.")
        talk.model.call("watch")
        talk.model.next()
        talk.answer("Looking.")
        talk.call.send(image=live.Media(data=b"12345", media_type="image/jpeg"))
        assert talk.api.blob(talk.session_id, talk.call.until("artifact_saved").blob_id) == b"5 bytes"
        assert talk.call.until("text_delta").text == "I have seen a picture."
        assert talk.call.until("run_ended").status == COMPLETED


def test_a_tool_that_does_not_block_reports_in_a_later_exchange(line, path):
    with line() as talk:
        talk.ask("Begin.")
        call_id = talk.model.call("later", path=path)
        talk.call.until("tool_call")
        assert talk.answer("Begun.").status == COMPLETED
        talk.exchange("Anything?", "Not yet.")
        Path(path).touch()
        assert talk.model.next() == Result(call_id, {"done": True})
        talk.model.speak("Done.")
        talk.model.complete()
        assert json.loads(talk.call.until("custom").value_json)["result"] == {"done": True}
        talk.call.until("run_ended")
        assert talk.text_run()[-1] == Say("Done.")


def test_the_caller_gives_the_result_of_a_long_running_tool(line):
    with line() as talk:
        talk.ask("Ask me.")
        call_id = talk.model.call("ask_caller")
        talk.call.until("tool_call")
        response = {"id": call_id, "name": "ask_caller", "response": {"colour": "red"}}
        talk.call.send(
            data_json=json.dumps({"adk": {"content": {"parts": [{"functionResponse": response}]}}})
        )
        assert talk.model.next() == Result(call_id, {"colour": "red"})
        assert json.loads(talk.call.until("tool_result").result_json) == {"colour": "red"}
        talk.answer("Red.")
        assert talk.text_run()[2:] == [Result(ANY, {"colour": "red"}), Say("Red.")]


def test_an_agent_under_a_tool_is_counted_and_not_heard(line, stand_in):
    with line() as talk, stand_in.text.script([["Forty-two."]]):
        talk.ask("Ask the expert.")
        talk.model.call("expert", request="The answer?")
        assert talk.model.next() == Result(ANY, {"result": "Forty-two."})
        assert talk.answer("It is 42.").usage.input_tokens > 100
        assert [text for _, text in talk.said()] == ["Ask the expert.", "It is 42."]


# Teams and callbacks


def test_a_transfer_stays_in_its_exchange_and_outlasts_a_cancel(line):
    with line("team") as talk:
        talk.ask("My bill?")
        talk.model.call("transfer_to_agent", agent_name="billing")
        turns = talk.accept().next()
        assert (turns.entries[0], turns.complete) == (User("My bill?"), True)
        assert talk.answer("Ten euros.").status == COMPLETED
        assert talk.said()[-1] == ("billing", "Ten euros.")
        talk.api.Cancel(session_id=talk.session_id)
        assert talk.history()[-1] == Say("Ten euros.")
        assert '"billing"' in talk.model.reader.system


def test_a_transfer_to_an_agent_that_cannot_go_live_fails_only_the_exchange(line):
    with line("team") as talk:
        talk.ask("Write.")
        talk.model.call("transfer_to_agent", agent_name="writer")
        run = talk.call.until("run_ended")
        assert (run.status, "'writer' cannot go live" in run.failure.message) == (FAILED, True)
        talk.history()
        assert talk.exchange("Hello?", "Hello.").status == COMPLETED


def test_a_sequence_keeps_its_stage_after_a_cancel(line):
    with line("stages") as talk:
        talk.ask("Next.")
        talk.model.call("task_completed")
        talk.accept()
        talk.answer("I am the second.")
        talk.api.Cancel(session_id=talk.session_id)
        assert '"second"' in talk.accept().reader.system


def test_a_workflow_runs_its_nodes_around_a_live_agent(line):
    with line("flow") as talk:
        talk.model.hear("Hello.")
        talk.model.speak("Your name?", b"sound")
        talk.model.complete()
        assert talk.call.until("run_ended").status == COMPLETED
        assert [media.data for media in talk.call.media] == [b"sound"]
        assert talk.api.state(talk.session_id) == {"prepared": True}
        talk.model.hear("Ann.")
        talk.model.call("finish_task", result="Ann")
        talk.call.finish()
        assert [text for _, text in talk.said()] == ["Hello.", "Your name?", "Ann."]


def test_callbacks_keep_state_and_memory(line):
    user = {"user_id": new_id()}
    with line("guarded", **user) as talk:
        talk.exchange("I like herons.", "Good.")
        assert len(talk.api.ListRuns(session_id=talk.session_id).runs) == 1
        assert talk.api.state(talk.session_id) == {"connections": 1}
        talk.call.done_sending()
        talk.call.finish()
    with line("guarded", **user) as talk:
        talk.model.call("recall", query="herons")
        assert talk.model.next().value == {"result": ["I like herons."]}


def test_guardrails_answer_in_the_models_place(line):
    with line("guarded") as talk:
        talk.call.send(text="Something forbidden.")
        assert talk.call.until("run_ended").status == COMPLETED
        talk.ask("Tell me.")
        talk.model.speak("The ")
        talk.model.speak("password is x.")
        assert talk.call.until("run_ended").status == COMPLETED
        assert talk.history()[-2:] == [User("Tell me."), Say("I cannot say.")]
        talk.model.hear("More forbidden things.")
        talk.call.until("run_ended")
        assert talk.history()[-1] == Say("Not that.")
        assert [text for _, text in talk.said()][1::2] == ["Not that.", "I cannot say.", "Not that."]


def test_what_a_plugin_masks_is_never_stored(line):
    with line("masked") as talk:
        talk.model.hear("It is 4242")
        talk.model.hear(" 4242.")
        talk.model.call("remember", city="Oslo")
        talk.model.next()
        talk.model.speak("So 4242")
        talk.answer(" 4242.")
        assert [text for _, text in talk.said()] == ["It is [card].", "So [card]."]
        assert "4242" not in str([event.heard.text + event.text_delta.text for event in talk.call.events])
        assert [
            event.tool_result.result_json for event in talk.call.events if event.HasField("tool_result")
        ] == ['{"noted":"[masked]"}']
        assert len(talk.call.media) == 2
