"""Runs, as the real `@ag-ui/client` sees them."""

import base64
import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.agui.fronts import cancel, resolve

pytestmark = pytest.mark.xdist_group("agui")
TOOLS = [{"name": "confetti", "description": "Celebrates", "parameters": {"type": "object"}}]


def test_text_is_streamed_under_the_clients_ids(page, api):
    events = page.say(script(["say", "é\r\n", 3, 0.01], ["spend", 5, 7], ["output", {"a": 1}]), runId="first")
    assert (events[0]["type"], events[0]["protocolVersion"]) == ("RUN_STARTED", "1.0")
    assert events.outcome == {"type": "success"}
    assert (events[-1]["runId"], events[-1]["result"]) == ("first", {"a": 1})
    assert events[-1]["usage"] == [{"inputTokens": 5, "outputTokens": 7, "totalTokens": 12}]
    assert page.texts[1:] == ["é\r\n" * 3]
    stored = api.messages(page.thread)
    assert [(message.message_id, message.run_id) for message in stored] == [
        (message["id"], "first") for message in page.messages
    ]


def test_a_transcript_that_is_up_to_date_is_neither_stored_again_nor_restated(page, api):
    for content in "one", script(["think", "hm"], ["tool", "look", {"n": 1}]), "three", "four":
        assert "MESSAGES_SNAPSHOT" not in page.say(content).types
    assert [message.text for message in api.messages(page.thread) if message.role == pb.ROLE_USER][::3] == [
        "one",
        "four",
    ]
    assert len(api.ListRuns(session_id=page.thread).runs) == 4


def test_a_reload_gives_the_messages_and_state_that_were_streamed(page, api):
    page.say(script(["think", "hm"], ["say", "Looking"], ["tool", "look", {"n": 1}], ["set", "a/b", [1]]))
    page.say("two")
    assert [message["role"] for message in page.messages[:5]] == [
        "user",
        "reasoning",
        "assistant",
        "assistant",
        "tool",
    ]
    assert page.messages[3]["toolCalls"][0]["function"] == {"name": "look", "arguments": '{"name":"look"}'}
    assert page.messages[4]["content"] == '{"n":1}'
    again = page.reloaded()
    assert again.messages == page.messages
    assert again.state == page.state == {"a/b": [1]}
    assert again.events.outcome == {"type": "success"}
    assert len(api.ListRuns(session_id=page.thread).runs) == 2


def test_calls_that_share_an_id_stay_apart(page):
    for _ in range(2):
        page.say("same call twice")
    assert page.texts == page.reloaded().texts == ["same call twice", None, "first", None, "second"] * 2


def test_a_reload_follows_the_active_run_from_its_start(page, api, tmp_path):
    go = tmp_path / "go"
    stream = api.start(page.thread, script(["say", "so far"], ["wait_for", str(go)], ["say", ", the rest"]))
    stream.until("text_delta")
    events = page.run(at="TEXT_MESSAGE_CONTENT", then=go.touch)
    assert events.outcome == {"type": "success"}
    assert events.text == page.texts[1] == "so far, the rest"


def test_leaving_a_run_that_was_only_followed_does_not_stop_it(page, api, tmp_path):
    go = tmp_path / "go"
    stream = api.start(page.thread, script(["say", "a"], ["wait_for", str(go)]))
    stream.until("text_delta")
    page.run(at="TEXT_MESSAGE_CONTENT", then=page.abort)
    assert page.say("me too").error == "SESSION_BUSY"
    go.touch()
    assert stream.finish().status == pb.RUN_STATUS_COMPLETED


def test_a_message_that_a_guardrail_replaced_is_corrected(page):
    page.say(script(["say", "a secret"], ["end_message", "withheld"]))
    assert page.texts[1:] == ["withheld"]


def test_a_failure_is_a_run_error(page):
    events = page.say(script(["say", "half"], ["fail", True]))
    assert (events.error, events[-1]["message"]) == ("AGENT_ERROR", "the cause")
    assert page.say("next").text == "echo: next"


def test_custom_events_and_artifacts_are_custom_events(page, api):
    events = page.say(script(["emit", "progress", 0.5], ["emit", "bare"], ["save", "a.txt", "abc"]))
    assert (events.custom("progress"), events.custom("bare")) == ([0.5], [None])
    assert api.blob(page.thread, events.custom("runcontrol.artifact")[0]["blobId"]) == b"abc"


def test_a_large_result_is_named_rather_than_sent(page, api):
    page.say(script(["large_tool", 2**21]))
    assert len(api.blob(page.thread, json.loads(page.texts[-1])["blobId"])) == 2**21 + 2


