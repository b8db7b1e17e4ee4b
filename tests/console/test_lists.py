"""The lists of runs and sessions, search, the inbox, and stopping many runs."""

import re
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.console.support import enqueue, hanging, said, turns
from tests.harness import YES, answer, eventually, new_id


@pytest.fixture
def user(api):
    """An end user of the test's own, whose runs end with it."""
    user = new_id()
    yield user
    api.CancelRuns(user_id=user, include_waiting=True)


def test_the_list_shows_what_is_running_and_filters_and_stops_it(console, api, session, user):
    page, rows = console.page, console.listed
    running = hanging(api, session, ["spend", 1_000_000, 0, "gpt-4o"], user_id=user, labels={"team": "a=b"})
    api.run(new_id(), script(["fail", True]), user_id=user, labels={"team": "c"})
    api.run(new_id(), "hi", user_id=user, agent="echo")
    console.visit("runs")
    page.get_by_label("User").fill(f" {user} ")
    expect(rows).to_have_text([re.compile(status) for status in ("running", "completed", "failed")])
    expect(rows.first).to_contain_text(re.compile(r"[1-9]\d*s1,000,000\$2\.50"))
    page.get_by_label("Agent").select_option("echo")
    expect(rows).to_have_text([re.compile("completed")])
    page.get_by_label("Agent").select_option("")
    page.get_by_label("Status").select_option("FAILED")
    expect(rows).to_have_text([re.compile("failed")])
    page.get_by_label("Status").select_option("")
    for refused, why in ("team", "name=value"), ("team=a, team=c", "once"), (f"team={'x' * 300}", "256"):
        page.get_by_label("Labels").fill(refused)
        expect(page.get_by_role("alert")).to_contain_text(why)
        expect(page.locator("tr:visible")).to_have_count(0)
    page.get_by_label("Labels").fill(" team = a=b , ")
    page.reload()
    expect(rows).to_have_text([re.compile("running")])
    console.button("Stop").click()
    console.confirm("Stop")
    assert running.finish().status == pb.RUN_STATUS_CANCELLED
    expect(rows).to_have_text([re.compile("cancelled")])
    rows.first.click()
    expect(page.get_by_role("region", name="Session")).to_contain_text(session)


def test_ended_runs_are_listed_latest_first_however_many_are_queued(console, api, session, user):
    slow = hanging(api, f"{session}-slow", user_id=user)
    api.run(f"{session}-quick", "hi", user_id=user)
    api.Cancel(session_id=slow.session_id)
    hanging(api, session, user_id=user)
    enqueue(api, session, *["later"] * 55)
    console.visit("runs", user=user)
    ended = console.page.get_by_role("table", name="Ended").get_by_role("link")
    expect(ended).to_have_text([re.compile("-slow$"), re.compile("-quick$")])
    expect(console.listed).to_have_count(58)


def test_a_stop_from_the_list_shows_the_queue_that_it_holds(console, api, session, user):
    hanging(api, session, user_id=user)
    enqueue(api, session, "next")
    console.visit("runs", user=user)
    console.button("Stop", console.listed.filter(has_text="running")).click()
    console.confirm("Stop")
    expect(console.listed.first).to_contain_text("queue held")
    console.button("Release").click()
    expect(console.listed.first).to_contain_text("completed")
    assert said(api, session)[1] == "next"


def test_back_comes_to_the_same_page_and_place(console, api, user):
    page = console.page
    for number in range(140):
        api.CreateSession(session_id=f"{user}-{number}", agent="agent", user_id=user)
    console.visit("sessions", user=user)
    for first in 89, 39:
        console.button("Next").click()
        expect(console.listed.first).to_contain_text(f"{user}-{first}")
    console.listed.last.get_by_role("link").click()
    expect(console.box).to_be_visible()
    page.go_back()
    expect(page.get_by_text("Page 3")).to_be_visible()
    expect(console.listed.last).to_be_in_viewport()
    console.button("Previous").click()
    expect(console.listed).to_have_count(50)


