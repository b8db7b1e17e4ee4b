"""What a new connection tells the model of what the caller had sent to the last."""

from tests.live.adk.conftest import MANUAL
from tests.live.agents import PCM
from tests.live.support import wait_for_writes
from tests.providers import User
from tests.providers.live import Media, Turns


def test_text_on_either_side_of_a_cancel_is_stored_once(line):
    with line() as talk:
        talk.ask("One")
        talk.call.send(text="Two")
        talk.api.Cancel(session_id=talk.session_id)
        talk.call.send(text="Three")
        while talk.call.until("run_accepted").text != "Three":
            pass
        assert [text for _, text in talk.said()] == ["One", "Two", "Three"]


def test_speech_that_a_cancel_falls_into_reaches_the_next_model(line):
    with line(settings=MANUAL) as talk:
        talk.call.signal("SPEECH_STARTED")
        talk.call.audio(b"ab")
        start = [talk.model.next(), talk.model.next()]
        talk.api.Cancel(session_id=talk.session_id)
        talk.accept()
        assert [talk.model.next(), talk.model.next()] == start


def test_a_cancelled_spoken_question_is_not_heard_again(line):
    with line() as talk:
        talk.call.audio(b"ab")
        talk.model.next()
        talk.model.hear("Tell me")
        talk.call.until("heard")
        talk.call.audio(b"cd")
        talk.model.next()
        talk.api.Cancel(session_id=talk.session_id)
        talk.call.audio(b"ef")
        talk.history()
        assert talk.model.next() == Media(PCM, b"ef")


def test_the_speech_of_a_barge_in_outlasts_the_tool_that_it_cut_off(line, path):
    with line() as talk:
        talk.call.send(text="Work.")
        assert talk.model.next() == Turns([User("Work.")])
        call_id = talk.model.call("grind", path=path)
        wait_for_writes(path)
        talk.call.audio(b"no")
        talk.model.next()
        talk.model.interrupt(call_id)
        talk.history()
        assert talk.model.next() == Media(PCM, b"no")