def test_aborting_cancels_the_run_and_the_next_message_need_not_wait(page, api):
    page.say(script(["say", "half"], ["hang"]), runId="cut", at="TEXT_MESSAGE_CONTENT", then=page.abort)
    assert page.say("next").outcome == {"type": "success"}
    assert api.GetRun(session_id=page.thread, run_id="cut").run.stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert page.texts[1:] == ["half", "next", "echo: next"]


def test_a_message_waits_for_a_run_that_is_slow_to_stop(page):
    slow = script(["shield", ["say", "half"], ["sleep", 1.5], ["say", " and whole"]], ["hang"])
    page.say(slow, at="TEXT_MESSAGE_CONTENT", then=page.abort)
    page.say("next")
    assert page.texts[1:] == ["half and whole", "next", "echo: next"]


def test_a_stop_from_elsewhere_closes_everything_and_is_the_outcome_cancelled(page, api):
    events = page.say(
        script(["tool", "slow", None, ["say", "working"], ["hang"]]),
        at="TEXT_MESSAGE_CONTENT",
        then=lambda: api.Cancel(session_id=page.thread, reason="enough"),
    )
    assert events.outcome == {"type": "cancelled"}
    assert events[-1]["metadata"] == {"runcontrol": {"cause": "REQUESTED", "reason": "enough"}}
    assert events.of("TOOL_CALL_RESULT")[0]["metadata"] == {"runcontrol": {"outcome": "unknown"}}


def test_a_stop_with_a_rewind_takes_the_turn_off_the_page(page, api):
    page.say("one")
    events = page.say(
        script(["set", "k", 1], ["say", "half"], ["hang"]),
        at="TEXT_MESSAGE_CONTENT",
        then=lambda: api.Cancel(session_id=page.thread, rewind=True),
    )
    assert events.outcome == {"type": "cancelled"}
    assert (page.texts, page.state) == (["one", "echo: one"], {})


def test_an_approval_survives_a_reload_and_runs_its_tool_with_edited_arguments(page, api, lines):
    events = page.say(script(["gate", str(lines), ["say", "done"]]))
    [interrupt] = events.outcome["interrupts"]
    assert (interrupt["reason"], interrupt["message"]) == ("tool_call", "Allow append to run?")
    assert interrupt["toolCallId"] == events.of("TOOL_CALL_START")[0]["toolCallId"]
    assert interrupt["responseSchema"]["required"] == ["approved"]

    page = page.reloaded()
    assert page.interrupts == [interrupt]
    events = page.run(resume=[resolve(interrupt, {"approved": True, "editedArgs": {"line": "edited"}})])
    assert [kind for kind in events.types if kind.startswith("TOOL")] == ["TOOL_CALL_RESULT"]
    assert "MESSAGES_SNAPSHOT" not in events.types
    assert (lines.read_text(), page.texts[2:], page.interrupts) == ("edited\n", ["appended", "done"], [])
    assert page.reloaded().messages == page.messages
    assert len(api.messages(page.thread)) == 4


def test_of_two_approvals_one_can_be_denied_under_a_reused_run_id(page, lines):
    first, second = page.say(script(*[["gate", str(lines)]] * 2), runId="r").outcome["interrupts"]
    events = page.run(
        runId="r", resume=[resolve(first, {"approved": True}), resolve(second, {"approved": False})]
    )
    results = {
        event["toolCallId"]: event["metadata"]["runcontrol"]["outcome"]
        for event in events.of("TOOL_CALL_RESULT")
    }
    assert results == {first["toolCallId"]: "succeeded", second["toolCallId"]: "not_run"}
    assert (lines.read_text(), events[-1]["runId"]) == ("original\n", "r")


def test_cancelling_every_interrupt_is_the_outcome_cancelled(page, lines):
    page.say(script(["gate", str(lines)]))
    events = page.run(resume=[cancel(page.interrupts[0])])
    assert (events.outcome, events[-1]["metadata"]["runcontrol"]["cause"]) == (
        {"type": "cancelled"},
        "DECLINED",
    )
    assert (lines.read_text(), page.reloaded().interrupts) == ("", [])


def test_a_new_message_can_come_with_the_cancelling_of_an_interrupt(page, lines):
    page.say(script(["gate", str(lines)]))
    events = page.say("never mind", resume=[cancel(page.interrupts[0])])
    assert (events.outcome, events.text, lines.read_text()) == ({"type": "success"}, "echo: never mind", "")
    assert page.messages == page.reloaded().messages


def test_a_message_waits_if_the_resume_before_it_asks_again(page, lines):
    page.say(script(["gate", str(lines), ["say", "more?"], ["ask"]]))
    events = page.say("and then", resume=[resolve(page.interrupts[0], {"approved": True})])
    assert (events.warnings, page.texts[-2:]) == (["MESSAGE_NOT_RUN"], ["more?", "and then"])
    assert page.run(resume=[resolve(page.interrupts[0], "yes")]).text == "echo: and then"


