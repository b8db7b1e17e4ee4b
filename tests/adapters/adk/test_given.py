from runcontrol import assistant_message, tool_message, user_message
from tests.adapters.adk.conftest import speeches
from tests.conformance.talk import said


def test_earlier_messages_cannot_choose_the_agent_that_answers(talk_to):
    talk = talk_to("team")
    transfer = assistant_message("", [("c", "transfer_to_agent", {"agent_name": "expert"})])
    reply = assistant_message("hi")
    reply.author = "expert"
    earlier = [user_message("one"), transfer, tool_message("c", {}), reply]
    talk.api.CreateSession(session_id=talk.session, agent="team", messages=earlier)
    assert said(talk.next_prompt()) == ["hi"]
    assert speeches(talk)[-1] == ("boss", "ok")
