"""Who is signed in, and what they may see and do."""

import time

import pytest
from playwright.sync_api import expect

from tests.agents.scripted import script
from tests.console.setups import token_for
from tests.console.support import enqueue, hanging, said, turns

pytestmark = pytest.mark.setups("jwt")


def expire(console):
    token = token_for("operator", exp=time.time() - 3600)
    console.page.evaluate("token => sessionStorage['runcontrol.token'] = token", token)


def test_a_reader_sees_everything_and_is_offered_no_action(console, api, session, path):
    page = console.page
    api.run(session, script(["gate", path]), user_id=session)
    enqueue(api, session, "queued")
    console.open(session)
    expect(page.locator("#caller")).to_have_text("operatortenant acme")
    console.button("Sign out").click()
    console.sign_in("wrong")
    expect(console.dialog.get_by_role("alert")).to_contain_text("token")
    console.sign_in(f"Bearer {token_for('auditor', scope='openid')} ")
    expect(page.locator("#caller")).to_have_text("auditortenant acmeread-only")
    expect(console.asks).to_contain_text('"line": "original"')
    console.press("Shift+S", "Shift+U", "Shift+R", "e", "r", "f", "n")
    expect(page.locator("main :is(button, input, textarea):visible, dialog")).to_have_count(0)
    console.visit("runs", user=session)
    expect(console.listed).to_have_count(2)
    expect(page.get_by_role("button")).to_have_text(["Keys", "Theme", "Sign out"])
    assert console.called("Cancel", "Rewind") == []


def test_a_renewed_token_keeps_the_page_and_sends_what_waited(console, api, session):
    stream = hanging(api, session)
    console.open(session)
    console.box.fill("a draft")
    expire(console)
    console.page.locator("button.stop").first.dispatch_event("click")
    console.sign_in(token_for("operator", jti="renewed"))
    expect(console.status).to_have_text("idle")
    assert stream.finish().stop.requested_by == "operator"
    expect(console.box).to_have_value("a draft")


def test_another_tenants_token_clears_the_page_and_sends_nothing_that_waited(
    console, deployment, api, session
):
    rival = token_for("operator", tenant="rival")
    theirs = deployment.api("agent", rival)
    turns(api, session, "ours")
    turns(theirs, session, "theirs")
    console.open(session)
    expect(console.texts.first).to_have_text("ours")
    console.box.fill("a secret")
    expire(console)
    console.page.locator(".composer").evaluate("form => form.requestSubmit()")
    console.sign_in(rival)
    expect(console.texts).to_have_text(["theirs", "echo: theirs"])
    expect(console.box).to_have_value("")
    assert (said(api, session), said(theirs, session)) == (["ours"], ["theirs"])


def test_an_end_user_is_not_asked_which_user(console, api, session):
    api.run(session, "mine", user_id=session)
    api.run(f"{session}-other", "not mine", user_id="someone")
    console.visit("sessions")
    console.button("Sign out").click()
    console.sign_in(token_for("app", user_id=session))
    expect(console.listed.locator("bdi")).to_have_text(["mine"])
    expect(console.page.locator("#caller")).to_contain_text(f"user {session}")
    console.button("New session").click()
    expect(console.dialog).to_be_visible()
    expect(console.page.get_by_label("User")).to_have_count(0)
