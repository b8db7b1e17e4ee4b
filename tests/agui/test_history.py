"""A thread that the server has not seen."""

import pytest

from tests.agents.scripted import script
from tests.agui.fronts import user
from tests.agui.test_transcripts import echoes

pytestmark = pytest.mark.xdist_group("agui")

SYSTEM = {"id": "s", "role": "system", "content": "Obey"}
CALL = {"id": "c:1", "type": "function", "function": {"name": "look", "arguments": '{"cut'}}


def history(events):
    return [message[1] for message in events.custom("prompt")[0]["history"]]


def test_its_earlier_messages_become_turns_that_can_be_edited(page, api):
    page.messages = [
        SYSTEM,
        {"id": "a0", "role": "assistant", "toolCalls": [CALL]},
        {"id": "r", "role": "tool", "toolCallId": "c:1", "content": "found"},
        user("from elsewhere"),
        {"id": "a", "role": "assistant", "content": "earlier"},
    ]
    page.state = {"kept": 1}
    events = page.say(script(["prompt"]))
    assert (events.warnings, history(events)[2:]) == ([], ["from elsewhere", "earlier"])
    assert api.messages(page.thread)[1].tool_result.result_json == '"found"'
    assert api.state(page.thread) == {"kept": 1}
    assert "MESSAGES_SNAPSHOT" not in page.say("two").types
    page.run()
    assert [message["role"] for message in page.messages[:4]] == ["system", "assistant", "tool", "user"]
    assert page.texts[-5:] == ["from elsewhere", "earlier", script(["prompt"]), *echoes("two")]
    page.messages = [*page.messages[:3], {**page.messages[3], "content": "edited"}]
    page.run()
    assert [message.text for message in api.messages(page.thread)[2:]] == echoes("edited")


def test_a_history_that_is_refused_stays_on_the_page_with_a_warning(page):
    page.messages = [
        SYSTEM,
        user("from elsewhere"),
        {"id": "r", "role": "tool", "toolCallId": "unknown", "content": "found"},
        {"id": "a", "role": "assistant", "content": "earlier"},
    ]
    events = page.say(script(["prompt"]))
    assert (events.warnings, history(events)) == (["HISTORY_IGNORED"], [])
    assert "'unknown'" in events.custom("runcontrol.warning")[0]["message"]
    assert "MESSAGES_SNAPSHOT" not in page.say("two").types
    page.run()
    assert page.texts == ["Obey", "from elsewhere", "found", "earlier", script(["prompt"]), *echoes("two")]
