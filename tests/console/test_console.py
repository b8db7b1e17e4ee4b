import json
import re
import signal
from urllib.parse import urlsplit

from playwright.sync_api import expect

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.console.conftest import SERVE
from tests.harness import Api, new_id

DETACHED = {"on_disconnect": rpc.ON_DISCONNECT_CONTINUE}


def said(api, session):
    return [message.text for message in api.messages(session) if message.role == pb.ROLE_USER]


def turns(api, session, *texts):
    return [api.run(session, text).run.run_id for text in texts]


def expect_ledger(console, *rows):
    """Each row is its depth in the tree and its spoken name."""
    expect(console.rows).to_have_count(len(rows))
    for index, (level, name) in enumerate(rows):
        expect(console.rows.nth(index)).to_have_accessible_name(name)
        expect(console.rows.nth(index)).to_have_attribute("aria-level", str(level))


def test_the_list_shows_what_is_running_and_filters_and_stops_it(console, api, session):
    user, page = new_id(), console.page
    spend = script(["spend", 1_000_000, 0, "gpt-4o"], ["hang"])
    running = api.start(session, spend, user_id=user, labels={"team": "a=b"})
    running.until("usage")
    api.run(new_id(), script(["fail", True]), user_id=user, labels={"team": "c"})
    api.run(new_id(), "hi", user_id=user, agent="echo")
    console.visit("runs")
    rows = page.locator("table:visible tbody tr")
    page.get_by_label("User").fill(user)
    expect(rows).to_contain_text(["running", "completed", "failed"])
    expect(rows.first).to_contain_text(re.compile(r"[1-9]\d*s1,000,000\$2\.50"))
    page.get_by_label("Agent").select_option("echo")
    expect(rows).to_have_text([re.compile("completed")])
    page.get_by_label("Agent").select_option("")
    page.get_by_label("Status").select_option("FAILED")
    expect(rows).to_have_text([re.compile("failed")])
    page.get_by_label("Status").select_option("")
    page.get_by_label("Labels").fill("team")
    expect(page.get_by_role("alert")).to_contain_text("name=value")
    page.get_by_label("Labels").fill("team=a=b")
    page.reload()
    expect(rows).to_have_text([re.compile("running")])
    console.button("Stop").click()
    console.confirm("Stop")
    assert running.finish().status == pb.RUN_STATUS_CANCELLED
    expect(rows).to_have_text([re.compile("cancelled")])
    rows.first.click()
    expect(page.get_by_role("heading", name=session)).to_be_visible()


def test_sessions_are_listed_in_pages(console, api):
    user = new_id()
    for number in range(51):
        api.CreateSession(session_id=f"{user}-{number}", agent="agent", user_id=user)
    console.visit("sessions", user=user)
    links = console.page.locator("tbody a")
    expect(links).to_have_count(50)
    console.button("Older").click()
    expect(links).to_have_text([f"{user}-0"])
    console.button("Newer").click()
    expect(links).to_have_count(50)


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


def test_a_rewind_is_refused_if_the_session_moved_on_after_its_preview(console, api, session):
    turns(api, session, "one")
    console.open(session)
    console.act("one", "Rewind")
    expect(console.dialog).to_be_visible()
    turns(api, session, "unseen")
    console.button("Rewind", console.dialog).click()
    expect(console.dialog.get_by_role("alert")).to_contain_text("head")
    assert said(api, session) == ["one", "unseen"]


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


def test_approvals_are_edited_approved_and_denied(console, api, session, tmp_path):
    approved, denied = tmp_path / "approved", tmp_path / "denied"
    api.run(session, script(["gate", str(approved)], ["gate", str(denied)]))
    console.open(session)
    form = console.page.get_by_role("region", name="Waiting for input")
    first, second = form.get_by_role("group").first, form.get_by_role("group").last
    first.get_by_label("Arguments").fill('{"line": 3}')
    console.button("Approve", first).click()
    second.get_by_label("Reason").fill('not "now"')
    console.button("Deny", second).click()
    expect(form.get_by_role("alert")).to_contain_text("cannot take this payload")
    first.get_by_label("Arguments").fill('{"line": "edited"}')
    console.button("Approve", first).click()
    expect(console.page.locator(".tool .badge")).to_have_text(
        ["proposed", "proposed", "not run", "succeeded"]
    )
    expect(form).to_be_hidden()
    assert (approved.read_text(), denied.exists()) == ("edited\n", False)
    results = [message.tool_result.result_json for message in api.messages(session)]
    assert any(r"not \"now\"" in result for result in results)


