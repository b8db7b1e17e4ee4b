"""What a caller has sent reaches the agent once, whatever becomes of the agent's connection."""

import os
import signal
from pathlib import Path

import pytest

from runcontrol.v1 import live_pb2 as live
from tests.harness import eventually
from tests.live.agents import script
from tests.live.support import Call


@pytest.fixture
def clerk(api, session, path):
    return lambda **settings: Call(api, session, agent="clerk", settings={"log": path, **settings})


def taken(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def answers(call):
    call.done_sending()
    call.finish()
    return [event.text_delta.text for event in call.events if event.text_delta.text]


def speak(call, words):
    call.signal("SPEECH_STARTED")
    call.audio(words)
    call.signal("SPEECH_ENDED")


@pytest.mark.parametrize("how", ["cancel", "rewind"])
def test_what_the_agent_had_read_ahead_is_answered_after_a_stop(api, session, path, clerk, how):
    with clerk() as call:
        call.send(text="One")
        first = call.until("run_ended")
        call.send(text="Hold on")
        call.send(text=" Two ")
        call.until("text_delta")
        speak(call, b"Three")
        eventually(lambda: "speech_ended" in taken(path))
        if how == "cancel":
            api.Cancel(session_id=session)
        else:
            api.Rewind(session_id=session, before_run_id=first.run_id)
        call.send(text="Four")
        assert answers(call)[2:] == ["Customer: Two", "Three", "Customer: Four"]
    assert max(response.settled_messages for response in call.responses) == 4


def test_speech_that_a_cancel_falls_into_is_heard_whole(api, session, path, clerk):
    with clerk() as call:
        call.signal("SPEECH_STARTED")
        call.audio(b"Good ")
        eventually(lambda: "audio" in taken(path))
        for _ in range(2):
            api.Cancel(session_id=session)
            call.until("live_changed")
        call.audio(b"morning")
        call.signal("SPEECH_ENDED")
        assert answers(call) == ["Good morning"]


def test_a_cancelled_question_is_not_asked_again(api, session, path, clerk):
    with clerk() as call:
        speak(call, b"Never mind. Hold on")
        call.until("text_delta")
        call.audio(b"(noise)")
        call.send(text="Next")
        eventually(lambda: "Next" in taken(path))
        api.Cancel(session_id=session)
        speak(call, b"Last")
        assert answers(call)[1:] == ["Customer: Next", "Last"]


def test_only_a_message_that_was_not_acknowledged_comes_again(api, session, path, clerk):
    with clerk() as call:
        call.send(data_json='"louder"')
        call.send(data_json='"mute"')
        eventually(lambda: len(taken(path)) == 2)
        api.Cancel(session_id=session)
        answers(call)
    assert taken(path) == ['"louder"', '"mute"', '"louder"']


def test_a_message_that_always_crashes_the_agent_ends_the_call(clerk):
    with clerk() as call:
        call.send(data_json='"crash"')
        assert call.refusal().reason == "AGENT_FAILED"


def test_an_agent_that_is_slow_to_connect_gets_the_first_words(clerk):
    with clerk(connecting_seconds=2.2) as call:
        speak(call, b"Hello")
        assert answers(call) == ["Hello"]


def test_a_message_behind_large_frames_arrives_with_nothing_sent_after_it(api, session):
    with Call(api, session) as call:
        os.kill(pid := call.look()["pid"], signal.SIGSTOP)
        try:
            for _ in range(3):
                call.send(image=live.Media(data=bytes(2**20), media_type="image/png"))
            call.send(text=script(["say", "Seen"]))
            # It shares the frames' connection, so they have been sent when it is answered.
            for _ in range(20):
                api.session(session)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert call.until("text_delta").text == "Seen"