def test_only_what_still_waits_is_in_the_inbox_and_needs_input(console, api, session, user, path):
    page = console.page
    asked = {
        name: api.run(f"{session}-{name}", script(step), user_id=user).run
        for name, step in {"old": ["gate", path], "done": ["gate", path], "new": ["ask"]}.items()
    }
    api.run(f"{session}-done", resume=[answer(asked["done"].interrupts[0], YES)])
    console.visit("runs", user=user)
    statuses = ["completed", "input required", "asked for input", "input required"]
    expect(console.listed.locator(".badge")).to_have_text(statuses)
    page.get_by_label("Status").select_option("INPUT_REQUIRED")
    expect(console.listed.locator(".id")).to_have_text([f"{session}-new", f"{session}-old"])
    waiting = api.ListInbox().total_count
    page.get_by_role("link", name=f"Inbox {waiting}").click()
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    page.get_by_label("User").fill(user)
    expect(console.listed).to_have_text([re.compile("-oldappend.*original"), re.compile(r"-newWhich\?")])
    expect(page.get_by_text("2 sessions waiting")).to_be_visible()
    console.listed.first.click()
    console.button("Approve").click()
    expect(page.locator("#waiting")).to_have_text(str(waiting - 1))


def test_a_session_is_found_by_its_words_id_or_new_title(console, api, user):
    page, session = console.page, f"shop/{user}/100%25 a%2Fb %"
    api.run(session, "My parcel is late", user_id=user)
    turns(api, session, "It held a Zürich lamp", *["and so on"] * 14)
    api.run(new_id(), "Something else", user_id=user)
    eventually(lambda: api.SearchSessions(query="zurich", user_id=user).matches)
    console.visit("sessions", user=user)
    expect(console.listed.locator("bdi")).to_have_text(["Something else", "My parcel is late"])
    page.get_by_label("Search").fill(f"shop/{user}/100%")
    expect(console.listed.locator(".id")).to_have_text([session])
    page.get_by_label("Search").fill("nowhere")
    expect(page.get_by_text("No session has this id or these words")).to_be_visible()
    page.get_by_label("Search").fill('"zurich ')
    expect(console.listed.locator("mark").first).to_have_text("Zürich")
    console.listed.get_by_role("link").click()
    page.reload()
    expect(console.texts.get_by_text("It held a Zürich lamp", exact=True)).to_be_in_viewport()
    expect(page.get_by_role("region", name="Session").locator(".id")).to_have_text(session)
    for typed, title in ("Lost lamp", "Lost lamp"), ("", "My parcel is late"):
        console.button("Rename").click()
        console.dialog.get_by_label("Title").fill(typed)
        console.confirm("Rename")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)


def test_every_run_of_a_user_is_stopped_after_a_preview(console, api, session, user):
    page = console.page
    bystander = hanging(api, f"{session}-other")
    runaway = hanging(api, session, user_id=user)
    enqueue(api, session, "more")
    api.run(f"{session}-asks", script(["ask"]), user_id=user)
    console.visit("runs")
    console.button("Stop all…").click()
    console.button("Stop all", console.dialog).click()
    expect(console.dialog.get_by_label("Type “all”")).to_be_focused()
    console.confirm("Cancel")
    page.get_by_label("User").fill(user)
    console.button("Stop all…").click()
    expect(console.dialog).to_contain_text(re.compile(f"user {user}.*This stops 2 runs: 1 active, 1 queued"))
    console.dialog.get_by_label("Also decline 1 run").check()
    expect(console.dialog.get_by_role("listitem")).to_have_count(3)
    assert api.session(session).active_run_id
    console.dialog.get_by_label("Reason").fill("runaway")
    console.confirm("Stop all")
    expect(console.notice).to_contain_text("Stopped 3 runs")
    assert runaway.finish().stop.reason == "runaway"
    assert not api.session(f"{session}-asks").open_interrupts
    assert api.Cancel(session_id=bystander.session_id).stopped


@pytest.mark.parametrize("width", [1280, 390])
def test_long_rows_can_be_told_apart_and_stopped(console, api, user, width):
    page, prefix = console.page, f"customer-support/{user}/{'conversation-' * 5}"
    fields = {"user_id": user, "labels": {"deployment": "production-europe-west4-b"}}
    for name in "ab":
        hanging(api, prefix + name, ["spend", 2_000_000_000, 0, "gpt-4o"], run_id=str(uuid4()), **fields)
    api.run(f"{prefix}c", script(["ask"]), **fields)
    page.set_viewport_size({"width": width, "height": 800})
    cut_off = """cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth
        || cell.getBoundingClientRect().right > innerWidth).map(cell => cell.textContent)"""
    for name, rows in ("inbox", 1), ("sessions", 3), ("runs", 3):
        console.visit(name, user=user)
        expect(page.get_by_role("heading", name=name.title())).to_be_visible()
        expect(console.listed).to_have_count(rows)
        assert page.locator("td:visible, html").evaluate_all(cut_off) == []
    expect(console.listed.first).to_contain_text("$5,000.00")
    expect(console.button("Stop").first).to_be_in_viewport(ratio=1)
