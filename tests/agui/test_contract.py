"""Refusals and framing, which a well-behaved client would hide."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from tests.agents.scripted import script
from tests.agui.fronts import body, cancel, resolve, user
from tests.harness import YES

pytestmark = pytest.mark.xdist_group("agui")


def test_each_violation_has_its_code_and_leaves_the_interrupts_open(post, lines):
    approval, expired = post(user(script(["gate", str(lines)], ["ask", None, {"expires": -1}]))).outcome[
        "interrupts"
    ]
    assert expired["expiresAt"].endswith("Z")
    good = [resolve(approval, YES), cancel(expired)]
    for code, resume in {
        "RESUME_INCOMPLETE": good[:1],
        "RESUME_DUPLICATE": [*good, good[0]],
        "INTERRUPT_UNKNOWN": [*good, cancel({"id": "made-up"})],
        "INTERRUPT_EXPIRED": [good[0], resolve(expired, 1)],
        "RESUME_PAYLOAD_INVALID": [resolve(approval, {**YES, "editedArgs": {"line": 1}}), good[1]],
    }.items():
        events = post(resume=resume)
        assert (events.types, events.error) == (["RUN_ERROR"], code)
        assert events[0]["metadata"]["runcontrol"]["interrupt_id"] in (
            approval["id"],
            expired["id"],
            "made-up",
        )
    assert post(user("something else")).error == "RESUME_REQUIRED"
    assert lines.read_text() == ""
    assert post(resume=good).outcome == post(resume=good[::-1]).outcome == {"type": "success"}
    assert (
        post(resume=[resolve(approval, {"approved": False}), good[1]]).error == "INTERRUPT_ALREADY_ANSWERED"
    )
    assert lines.read_text() == "original\n"


@pytest.mark.parametrize("undo", ["declined", "rewound"])
def test_an_approval_for_what_was_declined_or_rewound_is_refused(post, api, session, lines, undo):
    resume = [resolve(post(user(script(["gate", str(lines)])), runId="asks").outcome["interrupts"][0], YES)]
    if undo == "declined":
        api.Cancel(session_id=session)
    else:
        post(resume=resume)
        api.Rewind(session_id=session, to_run_id="asks")
    before = lines.read_text()
    assert post(resume=resume).error == "INTERRUPT_ALREADY_ANSWERED"
    assert lines.read_text() == before


def test_racing_identical_resumes_all_see_the_one_run(post, lines):
    [interrupt] = post(user(script(["gate", str(lines), ["say", "done"]]))).outcome["interrupts"]
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda _: post(resume=[resolve(interrupt, YES)]), range(8)))
    assert [(stream.text, stream.outcome) for stream in streams] == [("done", {"type": "success"})] * 8
    assert lines.read_text() == "original\n"


def test_a_replay_does_not_offer_an_interrupt_that_has_been_answered(post, lines):
    resume = [resolve(post(user(script(["gate", str(lines), ["ask"]]))).outcome["interrupts"][0], YES)]
    [second] = post(resume=resume).outcome["interrupts"]
    assert post(resume=resume).outcome["interrupts"] == [second]
    post(resume=[resolve(second, 1)])
    assert post(resume=resume).outcome == {"type": "success"}


def test_a_secret_answer_can_be_repeated_and_is_never_stored(post, api, session):
    [interrupt] = post(user(script(["ask", None, {"secret": True, "metadata": 5}]))).outcome["interrupts"]
    assert interrupt["metadata"] == {"value": 5, "runcontrol": {"secret": True}}
    for _ in range(2):
        events = post(resume=[resolve(interrupt, "hunter2")])
        assert events.custom("answered") == [9]
    stream = api.watch(session, events[0]["metadata"]["runcontrol"]["runId"])
    stream.finish()
    assert "hunter2" not in str(stream.events)


def test_a_thread_belongs_to_one_agent(post):
    post(user("hello"))
    assert post(agent="toolless").error == post(user("again"), agent="toolless").error == "AGENT_MISMATCH"


def test_hydrating_an_unknown_thread_creates_nothing(post, api, session):
    assert post().types == ["RUN_STARTED", "MESSAGES_SNAPSHOT", "RUN_FINISHED"]
    assert api.CreateSession(session_id=session, agent="toolless").session.agent == "toolless"


def test_what_cannot_be_used_is_a_warning_and_no_url_is_fetched(post):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = {"type": "url", "value": f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"}
        events = post(
            user([{"type": "image", "source": source}]),
            agent="toolless",
            tools=[{"name": "confetti", "description": ""}],
            state=[1],
            fromTheFuture=True,
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert sorted(events.warnings) == ["PART_SKIPPED", "STATE_IGNORED", "TOOLS_IGNORED"]
    assert events.text == "echo: (An attachment that could not be read)"


def test_a_quiet_stream_gets_comments_and_closing_it_cancels_the_run(http, api, session):
    with http.stream("POST", "/agui/main", json=body(session, user(script(["hang"])), runId="r")) as response:
        received = b""
        for chunk in response.iter_bytes():
            if b"\n\n: keep-alive\n\n" in (received := received + chunk):
                break
    assert b"\r" not in received
    assert api.watch(session, "r").finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED


def data(value):
    return [{"type": "image", "source": {"type": "data", "value": value, "mimeType": "image/png"}}]


MALFORMED = {
    "is not valid JSON": lambda: b"{",
    "utf-8": lambda: b'"\xff"',
    "nested more than 128": lambda: b"[" * 100_000,
    "body is not valid: Input should be": lambda: b"[]",
    "runId is not valid": lambda: {"threadId": "t", "messages": []},
    "threadId is required": lambda: body(""),
    "threadId has a control character": lambda: body("a\nb"),
    "messages.0 is not valid": lambda: body("t", {"id": "1", "role": "wizard"}),
    "resume.0.status": lambda: body("t", resume=[{"interruptId": "i", "status": "maybe"}]),
    "content.0.image.source is not valid": lambda: body("t", user([{"type": "image"}])),
    "an id of its own": lambda: body("t", user("a", "1"), user("b", "1")),
    "not base64": lambda: body("t", user(data("%"))),
    "needs text": lambda: body("t", user("")),
    "the limit is 3145728": lambda: body("t", user("x" * (limits.EVENT + 1))),
    "over 16 new": lambda: body("t", *(user("a") for _ in range(17))),
    "over 2000000": lambda: b"[" + b"0," * limits.AGUI_MARKS + b"0]",
    "over 100000": lambda: body("t", user([0] * limits.AGUI_ITEMS)),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_malformed_input_is_an_http_error_that_names_the_cause(http, api, cause):
    content = MALFORMED[cause]()
    content = content if isinstance(content, bytes) else json.dumps(content)
    response = http.post("/agui/main", content=content, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["reason"]) == (400, "INVALID_FIELD")
    assert cause in response.json()["message"]
    assert "t" not in [found.session_id for found in api.ListSessions().sessions]


def test_a_body_may_start_with_a_byte_order_mark(http, session):
    content = json.dumps(body(session, user("hi"))).encode("utf-8-sig")
    assert http.post("/agui/main", content=content, headers={"content-type": "application/json"}).is_success


def test_an_unknown_agent_is_not_found(http):
    response = http.post("/agui/nobody", json=body("t"))
    assert (response.status_code, response.json()["reason"]) == (404, "AGENT_NOT_FOUND")
