"""A live ADK call goes on when the provider ends, drops or refuses its connection."""

from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.live.adk.conftest import COMPLETED, MANUAL
from tests.providers import Say, User
from tests.providers.live import Signal


def is_unnoticed(talk):
    return [event.live_changed.state for event in talk.call.events if event.HasField("live_changed")] == [
        pb.LIVE_STATE_OPENED
    ]


def test_a_notice_to_leave_waits_for_the_end_of_the_answer(line):
    with line() as talk:
        first = talk.model
        first.offer_handle()
        talk.ask("Count.")
        first.speak("One, ")
        first.go_away()
        assert talk.answer("two.").status == COMPLETED
        handle = first.offer_handle()
        assert talk.accept().reader.handle == handle
        assert first.closed.wait(30)
        talk.exchange("More.", "Three.")
        assert [text for _, text in talk.said()] == ["Count.", "One, two.", "More.", "Three."]
        assert is_unnoticed(talk)


def test_a_handle_that_has_expired_gives_way_to_the_history(line, stand_in):
    with line() as talk:
        talk.exchange("One?", "One.")
        del stand_in.handles[talk.model.offer_handle()]
        talk.model.close(1011, "Deadline expired before operation could complete.")
        assert talk.history() == [User("One?"), Say("One.")]
        assert [refusal.rule for refusal in stand_in.refusals] == ["unknown_handle"]
        stand_in.refusals.clear()


@pytest.mark.parametrize("code", [1000, 1008, 1011])
def test_the_end_of_an_idle_connection_is_not_noticed(line, code):
    with line() as talk:
        talk.exchange("One?", "One.")
        handle = talk.model.offer_handle()
        talk.model.close(code, "The operation was aborted.")
        assert talk.accept().reader.handle == handle
        assert talk.exchange("Two?", "Two.").status == COMPLETED
        assert is_unnoticed(talk)


def test_a_provider_that_stays_down_fails_the_exchange(line, stand_in):
    with line() as talk:
        talk.ask("Hello.")
        stand_in.failures += [(1011, "You exceeded your current quota.")] * 4
        talk.model.drop()
        failure = talk.call.until("run_ended").failure
        assert (failure.reason, failure.retryable) == ("RATE_LIMITED", True)
        assert talk.history() == [User("Hello."), Say("…")]


def test_an_answer_goes_on_after_a_dropped_connection(line):
    with line() as talk:
        talk.model.offer_handle()
        talk.ask("Count.")
        talk.model.speak("One, ")
        talk.call.until("text_delta")
        talk.model.drop()
        turns = talk.accept().next()
        assert talk.model.reader.handle is None
        assert (turns.entries[:2], turns.complete) == ([User("Count."), Say("One, ")], True)
        assert talk.answer("two.").status == COMPLETED
        assert is_unnoticed(talk)
        assert talk.text_run() == [User("Count."), Say("One, two.")]


def test_speech_that_was_not_yet_heard_is_sent_again(line):
    with line(settings=MANUAL) as talk:
        talk.call.signal("SPEECH_STARTED")
        talk.call.audio(b"ab")
        sent = [talk.model.next(), talk.model.next()]
        talk.model.drop()
        talk.accept()
        talk.call.signal("SPEECH_ENDED")
        assert [talk.model.next() for _ in range(3)] == [*sent, Signal("activityEnd")]


def test_a_tool_outlasts_a_dropped_connection(line, path):
    with line() as talk:
        talk.ask("Begin.")
        talk.model.call("later", path=path)
        talk.call.until("tool_call")
        talk.answer("Begun.")
        talk.model.drop()
        talk.history()
        Path(path).touch()
        assert '{"done": true}' in talk.model.next().entries[0].text


def test_a_refusal_in_an_exchange_fails_only_that(line):
    with line() as talk:
        talk.ask("Hello.")
        talk.model.close(1007, "Request contains an invalid argument: Hello.")
        failure = talk.call.until("run_ended").failure
        assert (failure.code, failure.reason) == ("PROVIDER_ERROR", "REQUEST_REFUSED")
        talk.history()
        assert talk.exchange("Again.", "Yes.").status == COMPLETED


def test_a_provider_that_is_briefly_down_is_waited_for(line, stand_in):
    stand_in.failures += [(1011, "Internal error."), (1013, "Try again later.")]
    with line() as talk:
        assert talk.exchange("Hello?", "Hello.").status == COMPLETED


def test_a_wrong_key_ends_the_call_with_the_cause(line, stand_in):
    stand_in.failures += [(1007, "API key not valid. Please pass a valid API key.")] * 4
    call = line().call
    assert call.refusal().reason == "AGENT_FAILED"
    assert "no valid API key" in call.error.details()
