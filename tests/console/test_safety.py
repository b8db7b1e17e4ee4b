from pathlib import Path

import pytest
from playwright.sync_api import expect

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.harness import new_id

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>&amp;"


def test_markup_stays_text_everywhere(console, api):
    session, page = f"{new_id()}/../?#{MARKUP}", console.page
    steps = [["say", MARKUP], ["tool", MARKUP, MARKUP], ["set", MARKUP, MARKUP], ["save", MARKUP, "x"]]
    text = script(*steps, ["output", MARKUP], ["ask", None, {"reason": MARKUP, "metadata": MARKUP}])
    api.run(session, text, run_id=MARKUP, user_id=MARKUP, labels={"note": MARKUP})
    api.SetTitle(session_id=session, title=MARKUP)
    for name, filters in ("inbox", {}), ("sessions", {"query": "bold"}), ("runs", {}):
        console.visit(name, user=MARKUP, **filters)
        expect(page.get_by_role("heading", name=name.title())).to_be_visible()
        expect(console.listed).to_contain_text(session)
        expect(page.locator("b, img:not(.brand img)")).to_have_count(0)
    expect(console.listed.locator(".label")).to_have_text(f"note={MARKUP}")
    console.listed.get_by_role("link").click()
    expect(console.texts).to_have_text([text, MARKUP])
    page.locator(".tool summary").click()
    console.act("say", "Rewind")
    expect(console.dialog.get_by_role("listitem")).to_contain_text(MARKUP)
    expect(page.locator("b, img:not(.brand img)")).to_have_count(0)
    assert page.title() == f"{MARKUP} · RunControl"


def test_a_calls_arguments_cannot_be_made_to_read_backwards(console, api, session):
    api.run(session, "pay \u202e0001", agent="unruly")
    console.open(session)
    console.page.locator(".tool summary").click()
    for shown in console.page.locator(".tool code.dim"), console.page.locator(".tool .json").first:
        expect(shown).to_contain_text(r"pay \u202e0001")


def test_the_browser_is_told_to_refuse_markup_and_framing(console):
    policy = console.page.goto(console.url).headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    with pytest.raises(Exception, match="TrustedHTML"):
        console.page.evaluate("document.body.innerHTML = '<b>'")
    console.errors.clear()


def test_a_blob_is_saved_and_never_opens_as_a_page(console, api, session):
    data, page = b"<script>document.title = 'ran'</script>" * 100_000, console.page
    api.run(session, "look", files=[pb.File(name="page.html", media_type="text/html", data=data)])
    console.open(session)
    with page.expect_download() as saved:
        page.get_by_role("button", name="page.html").click()
    assert (saved.value.suggested_filename, Path(saved.value.path()).read_bytes()) == ("page.html", data)
    with pytest.raises(Exception, match=r"Download is starting|ERR_ABORTED"):
        page.goto(saved.value.url)
    assert page.title() == "look · RunControl"
