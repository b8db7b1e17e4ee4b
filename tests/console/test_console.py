import re

import pytest
from playwright.sync_api import expect

from tests.agents.scripted import script
from tests.console.support import DETACHED, said, turns


def expect_ledger(console, *rows):
    """Each row is its depth in the tree and its spoken name."""
    expect(console.rows).to_have_count(len(rows))
    for index, (level, name) in enumerate(rows):
        expect(console.rows.nth(index)).to_have_accessible_name(name)
        expect(console.rows.nth(index)).to_have_attribute("aria-level", str(level))


def test_a_run_streams_live_and_survives_a_reload(console, api, session, tmp_path):
    first, second, page = tmp_path / "first", tmp_path / "second", console.page
    api.CreateSession(session_id=session, agent="agent")
    console.open(session)
    steps = [["think", "hmm"], ["say", "one "], ["wait_for", str(first)], ["say", "two"]]
    steps += [["tool", "look", {"n": 2**63 + 1}, ["emit", "progress", 0.5], ["wait_for", str(second)]]]
    console.send(script(*steps, ["set", "big", 2**63 + 1], ["save", "notes.txt", "x"]))
    expect(console.texts.last).to_have_text("one")
    page.reload()
    expect(console.texts.last).to_have_text("one")
    first.touch()
    expect(console.texts.last).to_have_text("one two")
    expect(page.locator(".reasoning .text")).to_have_text("hmm")
    expect(page.locator(".tool .badge")).to_have_text("running")
    expect(page.locator(".note")).to_contain_text("progress 0.5")
    page.locator(".tool summary").click()
    second.touch()
    expect(page.locator(".tool")).to_contain_text('"n": 9223372036854775809')
    expect(page.get_by_role("region", name="State")).to_contain_text('"big": 9223372036854775809')
    expect(page.get_by_role("region", name="Artifacts")).to_contain_text("notes.txt")
    expect(console.rows).to_have_accessible_name(re.compile("completed, head$"))


def test_opening_a_session_in_mid_stream_misses_and_repeats_nothing(console, api, session):
    stream = api.start(session, script(["say", "0123456789\n", 1_000_000, 0.001]))
    stream.until("text_delta")
    console.open(session)
    expect(console.texts.last.locator("div").nth(1)).to_contain_text("0123456789")
    console.button("Stop").click()
    stream.finish()
    expect(console.page.get_by_text("cut off").last).to_be_visible()
    assert console.texts.last.text_content() == stream.text


def test_stop_and_undo_takes_the_turn_back_and_reports_its_tools(console, api, session):
    turns(api, session, "kept")
    console.open(session)
    console.send(script(["tool", "charge_card"], ["say", "paid"], ["hang"]))
    expect(console.texts.last).to_have_text("paid")
    console.button("Stop and undo").click()
    expect(console.notice).to_contain_text("charge_card")
    expect(console.texts).to_have_text(["kept", "echo: kept"])
    expect_ledger(console, (1, "kept, completed, head"), (2, re.compile("cancelled, rewound$")))


def test_a_stop_holds_the_queue_until_it_is_released(console, api, session):
    api.start(session, script(["hang"]), **DETACHED).until("run_started")
    console.open(session)
    console.send("unwanted")
    console.send("next")
    console.act("unwanted", "Remove")
    expect(console.rows).to_have_count(2)
    console.button("Stop").click()
    expect(console.status).to_have_text("queue held")
    console.button("Release queue").click()
    expect(console.texts.last).to_have_text("echo: next")
    assert said(api, session)[1:] == ["next"]


def test_rewind_previews_its_effects_and_restore_undoes_it(console, api, session):
    turns(api, session, "one", script(["tool", "send_email"], ["set", "sent", True]), "three")
    console.open(session)
    state = console.page.get_by_role("region", name="State")
    console.act("send_email", "Rewind")
    expect(console.dialog).to_contain_text("This undoes 2 runs")
    expect(console.dialog.get_by_role("listitem")).to_have_text(re.compile("send_email.*succeeded"))
    assert len(said(api, session)) == 3
    console.confirm("Rewind")
    expect(console.texts).to_have_text(["one", "echo: one"])
    expect(state).to_contain_text("Empty")
    console.act("three", "Restore")
    expect(console.texts.last).to_have_text("echo: three")
    console.confirm("Restore")
    expect(state).to_contain_text('"sent": true')
    assert said(api, session)[2] == "three"


def test_the_tree_nests_each_rewound_branch_under_its_parent(console, api, session):
    (false_start,) = turns(api, session, "false start")
    api.Rewind(session_id=session, before_run_id=false_start)
    _, b, c = turns(api, session, "a", "b", "c")
    api.run(session, "c2", replace_run_id=c)
    api.run(session, "b2", replace_run_id=b)
    console.open(session)
    expect_ledger(
        console,
        (2, "false start, completed, rewound"),
        (1, "a, completed"),
        (2, "b, completed, rewound"),
        (3, "c, completed, rewound"),
        (2, "c2, completed, rewound"),
        (1, "b2, completed, head"),
    )
    asked = console.page.locator(".user .text")
    console.rows.nth(3).click()
    expect(asked).to_have_text(["a", "b", "c"])
    console.page.reload()
    expect(asked).to_have_text(["a", "b", "c"])
    console.button("Back to the conversation").click()
    expect(asked).to_have_text(["a", "b2"])


