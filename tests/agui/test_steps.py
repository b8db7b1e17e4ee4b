"""Crashes, retries and steering, as the real `@ag-ui/client` sees them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.agui.fronts import Page, body, user
from tests.client.support import Gate
from tests.harness import eventually

pytestmark = pytest.mark.xdist_group("agui")
PROCEED, STEER = {"runcontrol": {"proceed": True}}, {"runcontrol": {"onBusy": "steer"}}


@pytest.fixture
def page(node, server, session):
    return Page(node, f"{server.http}/agui/builder", session)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


def said(page):
    return [
        message["content"] for message in page.messages if message["role"] != "tool" and "content" in message
    ]


def calls(page):
    """Each call's name and outcome. It fails if two share an id."""
    made = [call for message in page.messages for call in message.get("toolCalls", [])]
    results = {message["toolCallId"]: message for message in page.messages if message["role"] == "tool"}
    assert len(made) == len(results) and all(call["function"]["arguments"] == "{}" for call in made)
    return [
        (call["function"]["name"], results[call["id"]]["metadata"]["runcontrol"]["outcome"]) for call in made
    ]


def test_a_stream_carries_on_without_the_message_that_a_crash_cut_off(page, api, gate):
    (slow := Path(f"{gate.text}.slow")).touch()
    gate.open()

    def crash():
        eventually(lambda: api.messages(page.thread)[-1].text == "It is ")
        gate.kill_builder()
        slow.unlink()

    events = page.say(gate.text, at="TOOL_CALL_RESULT", then=crash)
    assert events.custom("runcontrol.continued") == [{"cause": "WORKER_LOST"}]
    assert len(events.custom("runcontrol.withdrawn")) == 1 and events.outcome == {"type": "success"}
    assert said(page) == [gate.text, "Building.", "It is live."] and page.messages == page.reloaded().messages
    assert "MESSAGES_SNAPSHOT" not in page.say("next").types


def test_a_call_that_is_repeated_after_a_crash_is_shown_once(page, gate):
    def crash():
        gate.kill_builder()
        gate.open()

    page.say(gate.text, forwardedProps={"read_only": True}, at="TOOL_CALL_END", then=crash)
    assert calls(page) == [("build", "succeeded"), ("deploy", "succeeded")] and len(gate.builds) == 2


def test_a_turn_proceeds_and_makes_a_call_again_without_sharing_its_id(page, api, gate):
    props = {"read_only": True, "runcontrol": {"onCrash": "fail"}}
    assert page.say(gate.text, forwardedProps=props, at="TOOL_CALL_END", then=gate.kill_builder).error
    assert page.run().outcome == {"type": "success"} and len(gate.builds) == 1  # Loading runs nothing.
    gate.open()
    for _ in "run", "replayed":
        assert page.run(forwardedProps=PROCEED, runId="again").text == "It is live."
        assert calls(page) == [("build", "unknown"), ("build", "succeeded"), ("deploy", "succeeded")]
        assert page.messages == page.reloaded().messages and len(gate.builds) == 2
    assert page.run(forwardedProps=PROCEED).error == "NOTHING_TO_PROCEED"
    assert "MESSAGES_SNAPSHOT" not in page.say("next").types


def test_a_retry_button_that_cuts_back_to_the_message_proceeds(page, gate):
    gate.open()
    assert page.say(gate.text, forwardedProps={"refuse": 503}).error == "PROVIDER_ERROR"
    del page.messages[1:]
    assert page.run(forwardedProps={"refuse": 0}).text == "It is live."
    assert said(page) == [gate.text, "Building.", "It is live."] and len(gate.builds) == 1


@pytest.mark.parametrize("ending", ["stopped", "in doubt"])
def test_only_the_key_proceeds_after_a_stop_or_with_a_call_in_doubt(page, api, gate, ending):
    def stop():
        api.Cancel(session_id=page.thread)

    page.say(gate.text, at="TOOL_CALL_END", then=stop if ending == "stopped" else gate.kill_builder)
    del page.messages[1:]
    page.run()
    assert calls(page) == [("build", "unknown")] and len(api.ListRuns(session_id=page.thread).runs) == 1
    page.run(forwardedProps=PROCEED)
    assert api.ListRuns(session_id=page.thread).runs[0].proceeds


def test_a_steering_page_gets_the_end_of_the_step_before_its_own_run(page, api, gate):
    first = api.start(page.thread, gate.text, agent="builder", message_id="first")
    first.until("tool_call")
    page.messages.append(user(gate.text, "first"))
    events = page.say("use staging", forwardedProps=STEER, at="RUN_STARTED", then=gate.open)
    assert first.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    before = events[: events.types.index("TEXT_MESSAGE_START")]
    shown = [event for event in before if event["type"] == "MESSAGES_SNAPSHOT"][-1]["messages"]
    assert [message["role"] for message in shown] == ["user", "assistant", "assistant", "tool", "user"]
    assert said(page) == [gate.text, "Building.", "use staging", "Noted: use staging"]
    assert page.messages == page.reloaded().messages


def test_a_burst_of_steering_messages_runs_each_once(post, api, session, gate):
    api.start(session, gate.text, agent="builder", message_id="first").until("tool_call")
    messages, answers = [user(gate.text, "first")], []
    with ThreadPoolExecutor() as pool:
        for text in "use staging", "and hurry":
            messages.append(user(text))
            answers.append(pool.submit(post, *messages, agent="builder", forwardedProps=STEER))
            eventually(lambda: len(api.session(session).queued_run_ids) == len(answers))
        gate.open()
    assert [answer.result().outcome["type"] for answer in answers] == ["cancelled", "success"]
    users = [message.text for message in api.messages(session) if message.role == pb.ROLE_USER]
    assert users == [gate.text, "use staging", "and hurry"]


def test_steering_does_not_decline_open_interrupts(post):
    post(user(script(["ask"])))
    assert post(user("next"), forwardedProps=STEER).error == "RESUME_REQUIRED"


@pytest.mark.parametrize("options", [{"proceed": True}, {"proceed": "yes"}, {"onBusy": "x"}, {"onCrash": 1}])
def test_a_bad_option_or_proceed_with_a_message_is_refused(http, session, options):
    response = http.post(
        "/agui/builder", json=body(session, user("hi"), forwardedProps={"runcontrol": options})
    )
    assert response.status_code == 400 and next(iter(options)) in response.json()["message"]
