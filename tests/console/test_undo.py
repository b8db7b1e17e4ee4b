"""Undo actions, in the console."""

import re

import pytest
from playwright.sync_api import expect

from tests.client.support import Bookings


@pytest.fixture
def bookings(tmp_path_factory):
    return Bookings(tmp_path_factory.mktemp("b"))


def fates(*words):
    return [re.compile(f"(succeeded|book){each}$") for each in words]


def test_a_rewind_shows_each_effect_before_during_and_after_and_tries_again(console, api, session, bookings):
    api.run(session, bookings.text("slow plain bad"), agent="booking")
    console.open(session)
    listed, banner = console.dialog.get_by_role("listitem"), console.page.locator(".undoing")
    console.act("plain", "Rewind")
    expect(listed).to_have_text(fates("can be taken back", "not taken back", "can be taken back"))
    console.button("Rewind", console.dialog).click()
    expect(banner).to_contain_text("Taking back book")
    bookings.release("slow")
    failed = "could not be taken backThe airline is down"
    expect(console.notice.get_by_role("listitem")).to_have_text(fates("taken back", "not taken back", failed))
    console.button("Dismiss", console.notice).click()

    expect(banner).to_contain_text("book could not be taken back: The airline is down")
    console.button("Review").click()
    expect(listed).to_have_text(fates("taken back", failed))
    bookings.release("bad")
    console.confirm("Take back")
    expect(banner).to_be_empty()
    console.act("plain", "Restore")
    expect(console.dialog).to_have_accessible_name("This cannot be restored")
    expect(listed).to_have_text(fates("taken back", "taken back"))
    assert bookings.log == "+slow +plain +bad -bad -slow -bad"


def test_an_edit_and_a_rewind_keep_effects_that_can_be_taken_back_later(console, api, session, bookings):
    api.run(session, bookings.text("oslo"), agent="booking")
    console.open(session)
    console.act("oslo", "Edit")
    console.dialog.get_by_label("Message").fill(bookings.text("rome"))
    console.dialog.get_by_label("Keep the effects").check()
    console.confirm("Resubmit")
    expect(console.rows.filter(has_text="rome")).to_have_accessible_name(re.compile("completed"))
    console.act("rome", "Rewind")
    console.dialog.get_by_label("Keep the effects").check()
    console.confirm("Rewind")
    assert bookings.log == "+oslo +rome"
    console.act("oslo", "Effects")
    console.confirm("Take back")
    assert bookings.log == "+oslo +rome -oslo"
