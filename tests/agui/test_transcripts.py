"""Edited, stale and shorter transcripts, and the state that comes with them."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.agui.fronts import user

pytestmark = pytest.mark.xdist_group("agui")


def said(api, page):
    return [message.text for message in api.messages(page.thread) if message.role == pb.ROLE_USER]


def echoes(*texts):
    return [said for text in texts for said in (text, f"echo: {text}")]


@pytest.fixture
def chat(page):
    for text in "one", "two", "three":
        page.say(text)
    return page


@pytest.mark.parametrize("kept", [3, 6], ids=["later messages cut", "later messages left"])
def test_an_edit_rewinds_and_resubmits(chat, api, kept):
    chat.messages[2]["content"] = "2"
    del chat.messages[kept:]
    assert chat.run().text == "echo: 2"
    assert chat.texts == chat.reloaded().texts == echoes("one", "2")
    runs = api.ListRuns(session_id=chat.thread, include_rewound=True).runs
    assert [run.rewound for run in runs] == [False, True, True, False]
    assert "MESSAGES_SNAPSHOT" not in chat.say("four").types


def test_an_edit_and_a_new_message_are_both_run(chat):
    chat.messages[0]["content"] = "1"
    chat.say("four")
    assert chat.texts == chat.reloaded().texts == echoes("1", "four")


def test_an_edit_puts_the_state_back_to_what_the_turn_was_given(page):
    page.state = {"theme": "dark"}
    page.say(script(["set", "later", 1], ["set", "theme", "light"], ["say", "set"]))
    page.messages = [{**page.messages[0], "content": script(["prompt"])}]
    [prompt] = page.run().custom("prompt")
    assert (prompt["history"], prompt["state"], page.state) == ([], {"theme": "dark"}, {"theme": "dark"})


def test_an_edit_stops_the_active_run(chat, api):
    stream = api.start(chat.thread, script(["say", "a"], ["hang"]))
    stream.until("text_delta")
    chat.messages[4]["content"] = "3"
    chat.run()
    assert stream.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    assert chat.texts == echoes("one", "two", "3")


@pytest.mark.parametrize("kept", [0, 1, 2, 3, 5])
def test_a_shorter_transcript_loses_nothing_and_runs_nothing(chat, api, kept):
    del chat.messages[kept:]
    assert chat.run().text == ""
    assert chat.texts == echoes("one", "two", "three")
    assert len(api.ListRuns(session_id=chat.thread, include_rewound=True).runs) == 3


def test_a_stale_page_gets_what_it_missed_in_order_before_its_own_message(page):
    page.say("one")
    stale = page.duplicate()
    page.say("two")
    stale.say("three")
    assert stale.texts == echoes("one", "two", "three")


def test_a_page_from_before_an_edit_does_not_undo_it(chat, api):
    stale = chat.duplicate()
    chat.messages[2]["content"] = "2"
    chat.run()
    stale.say("four")
    assert stale.texts == echoes("one", "2", "four")
    assert said(api, chat) == ["one", "2", "four"]


def test_a_late_copy_of_a_request_does_not_undo_an_edit(post, api, session):
    post(user("first", "m"), runId="late")
    post(user("edited", "m"))
    assert post(user("first", "m"), runId="late").error == "RUN_ALREADY_REWOUND"
    assert api.messages(session)[0].text == "edited"


def test_turns_that_were_rewound_elsewhere_leave_the_page_and_stay_rewound(chat, api):
    api.Rewind(session_id=chat.thread, before_run_id=api.messages(chat.thread)[0].run_id)
    chat.say("anew")
    assert chat.texts == echoes("anew")


def test_a_repeated_request_replays_its_run(post, api, session):
    message = user("once")
    assert [post(message, runId="r").text for _ in range(2)] == ["echo: once"] * 2
    assert len(api.ListRuns(session_id=session).runs) == 1


def test_regenerating_must_be_asked_for(chat, api):
    del chat.messages[3:]
    assert chat.run(forwardedProps={"runcontrol": {"regenerate": True}}).text == "echo: two"
    assert chat.texts == echoes("one", "two")


def test_a_run_that_failed_before_it_said_anything_can_be_tried_again(page, api):
    assert page.say(script(["fail", True])).error == page.run().error == "AGENT_ERROR"
    runs = api.ListRuns(session_id=page.thread, include_rewound=True).runs
    assert [run.rewound for run in runs] == [False, True]


def test_a_client_may_send_only_its_new_message(post, api, session):
    post(user("one"))
    events = post(user(script(["prompt"])), state={"a": 1})
    [prompt] = events.custom("prompt")
    assert ([message[1] for message in prompt["history"]], prompt["state"]) == (echoes("one"), {"a": 1})
    assert "MESSAGES_SNAPSHOT" not in events.types


def test_state_goes_both_ways(page, api):
    page.state = {"keep": 1, "drop": 2}
    events = page.say(script(["set", "~/", {"a": None}], ["remove", "drop"], ["set", "none", None]))
    assert events.of("STATE_SNAPSHOT")[0]["snapshot"] == {"keep": 1, "drop": 2}
    assert len(events.of("STATE_DELTA")) == 3
    assert page.state == api.state(page.thread) == {"keep": 1, "~/": {"a": None}, "none": None}
    page.state["keep"] = True
    page.say("hello")
    assert api.state(page.thread)["keep"] is True


def test_a_number_that_javascript_rounds_is_not_written_back(page, api):
    page.say(script(["set", "id", 2**60 + 1]))
    page.say("hello")
    assert page.state["id"] != api.state(page.thread)["id"] == 2**60 + 1


def test_a_stale_page_changes_only_the_keys_that_the_run_it_missed_left_alone(page, api):
    page.state = {"count": 1, "theme": "dark"}
    page.say("one")
    stale = page.duplicate()
    page.say(script(["set", "count", 2]))
    stale.state["theme"] = "light"
    assert stale.say("three").warnings == ["STATE_IGNORED"]
    assert stale.state == api.state(page.thread) == {"count": 2, "theme": "light"}


def test_a_stale_page_does_not_undo_what_another_page_set(page, api):
    page.state = {"theme": "dark"}
    page.say("one")
    stale = page.duplicate()
    page.state["theme"] = "light"
    page.say("two")
    stale.say("three")
    assert stale.state == api.state(page.thread) == {"theme": "light"}


def test_a_state_change_after_an_abort_counts(page, api):
    page.state = {"theme": "dark"}
    page.say(script(["say", "half"], ["hang"]), at="TEXT_MESSAGE_CONTENT", then=page.abort)
    page.state["theme"] = "light"
    page.say("two")
    assert api.state(page.thread) == {"theme": "light"}


def test_a_page_cannot_write_state_that_sessions_share(page, api):
    page.state = {"app:admin": True, "user:admin": True}
    page.say("hello")
    assert page.state == api.state(page.thread) == {}


def test_context_reaches_the_agent_for_as_long_as_it_is_sent(page):
    context = [{"description": "Open file", "value": "a.txt"}]
    assert page.say(script(["prompt"]), context=context).custom("prompt")[0]["state"] == {
        "agui_context": context
    }
    assert page.say(script(["prompt"])).custom("prompt")[0]["state"] == {"agui_context": []}
    assert page.state == {}
