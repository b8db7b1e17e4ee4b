"""Pause, Proceed, Retry and Steer, and runs that went on."""

import re
from pathlib import Path

from playwright.sync_api import expect

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script


def double_click(console, name, then):
    """The second click comes once `then` is on the page, where another button may have taken its place."""
    console.button(name).click()
    expect(then).to_be_visible()
    console.page.mouse.down(click_count=2)
    console.page.mouse.up(click_count=2)


def test_a_run_is_paused_and_proceeds_once_for_each_double_click(console, api, session, gate):
    (slow := Path(f"{gate.text}.slow")).touch()
    stream = api.start(session, gate.text, agent="builder", labels={"team": "a"})
    stream.until("tool_call")
    console.open(session)
    double_click(console, "Pause", console.status.get_by_text("pausing"))
    gate.open()
    assert stream.finish().stop.after_step
    expect(console.page.locator(".note")).to_contain_text("after its step")
    console.box.fill("a draft, which the button that comes in its place would send")
    double_click(console, "Proceed", console.button("Pause"))
    slow.unlink()
    expect(console.rows.last).to_have_accessible_name("↳ proceed, completed, head")
    expect(console.button("Proceed")).to_be_hidden()
    console.page.reload()
    expect(console.texts).to_have_text([gate.text, "Building.", "It is live."])
    assert console.called("Cancel", "StartRun") == ["Cancel", "StartRun"] and len(gate.builds) == 1
    assert api.ListRuns(session_id=session).runs[0].labels == {"team": "a"}


def test_a_failed_run_can_be_retried_only_if_its_agent_can_continue(console, api, session, gate):
    api.run(f"{session}-plain", script(["fail"]))
    console.open(f"{session}-plain")
    expect(console.page.locator(".note")).to_contain_text("AGENT_ERROR")
    expect(console.button("Retry")).to_be_hidden()

    stream = api.start(session, gate.text, agent="builder")
    gate.kill_builder()
    assert stream.finish().failure.code == "WORKER_LOST"
    console.open(session)
    console.button("Retry").dblclick()
    expect(console.rows).to_have_count(2)
    assert console.called("Cancel", "StartRun") == ["StartRun"]


def test_steer_sends_the_message_once_the_step_has_finished(console, api, session, gate):
    stream = api.start(session, gate.text, agent="builder")
    stream.until("tool_call")
    console.open(session)
    console.box.fill("use staging")
    console.button("Steer").dblclick()
    expect(console.box).to_have_value("")
    console.box.fill("and hurry")
    console.box.press("Control+Enter")
    expect(console.box).to_have_value("")
    gate.open()
    expect(console.texts).to_have_text(
        [gate.text, "Building.", "use staging", "and hurry", "Noted: and hurry"]
    )
    expect(console.page.locator(".tool .badge")).to_have_text("succeeded")
    expect(console.button("Steer")).to_be_hidden()
    assert stream.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED


def test_a_run_shows_why_it_went_on_and_what_it_did_again(console, api, session, gate):
    (slow := Path(f"{gate.text}.slow")).touch()
    gate.open()
    api.start(session, gate.text, agent="builder", settings_json='{"read_only": true}').until("tool_result")
    console.open(session)
    expect(console.texts.last).to_have_text("It is")
    gate.kill_builder()
    slow.unlink()
    for _ in "live", "reloaded":
        expect(console.texts.last).to_have_text("It is live.")
        expect(console.page.locator(".cut:visible")).to_have_text("cut off and started again")
        expect(console.page.locator(".note")).to_have_text(re.compile("went on.*worker lost"))
        expect(console.page.locator(".tool .label")).to_have_text("read only")
        console.page.reload()
