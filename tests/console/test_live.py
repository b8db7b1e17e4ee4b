"""The runs of a live call."""

from playwright.sync_api import expect

from tests.live.support import Call


def test_a_live_call_shows_as_it_is_heard_and_its_speech_can_be_edited(console, api, session):
    with Call(api, session, agent="voice") as call:
        console.open(session)
        expect(console.status).to_have_text("live call")
        expect(console.button("Send")).to_be_disabled()
        call.exchange(["unprompted"], ["say", "Hello?"])
        steps = ["say", "One moment."], ["hear", "Where is "], ["call", "add", {"a": 1, "b": 2}]
        call.hanging(["unprompted"], *steps, ["hear", "my lamp?"])
        for _ in "live", "reloaded":
            expect(console.texts).to_have_text(["Hello?", "Where is my lamp?", "One moment."])
            expect(console.rows.locator(".title")).to_have_text(["Hello?", "Where is my lamp?"])
            console.page.reload()
        call.hang_up()
    expect(console.status).to_have_text("idle")
    console.act("my lamp", "Edit")
    expect(console.dialog.get_by_label("Message")).to_have_value("Where is my lamp?")
