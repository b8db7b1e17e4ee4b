"""The other tests each run on one set-up in CI. This one takes every kind of action to all three."""

import re

import pytest
from playwright.sync_api import expect

from tests.agents.scripted import script
from tests.auth.support import SERVICE
from tests.console.setups import SETUPS
from tests.harness import ROOT

STATIC = ROOT / "server" / "runcontrol_server" / "edges" / "console" / "static"
# It needs workspaces, which test_files.py has.
ELSEWHERE = {"ReadFile"}


@pytest.mark.setups(usual=SETUPS)
def test_every_rpc_of_the_console_works(console, api, session, path):
    page = console.page
    console.visit("inbox")
    console.button("New session").click()
    console.dialog.get_by_label("Agent").select_option("agent")
    console.dialog.get_by_label("Session id").fill(session)
    console.dialog.get_by_label("User").fill(session)
    console.confirm("Create")
    page.locator("input[type=file]").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"}
    )
    console.send("frist")
    console.act("frist", "Edit")
    console.dialog.get_by_label("Message").fill("first")
    console.confirm("Resubmit")
    console.send(script(["gate", path, ["hang"]]))
    console.button("Approve").click()
    console.send("queued")
    expect(page.locator(".tool .badge").last).to_have_text("succeeded")
    console.button("Stop").click()
    console.button("Release queue").click()
    expect(console.texts.last).to_have_text("echo: queued")
    console.act("queued", "Rewind")
    console.confirm("Rewind")
    expect(console.rows.last).to_have_accessible_name(re.compile("queued.*rewound"))
    console.act("queued", "Restore")
    console.confirm("Restore")
    console.button("Rename").click()
    console.dialog.get_by_label("Title").fill("Grand tour")
    console.confirm("Rename")
    console.act("first", "Fork")
    console.confirm("Fork")
    expect(console.texts).to_have_text(["first", "echo: first"])
    console.send(script(["hang"]))
    console.visit("runs", user=session)
    console.button("Stop all…").click()
    console.confirm("Stop all")
    expect(console.notice).to_contain_text("Stopped 1 run")
    console.visit("sessions", user=session, query="queued")
    console.listed.filter(has_text="Grand tour").get_by_role("link").click()
    console.button("Delete session").click()
    console.dialog.get_by_role("textbox").fill("delete")
    console.confirm("Delete")
    expect(console.listed.first).to_be_visible()
    assert len(api.ListSessions(user_id=session).sessions) == 1

    source = "".join(file.read_text() for file in STATIC.glob("*.js"))
    used = {method.name for method in SERVICE.methods if f'"{method.name}"' in source}
    assert used - set(console.calls) == ELSEWHERE