def test_a_repeated_resume_replays_its_run_and_duplicates_nothing(page, api, lines):
    page.state = {"n": 1}
    page.say(script(["gate", str(lines), ["set", "n", 3], ["think", "hm"], ["say", "done"]]))
    resume = [resolve(page.interrupts[0], {"approved": True})]
    page.state = {"n": 2}
    behind = page.duplicate()
    page.run(resume=resume)
    page.say(script(["set", "n", 4]))
    messages = list(page.messages)
    for repeating in page, behind:
        events = repeating.run(resume=resume)
        assert (events.outcome, events.text) == ({"type": "success"}, "done")
        assert (repeating.messages, repeating.state) == (messages, {"n": 4})
    assert (lines.read_text(), len(api.ListRuns(session_id=page.thread).runs)) == ("original\n", 3)


def test_a_client_that_aborted_a_resume_can_go_on(page, lines):
    page.say(script(["gate", str(lines), ["say", "half"], ["hang"]]))
    resume = [resolve(page.interrupts[0], {"approved": True})]
    page.run(resume=resume, at="TEXT_MESSAGE_CONTENT", then=page.abort)
    assert page.interrupts
    assert page.say("next", resume=resume).text == "echo: next"
    assert (lines.read_text(), page.interrupts) == ("original\n", [])


def answer_call(page, call_id, **fields):
    page.messages.append({"id": "mine", "role": "tool", "toolCallId": call_id, "content": "red", **fields})


def test_a_front_end_tool_ends_the_run_as_success_and_its_result_continues_it(page):
    events = page.say(script(["client_tool"]), tools=TOOLS)
    [call] = events.of("TOOL_CALL_START")
    assert call["toolCallName"] == "confetti"
    assert events.outcome == {"type": "success", "pendingToolCallIds": [call["toolCallId"]]}
    assert page.reloaded().events.outcome == events.outcome
    answer_call(page, call["toolCallId"])
    events = page.run(tools=TOOLS)
    assert not {"TOOL_CALL_RESULT", "MESSAGES_SNAPSHOT"} & set(events.types)
    assert page.texts[2:] == ["red", "got red"]
    page.run()
    assert page.messages[2]["id"] == "mine"


def test_a_front_end_tools_error_reaches_the_agent_ahead_of_the_next_message(page):
    answer_call(
        page, page.say(script(["client_tool"]), tools=TOOLS).outcome["pendingToolCallIds"][0], error="no"
    )
    page.say("thanks")
    assert page.texts[-3:] == ["got {'error': 'no', 'content': 'red'}", "thanks", "echo: thanks"]


def test_a_new_message_declines_a_front_end_call_that_has_no_result(page):
    page.say(script(["client_tool"]), tools=TOOLS)
    assert page.say("skip it").text == "echo: skip it"
    assert page.messages[2]["metadata"] == {"runcontrol": {"outcome": "not_run"}}


def test_a_front_end_call_and_an_approval_are_answered_together(page, lines):
    events = page.say(script(["client_tool"], ["gate", str(lines)]), tools=TOOLS)
    [interrupt] = events.outcome["interrupts"]
    answer_call(page, events.of("TOOL_CALL_START")[0]["toolCallId"])
    for _ in range(2):
        assert page.run(resume=[resolve(interrupt, {"approved": True})]).text == "got red"
        assert [message["content"] for message in page.messages if message["role"] == "tool"] == [
            "red",
            "appended",
        ]
    assert lines.read_text() == "original\n"


def image(data, name="a.png"):
    source = {"type": "data", "value": base64.b64encode(data).decode(), "mimeType": "image/png"}
    return {"type": "image", "source": source, "metadata": {"filename": name}}


def test_files_reach_the_agent_and_come_back_on_a_reload(page):
    page.say([{"type": "text", "text": "read my files"}, image(b"pixels")])
    assert page.texts[1] == "[('a.png', 'image/png', b'pixels')]"
    assert page.reloaded().messages == page.messages


def test_changing_only_a_file_is_an_edit(page):
    page.say([image(b"before")])
    page.messages = [{**page.messages[0], "content": [image(b"after!")]}]
    page.run()
    assert page.texts[1:] == ["[('a.png', 'image/png', b'after!')]"]


def test_a_large_file_comes_back_as_a_handle_that_an_edit_keeps(page, api):
    api.run(page.thread, "look", files=[pb.File(name="big", media_type="text/csv", data=b"x" * 9 * 2**20)])
    page.run()
    text, file = page.messages[0]["content"]
    assert (file["type"], file["source"]["type"]) == ("document", "file")
    text["text"] = "read my files"
    assert page.run().text == "[('big', 'text/csv', b'xxxxxxxx')]"
