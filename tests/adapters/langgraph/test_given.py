"""Sessions that are created with earlier messages, for graphs other than the conformance suite's."""

import pytest

from runcontrol import assistant_message, tool_message, user_message
from tests.conformance.talk import said
from tests.harness import refused

EARLIER = [
    user_message("one"),
    assistant_message("two", [("c", "echo", {})]),
    tool_message("c", "three"),
    assistant_message("four"),
]


def create(talk):
    talk.api.CreateSession(session_id=talk.session, agent=talk.api.agent, messages=EARLIER)
    return talk


@pytest.mark.parametrize("graph", ["by_hand", "appended", "nested", "remembering"])
def test_a_graph_gets_them_once_and_does_not_say_them_again(talk_to, graph):
    talk = create(talk_to(graph))
    assert said(talk.next_prompt()) == ["two", "four"]
    assert said(talk.next_prompt()) == ["two", "four", "ok"]


def test_a_graph_without_messages_is_refused_by_name(talk_to):
    assert refused(create, talk_to("tally")).metadata["field"] == "messages"