def test_a_withdrawn_message_disappears_and_a_providers_error_is_explained(
    console, server, session, tmp_path
):
    steps = ["say", "a draft"], ["wait_for", str(tmp_path / "go")], ["withdraw"], ["refused", 401]
    stream = Api(server.address, "drafting").start(session, script(*steps))
    stream.until("text_delta")
    console.open(session)
    expect(console.page.locator(".item.assistant")).to_contain_text("a draft")
    (tmp_path / "go").touch()
    expect(console.page.locator(".note .problem")).to_contain_text(
        re.compile("retry will not help.*HTTP 401")
    )
    expect(console.page.locator(".item.assistant")).to_have_count(0)


def test_questions_are_answered_and_a_secret_is_never_shown(console, api, session):
    secret = ["ask", {"type": "string"}, {"secret": True}]
    api.run(session, script(secret, ["ask", {"type": "boolean"}], ["ask", {"type": "array"}], ["ask"]))
    console.open(session)
    cards = console.page.locator(".interrupt")
    cards.nth(0).locator("input[type=password]").fill("open sesame")
    cards.nth(2).get_by_role("textbox").fill("[9223372036854775809]")
    for index, name in enumerate(["Answer", "No", "Answer", "Decline"]):
        console.button(name, cards.nth(index)).click()
    answers = console.page.locator(".note > div")
    expect(answers).to_have_text(["not stored", "false", "[9223372036854775809]", "cancelled"])
    events = api.watch(session, api.session(session).head_run_id)
    events.finish()
    assert json.loads(events.of("custom")[0].value_json) == len('"open sesame"')


def test_stop_declines_an_open_approval(console, api, session, tmp_path):
    api.run(session, script(["gate", str(tmp_path / "never")]))
    console.open(session)
    console.button("Stop").click()
    expect(console.page.locator(".tool .badge")).to_have_text("not run")
    expect(console.status).to_have_text("idle")


def test_the_keyboard_is_enough(console, api, session):
    page, keyboard = console.page, console.page.keyboard

    def in_dialog(*keys):
        expect(console.dialog).to_be_visible()
        console.press(*keys)
        expect(console.dialog).to_have_count(0)

    console.visit("runs")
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
    expect(page.get_by_role("link", name=session)).to_be_visible()
    console.press("j", "Enter")
    expect(page.get_by_role("heading", name=session)).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_chosen(console):
    page, body = console.page, console.page.locator("body")
    page.emulate_media(color_scheme="dark")
    console.visit("runs")
    expect(body).to_have_css("background-color", "rgb(20, 22, 27)")
    console.button("Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")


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


def test_the_page_catches_up_after_the_server_is_lost(console, session):
    with Server(*SERVE) as lost:
        console.server = lost
        Api(lost.address, "agent").start(session, script(["say", "so far"], ["hang"]), **DETACHED).until(
            "text_delta"
        )
        console.open(session)
        expect(console.texts.last).to_have_text("so far")
        lost.stop(signal.SIGKILL)
        expect(console.page.get_by_text("Reconnecting…")).to_be_visible()
        console.box.fill("typed meanwhile")
        console.box.press("Enter")
        expect(console.notice).to_contain_text("cannot be reached")
        with Server(*SERVE, "--http", urlsplit(lost.http).netloc, db=lost.db):
            expect(console.conversation).to_contain_text("SERVER_LOST")
            console.box.press("Enter")
            expect(console.texts.last).to_have_text("echo: typed meanwhile")
            expect(console.page.get_by_text("Reconnecting…")).to_have_count(0)


def test_a_hidden_tab_gives_up_its_connection_and_catches_up(console, api, session):
    page = console.page
    # Headless Chromium treats every tab as visible.
    switch = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    turns(api, session, "one")
    with page.expect_request("**/Watch"):
        console.open(session)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/Watch")):
        page.evaluate(switch, True)
    turns(api, session, "two")
    page.evaluate(switch, False)
    expect(console.texts).to_have_text(["one", "echo: one", "two", "echo: two"])
