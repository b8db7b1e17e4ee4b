"""A click acts once, and only on what the operator has seen."""

import re

import pytest
from playwright.sync_api import expect

from tests.agents.scripted import script
from tests.console.support import enqueue, hanging, said, turns
from tests.harness import NO, answer, new_id

# However slow the machine is, the half second for which a button rests then lasts until `endRests`.
HOLD_RESTS = """() => {
    const [later, held] = [setTimeout, []];
    window.setTimeout = (work, delay) => (delay === 500 ? void held.push(work) : later(work, delay));
    window.endRests = () => {
        window.setTimeout = later;
        for (const work of held) work();
    };
}"""


class Pointer:
    """A mouse that stays on one spot, and whose clicks all come within a moment until it has waited."""

    def __init__(self, console, button):
        self.page = console.page
        button.hover()
        expect(button).to_be_enabled()
        self.page.evaluate(HOLD_RESTS)

    def click(self):
        self.page.mouse.down()
        self.page.mouse.up()

    def expect_on(self, button):
        expect(button.and_(self.page.locator(":hover"))).to_have_count(1)

    def wait(self):
        self.page.evaluate("endRests()")


@pytest.mark.parametrize("first", ["operator", "another"])
def test_an_approval_that_has_just_come_under_the_pointer_takes_no_click(
    console, api, session, tmp_path, first
):
    small, large = tmp_path / "20", tmp_path / "9000"
    (interrupt,) = api.run(session, script(["gate", str(small)])).run.interrupts
    enqueue(api, session, script(["gate", str(large)]))
    console.open(session)
    pointer = Pointer(console, console.button("Approve"))
    if first == "operator":
        pointer.click()
    else:
        api.run(session, resume=[answer(interrupt, NO)])
    expect(console.rows.last).to_have_accessible_name(re.compile("input required, head"))
    pointer.expect_on(console.button("Approve"))
    pointer.click()
    pointer.wait()
    console.button("Deny").click()
    expect(console.conversation.locator(".tool .badge").last).to_have_text("not run")
    assert (small.exists(), large.exists()) == (first == "operator", False)


def test_a_button_that_slides_under_the_pointer_takes_no_click(console, api, session):
    hanging(api, session)
    enqueue(api, session, "a", "b", "c")
    console.open(session)
    runs = console.conversation.get_by_role("article")
    expect(console.texts.last).to_have_text("c")
    pointer = Pointer(console, console.button("Remove", runs.nth(1)))
    pointer.click()
    expect(runs).to_have_count(3)
    pointer.expect_on(console.button("Remove", runs.nth(1)))
    pointer.click()
    pointer.wait()
    console.button("Remove", runs.last).click()
    expect(console.texts.last).to_have_text("b")
    assert console.called("Cancel") == ["Cancel"] * 2
    api.DeleteSession(session_id=session)


def test_a_slow_action_is_not_begun_again_by_click_or_key(console, api, session):
    turns(api, session, "one")
    hanging(api, session, ["tool", "charge_card"])
    console.open(session)
    release = console.hold("Cancel")
    console.button("Stop and undo").dblclick()
    console.button("Stop and undo").click()
    console.press("Shift+U")
    release()
    expect(console.notice).to_contain_text("charge_card")
    assert console.called("Cancel") == ["Cancel"]

    release = console.hold("Rewind")
    console.act("one", "Edit")
    console.press("e", "r")
    release()
    console.dialog.get_by_role("button", name="Cancel").click()
    console.page.wait_for_function("() => !document.querySelector('dialog')")
    expect(console.notice).to_contain_text("charge_card")


def test_a_key_that_is_held_does_not_confirm_the_dialog_that_it_opened(console, api, session):
    user = new_id()
    stream = hanging(api, session, user_id=user)
    console.visit("runs", user=user)
    console.button("Stop").focus()
    console.page.keyboard.down("Enter")
    expect(console.dialog).to_contain_text(session)
    console.page.keyboard.down("Enter")
    console.page.keyboard.up("Enter")
    console.confirm("Cancel")
    assert console.called("Cancel") == []
    stream.call.cancel()


def test_a_dialog_names_its_session_and_ends_with_its_page(console, api, session):
    other, page = f"{session}-b", console.page
    turns(api, session, "first")
    turns(api, other, "second")
    console.open(session)
    console.visit("session", id=other)
    expect(console.texts.first).to_have_text("second")
    for name in "Edit", "Rewind", "Fork", "Rename", "Delete session":
        console.button(name).click()
        expect(console.dialog.locator(".subject")).to_have_text(f"second{other}")
        page.go_back()
        expect(console.texts.first).to_have_text("first")
        expect(console.dialog).to_have_count(0)
        page.go_forward()
        expect(console.texts.first).to_have_text("second")
    # A preview that is still on its way opens nothing on the next page.
    console.hold("Rewind")
    with page.expect_request("**/Rewind"):
        console.button("Rewind").click()
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/Rewind")):
        page.go_back()
    expect(console.texts.first).to_have_text("first")
    expect(console.dialog.or_(console.notice)).to_have_count(0)
    assert said(api, other) == ["second"]
