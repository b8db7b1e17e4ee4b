"""What a barge-in, a Cancel, a rewind and leaving do to a live ADK agent."""

import json
from pathlib import Path
from unittest.mock import ANY

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import eventually
from tests.live.adk.conftest import CANCELLED, COMPLETED
from tests.live.support import wait_for_writes
from tests.providers import Call, Result, Say, User

PENDING = {"status": "The function is running asynchronously and the results are pending."}


def has_stopped(path, talk):
    """A tool that lived would write during the exchanges that this waits for."""
    size = Path(path).stat().st_size
    for _ in range(5):
        talk.exchange("Still there?", "Yes.")
    return Path(path).stat().st_size == size


# Barge-in


def test_speaking_over_an_answer_ends_it_as_incomplete(line):
    with line("older") as talk:
        talk.model.hear("Count.")
        talk.model.speak("One, two")
        talk.model.hear("No,")
        talk.model.interrupt()
        run = talk.call.until("run_ended")
        assert (run.status, run.usage.output_tokens, talk.call.was_cleared) == (CANCELLED, 5, True)
        talk.model.hear(" stop.")
        assert talk.answer("Fine.").status == COMPLETED
        expected = [("Count.", False), ("One, two", True), ("No, stop.", False), ("Fine.", False)]
        assert [(message.text, message.incomplete) for message in talk.messages()] == expected
        talk.api.Cancel(session_id=talk.session_id)
        assert talk.history() == [User("Count."), Say("One, two"), User("No, stop."), Say("Fine.")]


def test_typing_over_an_answer_drops_the_rest_of_it(line):
    with line() as talk:
        talk.ask("Count.")
        talk.model.speak("One, two", b"kept")
        talk.call.until("text_delta")
        talk.ask("Stop.")
        assert talk.call.until("run_ended").status == CANCELLED
        talk.model.speak(", three", b"late")
        talk.model.interrupt()
        assert talk.answer("Fine.").status == COMPLETED
        assert b"late" not in [media.data for media in talk.call.media]
        assert talk.text_run() == [User("Count."), Say("One, two"), User("Stop."), Say("Fine.")]


def test_a_barge_in_cancels_the_tool_and_keeps_the_connection(line, path):
    with line() as talk:
        talk.ask("Wait.")
        call_id = talk.model.call("wait", path=path)
        wait_for_writes(path)
        talk.model.interrupt(call_id)
        assert talk.call.until("tool_result").outcome == pb.TOOL_OUTCOME_UNKNOWN
        assert talk.call.until("run_ended").status == CANCELLED
        eventually(Path(f"{path}.ended").exists)
        assert talk.exchange("Never mind.", "Fine.").status == COMPLETED


def test_a_barge_in_lets_a_thread_finish_and_tells_the_model(line, path):
    with line() as talk:
        talk.ask("Pay.")
        call_id = talk.model.call("settle", path=path)
        wait_for_writes(path)
        talk.model.interrupt(call_id)
        while not talk.call.was_cleared:
            talk.call.read()
        Path(f"{path}.go").touch()
        assert talk.call.until("tool_result").outcome == pb.TOOL_OUTCOME_SUCCEEDED
        assert talk.call.until("run_ended").status == CANCELLED
        assert "settled" in talk.model.next().entries[0].text
        assert talk.text_run()[2] == Result(ANY, {"settled": True})


def test_a_thread_that_outlasts_a_barge_in_is_stopped(line, path):
    with line() as talk:
        talk.ask("Work.")
        call_id = talk.model.call("grind", path=path)
        wait_for_writes(path)
        talk.model.interrupt(call_id)
        assert talk.call.until("tool_result").outcome == pb.TOOL_OUTCOME_UNKNOWN
        talk.call.until("run_ended")
        talk.history()
        assert has_stopped(path, talk)


# Cancel, rewind and leaving


def test_cancel_stops_the_answer_and_the_call_goes_on(line):
    with line() as talk:
        first = talk.model
        first.offer_handle()
        talk.ask("Count.")
        first.speak("One, two")
        talk.call.until("text_delta")
        talk.api.Cancel(session_id=talk.session_id)
        assert talk.call.until("run_ended").status == CANCELLED
        assert first.closed.wait(30)
        assert talk.history() == [User("Count."), Say("One, two")]
        assert talk.model.reader.handle is None
        talk.exchange("Hello?", "Hello.")
        assert [text for _, text in talk.said()] == ["Count.", "One, two", "Hello?", "Hello."]


def test_a_question_that_was_cancelled_is_not_answered(line):
    with line("older") as talk:
        talk.model.hear("Order a")
        talk.call.until("heard")
        talk.api.Cancel(session_id=talk.session_id)
        assert talk.history() == [User("Order a"), Say("…")]


@pytest.mark.parametrize("tool", ["grind", "wait"])
def test_cancel_stops_a_tool(line, path, tool):
    with line() as talk:
        talk.ask("Work.")
        talk.model.call(tool, path=path)
        wait_for_writes(path)
        talk.api.Cancel(session_id=talk.session_id)
        assert talk.call.until("tool_result").outcome == pb.TOOL_OUTCOME_UNKNOWN
        talk.call.until("run_ended")
        assert talk.history() == [User("Work."), Call(tool, {"path": path}, ANY), Result(ANY, ANY), Say("…")]
        assert has_stopped(path, talk)


def test_a_streaming_tool_outlives_its_exchange_until_a_cancel(line, path):
    with line() as talk:
        talk.ask("Watch the price.")
        call_id = talk.model.call("monitor", path=path)
        assert {str(talk.model.next()), str(talk.model.next())} == {
            str(Result(call_id, PENDING)),
            str(Result(call_id, {"price": 7})),
        }
        assert talk.answer("It is 7.").status == COMPLETED
        updates = [json.loads(event.custom.value_json) for event in talk.call.events if event.custom.name]
        assert updates == [{"tool_call_id": call_id, "name": "monitor", "result": {"price": 7}}]
        size = Path(path).stat().st_size
        eventually(lambda: Path(path).stat().st_size > size)
        talk.api.Cancel(session_id=talk.session_id)
        _, _, result, update, _ = talk.history()
        assert "stopped" in result.value["status"]
        assert '{"price": 7}' in update.text
        assert has_stopped(path, talk)


def test_a_rewind_connects_again_without_the_old_session(line):
    with line() as talk:
        kept = talk.exchange("One?", "One.")
        talk.ask("Two?")
        talk.model.call("remember", city="Bern")
        talk.call.until("tool_result")
        talk.answer("Two.")
        talk.model.offer_handle()
        first = talk.model
        talk.api.Rewind(session_id=talk.session_id, to_run_id=kept.run_id)
        assert talk.history() == [User("One?"), Say("One.")]
        assert first.closed.is_set()
        assert talk.model.reader.handle is None
        assert "Bern" not in talk.model.reader.system
        talk.model.drop()
        assert talk.history() == [User("One?"), Say("One.")]


def test_the_caller_leaving_closes_the_connection_and_stops_the_tools(line, path):
    with line() as talk:
        talk.ask("Work.")
        talk.model.call("wait", path=path)
        wait_for_writes(path)
    assert talk.model.closed.wait(30)
    eventually(Path(f"{path}.ended").exists)


def test_a_limit_stops_the_exchange(line):
    with line(limits={"max_tool_calls": 1}) as talk:
        talk.ask("Work.")
        talk.model.call("recall", query="a")
        talk.model.next()
        talk.model.call("recall", query="b")
        assert talk.call.until("run_ended").stop.cause == pb.STOP_CAUSE_BUDGET
        talk.history()
