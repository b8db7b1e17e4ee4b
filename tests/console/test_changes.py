"""What the operator is doing survives what happens meanwhile."""

import re

import pytest
from playwright.sync_api import expect

from runcontrol_server.contract import limits
from tests.agents.scripted import script
from tests.console.support import enqueue, hanging, said, turns

FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def attach(console, *paths):
    console.page.locator("input[type=file]").set_input_files(paths)


def file_of(folder, name, size):
    with (folder / name).open("wb") as file:
        file.truncate(size)
    return folder / name


def test_every_file_is_kept_and_one_too_large_is_refused_at_once(console, api, session, tmp_path):
    a, b, c, d = (file_of(tmp_path, name, 200_000) for name in "abcd")
    api.CreateSession(session_id=session, agent="agent")
    console.open(session)
    attached = console.page.get_by_role("group", name="Attached files").locator(".name")
    attach(console, a)
    attach(console, b, file_of(tmp_path, "film.mp4", limits.REQUEST - 1), c)
    expect(console.notice).to_contain_text(
        re.compile(f"film.mp4 is not attached.* takes {limits.REQUEST // limits.MIB}.0 MiB")
    )
    console.button("Remove c").click()
    expect(attached).to_have_text(["a", "b"])
    release = console.hold("StartRun")
    with console.page.expect_request("**/StartRun"):
        console.button("Send").click()
    expect(console.page.get_by_role("progressbar")).to_be_visible()
    attach(console, d)
    release()
    expect(attached).to_have_text(["d"])
    console.page.unroute_all()
    console.send("the rest")
    expect(console.page.locator("progress")).to_have_js_property("value", 1)
    sent = [[file.name for file in message.files] for message in api.messages(session) if message.files]
    assert sent == [["a", "b"], ["d"]]


@pytest.mark.parametrize("width", [1280, 390])
def test_a_notice_covers_nothing_and_shows_effects_whole(console, api, session, width):
    name = "send_" + "a_long_way_" * 25
    hanging(api, session, ["tool", name])
    console.page.set_viewport_size({"width": width, "height": 800})
    console.open(session)
    console.button("Stop and undo").click()
    arguments = console.notice.locator("code.dim")
    expect(arguments).to_have_text(re.compile(f'{name}"}}$'))
    assert arguments.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight")
    notices, main = (console.page.locator(part).bounding_box() for part in ("#notices", "main"))
    assert notices["y"] + notices["height"] <= main["y"]
    expect(console.button("Send")).to_be_in_viewport(ratio=1)


def test_a_long_reply_stays_where_its_reader_has_scrolled(console, api, session, gate):
    lines = "A line of a long reply.\n"
    steps = ["say", lines, 900], ["wait_for", gate.text], ["say", lines, 400], ["say", "The end"], ["hang"]
    stream = api.start(session, script(*steps))
    stream.until("text_delta")
    enqueue(api, session, "behind it")
    console.open(session)
    reply = console.conversation.locator(".assistant .text")
    expect(reply.locator("div")).to_have_count(6)
    # Where the end of the text so far is, and so whether anything above or below it has moved the view.
    place = "it => Math.round(it.children[4].getBoundingClientRect().bottom)"
    for _ in range(8):
        before = reply.evaluate(place)
        console.conversation.evaluate("it => it.scrollTop -= 1500")
        console.page.evaluate(FRAMES)
        assert reply.evaluate(place) == before + 1500
    gate.open()
    expect(reply).to_contain_text("The end")
    console.page.evaluate(FRAMES)
    assert reply.evaluate(place) == before + 1500
    api.DeleteSession(session_id=session)


def test_a_rewind_is_previewed_again_if_the_session_has_moved_on(console, api, session):
    turns(api, session, "one")
    console.open(session)
    console.act("one", "Rewind")
    expect(console.dialog).to_contain_text("This undoes 1 run,")
    turns(api, session, "unseen")
    console.button("Rewind", console.dialog).click()
    expect(console.dialog).to_contain_text(re.compile("This undoes 2 runs.*nothing was done"))
    assert said(api, session) == ["one", "unseen"]
    console.confirm("Rewind")
    assert said(api, session) == []


@pytest.mark.parametrize(
    ("meanwhile", "preview"),
    [("sends", "send_email"), ("edits", "send_email"), ("rewinds", "nothing to undo")],
)
def test_an_edit_is_kept_with_a_new_preview_when_another_client(console, api, session, meanwhile, preview):
    _, edited = turns(api, session, "one", "two")
    console.open(session)
    console.act("two", "Edit")
    console.dialog.get_by_label("Message").fill("better")
    if meanwhile == "rewinds":
        api.Rewind(session_id=session, before_run_id=edited)
    else:
        api.run(session, script(["tool", "send_email"]), replace_run_id=edited * (meanwhile == "edits"))
    expect(console.page.locator(".ledger > header")).to_contain_text(
        "3 turns" if meanwhile == "sends" else "1 rewound"
    )
    console.button("Resubmit").click()
    expect(console.dialog).to_contain_text(re.compile(f"{preview}.*nothing was done"))
    console.confirm("Resubmit")
    expect(console.texts).to_have_text(["one", "echo: one", "better", "echo: better"])
