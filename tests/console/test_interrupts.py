"""Approvals and questions."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.agents.scripted import script
from tests.console.setups import token_for
from tests.harness import YES, answer


def test_approvals_are_edited_and_denied_and_each_result_stands_with_its_call(
    console, api, session, tmp_path
):
    approved, denied = tmp_path / "approved", tmp_path / "denied"
    api.run(session, script(["gate", str(approved)], ["gate", str(denied)]))
    console.open(session)
    first, second = console.asks.get_by_role("group").first, console.asks.get_by_role("group").last
    first.get_by_label("Arguments").fill('{"line": 3}')
    console.button("Approve", first).click()
    second.get_by_label("Reason").fill('not "now"')
    console.button("Deny", second).click()
    expect(console.asks.get_by_role("alert")).to_contain_text("cannot take this payload")
    first.get_by_label("Arguments").fill('{"line":"edited","n":9223372036854775809}')
    console.button("Approve", first).click()
    lines = [
        "append approved.*with edited arguments",
        'append{"line": ?"edited", ?"n": ?9223372036854775809}succeeded',
        "append denied.*now",
        'append{"line": ?"original"}not run',
    ]
    for _ in "live", "reloaded":
        resume = console.conversation.get_by_role("article", name="resume")
        expect(resume.locator(".item")).to_have_text([re.compile(line) for line in lines])
        expect(console.asks.or_(console.notice)).to_have_count(0)
        console.page.reload()
    assert (approved.read_text(), denied.exists()) == ("edited\n", False)
    assert any(r"not \"now\"" in message.tool_result.result_json for message in api.messages(session))


def test_questions_stay_beside_their_answers_and_a_secret_is_never_shown(console, api, session):
    secret = ["ask", {"type": "string"}, {"secret": True}]
    api.run(session, script(secret, ["ask", {"type": "boolean"}], ["ask", {"type": "array"}], ["ask"]))
    console.open(session)
    cards = console.page.locator(".interrupt")
    cards.nth(0).locator("input[type=password]").fill("open sesame")
    cards.nth(2).get_by_role("textbox").fill("[9223372036854775809]")
    for index, name in enumerate(["Answer", "No", "Answer", "Decline"]):
        console.button(name, cards.nth(index)).click()
    answers = "answered.*: not stored", "answered.*: false", r"answered.*: \[9223372036854775809]", "declined"
    expect(console.page.locator(".note > div")).to_have_text(
        ["Which?"] * 4 + [re.compile(rf"^Which\? {each}") for each in answers]
    )
    events = api.watch(session, api.session(session).head_run_id)
    events.finish()
    assert json.loads(events.of("custom")[0].value_json) == len('"open sesame"')


def test_an_approval_that_cannot_be_edited_has_no_field_and_stop_declines_it(console, api, session):
    api.run(session, "open", agent="strict")
    console.open(session)
    expect(console.asks).to_contain_text("Arguments of unlock")
    expect(console.asks.locator("textarea")).to_have_count(0)
    console.button("Stop").click()
    expect(console.page.locator(".tool .badge")).to_have_text("not run")
    expect(console.status).to_have_text("idle")


@pytest.mark.setups(usual=["jwt"])
@pytest.mark.parametrize("late", ["StartRun", "Watch"])
def test_an_operator_who_answers_too_late_is_told_who_was_first(
    console, deployment, api, session, path, late
):
    """The page learns of it from the session's events, or from the refusal of its own answer."""
    (interrupt,) = api.run(session, script(["gate", path])).run.interrupts
    other = deployment.api(token=token_for("bob"))
    who = "bob" if deployment.token else "Another client"
    lost = re.compile(f"Your answer was not used. {who} approved .* first")
    release = console.hold("StartRun")
    console.open(session)
    with console.page.expect_request("**/StartRun"):
        console.button("Deny").click()
    if late == "Watch":
        console.hide(True)
    other.run(session, resume=[answer(interrupt, YES)])
    if late == "StartRun":
        expect(console.notice).to_have_text(lost)
    with console.page.expect_response("**/StartRun"):
        release()
    expect(console.notice).to_have_text(lost)
    console.hide(False)
    expect(console.page.locator(".note")).to_contain_text(
        "approved by bob" if deployment.token else "approved"
    )
    expect(console.notice).to_have_text(lost)


@pytest.mark.parametrize("clock", ["right", "slow"])
def test_what_has_expired_can_be_closed(console, api, session, clock):
    api.run(session, script(["ask", {"type": "boolean"}, {"expires": 0.001}]))
    if clock == "slow":
        console.page.add_init_script("const now = Date.now; Date.now = () => now() - 3_600_000")
    console.open(session)
    if clock == "slow":
        console.button("No").click()
    expect(console.asks).to_contain_text("can only be closed")
    expect(console.asks.get_by_role("button")).to_have_text(["Close"])
    console.button("Close").click()
    expect(console.status).to_have_text("idle")
    expect(console.page.locator(".note").last).to_contain_text("declined")