def test_edit_and_resubmit_keeps_the_attached_file(console, api, session):
    api.CreateSession(session_id=session, agent="agent")
    console.open(session)
    file = {"name": "all.bin", "mimeType": "image/png", "buffer": bytes(range(256))}
    console.page.locator("input[type=file]").set_input_files(file)
    console.send("frist")
    console.act("frist", "Edit")
    expect(console.dialog.get_by_label("Message")).to_have_value("frist")
    console.dialog.get_by_label("Message").fill("first")
    console.confirm("Resubmit")
    expect(console.texts).to_have_text(["first", "echo: first"])
    (blob,) = api.messages(session)[0].files
    assert (blob.name, blob.media_type, api.blob(session, blob.blob_id)) == tuple(file.values())


def test_the_tab_forgets_the_title_of_a_deleted_session(console, api, session):
    turns(api, session, "private")
    console.open(session)
    expect(console.page).to_have_title("private · RunControl")
    api.DeleteSession(session_id=session)
    expect(console.page).to_have_title(f"{session} · RunControl")


def test_a_fork_opens_and_can_be_deleted_on_its_own(console, api, session):
    turns(api, session, "one", "two")
    console.open(session)
    console.act("one", "Fork")
    console.dialog.get_by_label("New session id").fill(session)
    console.button("Fork", console.dialog).click()
    expect(console.dialog.get_by_role("alert")).to_contain_text("already is a session")
    console.dialog.get_by_label("New session id").fill(f"{session}-fork")
    console.confirm("Fork")
    expect(console.texts).to_have_text(["one", "echo: one"])
    console.button("Delete session").click()
    console.dialog.get_by_role("textbox").fill("delete")
    console.confirm("Delete")
    console.visit("session", id=f"{session}-fork")
    expect(console.page.get_by_role("alert")).to_contain_text("There is no session")
    assert said(api, session) == ["one", "two"]


def test_a_withdrawn_message_disappears_and_a_providers_error_is_explained(console, api, session, tmp_path):
    steps = ["say", "a draft"], ["wait_for", str(tmp_path / "go")], ["withdraw"], ["refused", 401]
    stream = api.start(session, script(*steps), agent="drafting")
    stream.until("text_delta")
    console.open(session)
    expect(console.page.locator(".item.assistant")).to_contain_text("a draft")
    (tmp_path / "go").touch()
    expect(console.page.locator(".note .problem")).to_contain_text(
        re.compile("retry will not help.*HTTP 401")
    )
    expect(console.page.locator(".item.assistant")).to_have_count(0)


def test_the_keyboard_is_enough(console, api, session):
    page, keyboard = console.page, console.page.keyboard

    def in_dialog(*keys):
        expect(console.dialog).to_be_visible()
        console.press(*keys)
        expect(console.dialog).to_have_count(0)

    console.visit("runs")
    expect(console.button("New session")).to_be_visible()
    console.press("n")
    in_dialog("Tab", *session, "Enter")
    expect(console.box).to_be_visible()
    console.press("m", *"one", "Enter")
    expect(console.texts).to_have_text(["one", "echo: one"])
    expect(console.box).to_have_value("")
    keyboard.insert_text(script(["hang"]))
    console.press("Enter")
    expect(console.status).to_have_text("running")
    console.press("Escape", "Shift+S")
    expect(console.status).to_have_text("idle")
    console.press("l", "Home", "e")
    in_dialog("End", "!", "Control+Enter")
    expect(console.texts).to_have_text(["one!", "echo: one!"])
    expect(page.get_by_role("tree")).to_be_focused()
    console.press("ArrowUp", "r")
    in_dialog("Enter")
    assert said(api, session) == ["one", script(["hang"])]
    console.press("?")
    in_dialog("Escape")
    console.press("2")
    expect(console.listed.first).to_contain_text(session)
    console.press("j", "Enter")
    expect(page.get_by_role("heading", name="one")).to_be_visible()
    console.press("/")
    expect(page.get_by_label("Search")).to_be_focused()


def test_the_theme_follows_the_system_until_it_is_chosen(console):
    page, body = console.page, console.page.locator("body")
    page.emulate_media(color_scheme="dark")
    console.visit("runs")
    expect(body).to_have_css("background-color", "rgb(20, 22, 27)")
    console.button("Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.setups(usual=["sqlite"])
def test_a_session_of_a_thousand_turns_draws_only_what_is_in_view(console, api, session):
    page = console.page
    turns(api, session, *(f"message {number}" for number in range(1, 1001)))
    console.open(session)
    expect(page.locator(".ledger > header")).to_contain_text("1,000 turns")
    expect(page.get_by_text("echo: message 1000")).to_be_in_viewport()
    console.conversation.evaluate("it => it.scrollTop = 0")
    expect(page.get_by_text("echo: message 980")).to_be_attached()
    expect(page.get_by_text("echo: message 989")).to_be_in_viewport()
    console.press("l", "Home")
    expect(page.get_by_text("echo: message 1", exact=True)).to_be_in_viewport()
    expect(console.rows.first).to_have_accessible_name("message 1, completed")
    console.send("one more")
    expect(page.get_by_text("echo: one more")).to_be_in_viewport()
    assert page.locator("main *").count() < 2000


def test_a_hidden_tab_gives_up_its_connection_and_catches_up(console, api, session):
    page = console.page
    turns(api, session, "one")
    with page.expect_request("**/Watch"):
        console.open(session)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/Watch")):
        console.hide(True)
    turns(api, session, "two")
    console.hide(False)
    expect(console.texts).to_have_text(["one", "echo: one", "two", "echo: two"])
