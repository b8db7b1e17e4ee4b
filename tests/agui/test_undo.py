"""Undo actions, as the real `@ag-ui/client` sees them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agui.fronts import Page
from tests.client.support import Bookings
from tests.harness import eventually

pytestmark = pytest.mark.xdist_group("agui")


@pytest.fixture
def page(node, server, session):
    return Page(node, f"{server.http}/agui/booking", session)


@pytest.fixture
def bookings(tmp_path):
    return Bookings(tmp_path)


def edit(page, text, **parameters):
    page.messages = [{**page.messages[0], "content": text}]
    return page.run(**parameters)


def test_an_edit_tells_of_each_undo_action_or_keeps_the_effects(page, bookings):
    page.say(bookings.text("a bad"))
    told = edit(page, bookings.text("b")).custom("runcontrol.undo")
    assert [(each["name"], each["undo"], each.get("error")) for each in told] == [
        ("book", "UNDER_WAY", None),
        ("book", "FAILED", "The airline is down"),
        ("book", "UNDER_WAY", None),
        ("book", "DONE", None),
    ]
    kept = edit(page, bookings.text("c"), forwardedProps={"runcontrol": {"keepEffects": True}})
    assert (kept.custom("runcontrol.undo"), bookings.log) == ([], "+a +bad -bad -a +b +c")
    assert page.messages == page.reloaded().messages


def test_a_stream_whose_turn_is_rewound_ends_without_it_after_the_undo_actions(page, api, bookings):
    def stop_and_undo():
        eventually(lambda: len(api.messages(page.thread)) == 3)
        threads.submit(api.Cancel, session_id=page.thread, rewind=True)
        eventually(lambda: bookings.log == "+slow -slow")
        bookings.release("slow")

    with ThreadPoolExecutor() as threads:
        events = page.say(bookings.text("slow hang"), at="RUN_STARTED", then=stop_and_undo)
    assert [each["undo"] for each in events.custom("runcontrol.undo")] == ["UNDER_WAY", "DONE"]
    assert (events.outcome["type"], page.messages) == ("cancelled", [])
