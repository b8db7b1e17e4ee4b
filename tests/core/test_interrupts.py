"""The contract of interrupts and resumes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.core.conftest import custom, prompt
from tests.harness import answer, decline, error_info, refused

YES, NO = {"approved": True}, {"approved": False}


@pytest.fixture
def log(tmp_path):
    """The file that gated tools append to."""
    (tmp_path / "log").touch()
    return tmp_path / "log"


def gated(api, session, log, count=1):
    run = api.run(session, script(*[["gate", str(log)]] * count)).run
    assert run.status == pb.RUN_STATUS_INPUT_REQUIRED
    return run


def outcomes(api, session):
    return [item[3][0] for item in prompt(api, session)["history"] if item[0] == "tool"]


def test_each_bad_resume_has_its_reason_and_leaves_the_interrupts_open(api, session, log):
    a, b = gated(api, session, log, 2).interrupts
    malformed = pb.ResumeEntry(interrupt_id=a.id, status="RESUME_STATUS_RESOLVED", payload_json="{")
    before = api.session(session)
    for reason, entries in [
        ("RESUME_INCOMPLETE", [answer(a, YES)]),
        ("RESUME_DUPLICATE", [answer(a, YES), answer(a, YES), answer(b, YES)]),
        ("INTERRUPT_UNKNOWN", [answer(a, YES), answer(b, YES), answer(pb.Interrupt(id="other"), YES)]),
        ("RESUME_PAYLOAD_INVALID", [malformed, answer(b, YES)]),
        ("RESUME_PAYLOAD_INVALID", [answer(a, {"approved": "yes"}), answer(b, YES)]),
        ("RESUME_PAYLOAD_INVALID", [answer(a, {**YES, "editedArgs": {"line": 1}}), answer(b, YES)]),
    ]:
        assert refused(api.start, session, resume=entries).reason == reason
    assert refused(api.start, session, "never mind").reason == "RESUME_REQUIRED"
    assert (api.session(session), log.read_text()) == (before, "")
    entries = [answer(b, NO), answer(a, {**YES, "editedArgs": {"line": "edited"}})]
    resumed = api.run(session, resume=entries)
    assert [(call.tool_call_id, call.args_json) for call in resumed.of("tool_call")] == [
        (a.tool_call.tool_call_id, '{"line":"edited"}')
    ]
    assert refused(api.start, session, resume=entries).reason == "INTERRUPT_ALREADY_ANSWERED"
    assert api.run(session, resume=entries, run_id=resumed.run_id).events == resumed.events
    assert (log.read_text(), outcomes(api, session)) == ("edited\n", ["not_run", "succeeded"])


def test_an_expired_interrupt_can_only_be_cancelled(api, session):
    (interrupt,) = api.run(session, script(["ask", None, {"expires": -1}])).run.interrupts
    assert refused(api.start, session, resume=[answer(interrupt, 1)]).reason == "INTERRUPT_EXPIRED"
    assert api.run(session, resume=[decline(interrupt)]).run.stop.cause == pb.STOP_CAUSE_DECLINED


def test_cancelling_every_entry_declines_without_calling_the_agent(api, session, log):
    run = api.run(
        session, resume=[decline(interrupt) for interrupt in gated(api, session, log, 2).interrupts]
    ).run
    assert (run.status, run.stop.method) == (pb.RUN_STATUS_CANCELLED, pb.STOP_METHOD_NOT_STARTED)
    assert (log.read_text(), outcomes(api, session)) == ("", ["not_run", "not_run"])


def test_cancel_declines_a_waiting_session_for_good(api, session, log):
    run = gated(api, session, log)
    response = api.Cancel(session_id=session)
    assert (response.stopped, list(response.session.open_interrupts)) == (True, [])
    declined = api.messages(session)
    assert declined[-1].tool_result.outcome == pb.TOOL_OUTCOME_NOT_RUN
    assert outcomes(api, session) == ["not_run"]
    assert not api.session(session).open_interrupts
    assert (
        refused(api.start, session, resume=[answer(run.interrupts[0], YES)]).reason
        == "INTERRUPT_ALREADY_ANSWERED"
    )
    api.run(session, "moving on")
    assert api.messages(session, page_size=1)[:-2] == declined


def test_of_racing_approvals_one_runs_the_tool(api, session, log):
    entries = [answer(gated(api, session, log).interrupts[0], YES)]
    reasons = []
    for stream in [api.start(session, resume=entries) for _ in range(8)]:
        try:
            stream.finish()
        except grpc.RpcError as error:
            reasons.append(error_info(error).reason)
    assert (reasons, log.read_text()) == (["INTERRUPT_ALREADY_ANSWERED"] * 7, "original\n")


def test_a_rewind_reopens_an_interrupt_under_a_new_id(api, session, log):
    asking = gated(api, session, log)
    entries = [answer(asking.interrupts[0], YES)]
    resumed = api.run(session, resume=entries).run
    assert resumed.turn_run_id == asking.run_id
    response = api.Rewind(session_id=session, before_run_id=resumed.run_id)
    assert [effect.call.name for effect in response.rewound.effects] == ["append"]
    assert refused(api.start, session, resume=entries).reason == "INTERRUPT_ALREADY_ANSWERED"
    fork = api.ForkSession(session_id=session).session
    assert refused(api.start, fork.session_id, resume=entries).reason == "INTERRUPT_UNKNOWN"
    assert log.read_text() == "original\n"
    api.run(session, resume=[answer(response.session.open_interrupts[0], YES)])
    api.run(fork.session_id, resume=[answer(fork.open_interrupts[0], YES)])
    assert log.read_text() == "original\n" * 3


def test_undoing_or_regenerating_a_resume_takes_its_whole_turn(api, session, log):
    resumed = api.run(session, resume=[answer(gated(api, session, log).interrupts[0], YES)])
    again = api.run(session, replace_run_id=resumed.run_id).run
    assert (again.status, again.previous_run_id, log.read_text()) == (
        pb.RUN_STATUS_INPUT_REQUIRED,
        "",
        "original\n",
    )
    assert api.Cancel(session_id=session, rewind=True).session.head_run_id == ""


def test_an_approved_tools_result_is_kept_when_the_agent_then_fails(api, session, log):
    (interrupt,) = api.run(session, script(["gate", str(log), ["fail"]])).run.interrupts
    assert api.run(session, resume=[answer(interrupt, YES)]).run.status == pb.RUN_STATUS_FAILED
    assert (outcomes(api, session), log.read_text()) == (["succeeded"], "original\n")


def test_a_new_message_can_decline_what_is_open(api, session, log):
    gated(api, session, log)
    history = custom(api.run(session, script(["prompt"]), on_busy="ON_BUSY_CANCEL"), "prompt")[0]["history"]
    assert history[-1][3][0] == "not_run"


def test_a_client_tools_answer_is_its_result(api, session):
    (interrupt,) = api.run(
        session, script(["client_tool"]), tools=[pb.ClientTool(name="pick")]
    ).run.interrupts
    api.run(session, resume=[answer(interrupt, {"picked": 2})])
    assert prompt(api, session)["history"][-1][3] == ["succeeded", {"picked": 2}]


def test_a_client_tools_large_answer_becomes_a_blob(api, session):
    (interrupt,) = api.run(
        session, script(["client_tool"]), tools=[pb.ClientTool(name="read")]
    ).run.interrupts
    (result,) = api.run(session, resume=[answer(interrupt, "x" * 2**21)]).of("tool_result")
    assert json.loads(api.blob(session, result.result_blob.blob_id)) == "x" * 2**21


def test_a_denied_call_is_closed_although_its_answer_is_secret(api, session):
    (interrupt,) = api.run(session, script(["secret_gate"])).run.interrupts
    resumed = api.run(session, resume=[answer(interrupt, {**NO, "pin": "hunter2"})])
    assert "declined" in resumed.of("tool_result")[0].result_json
    assert "hunter2" not in str(resumed.events)


def test_a_secret_reaches_the_agent_and_nothing_else(api, server, session):
    schema = {"type": "string", "minLength": 12}
    (interrupt,) = api.run(session, script(["ask", schema, {"secret": True}])).run.interrupts
    with pytest.raises(grpc.RpcError) as caught:
        api.run(session, resume=[answer(interrupt, "hunter2")])
    resumed = api.run(session, resume=[answer(interrupt, "hunter2-hunter2")])
    assert custom(resumed, "answered") == [len('"hunter2-hunter2"')]
    assert (
        api.run(session, resume=[answer(interrupt, "hunter2-hunter2")], run_id=resumed.run_id).run
        == resumed.run
    )
    assert "hunter2" not in f"{caught.value.details()} {resumed.events} {server.log}"


def test_a_schema_cannot_stall_the_server(api, session):
    (interrupt,) = api.run(session, script(["ask", {"type": "string", "pattern": "^(a+)+$"}])).run.interrupts
    slow = api.start(session, resume=[answer(interrupt, "a" * 60 + "b")])
    assert api.run(f"{session}-other", "hi").text == "echo: hi"
    assert refused(lambda: slow).reason == "RESUME_PAYLOAD_INVALID"
    assert api.run(session, resume=[answer(interrupt, "aa")]).run.status == pb.RUN_STATUS_COMPLETED


def test_a_schemas_remote_reference_is_not_fetched(api, session):
    class Anything(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(True).encode())

    with HTTPServer(("127.0.0.1", 0), Anything) as schemas:
        threading.Thread(target=schemas.serve_forever, daemon=True).start()
        schema = {"$ref": f"http://127.0.0.1:{schemas.server_port}/schema"}
        (interrupt,) = api.run(session, script(["ask", schema])).run.interrupts
        assert refused(api.start, session, resume=[answer(interrupt, 1)]).reason == "RESUME_PAYLOAD_INVALID"
        schemas.shutdown()


@pytest.mark.parametrize("how", ["cancel", "resume"])
def test_a_call_that_was_under_way_around_a_declined_one_is_not_said_to_have_not_run(api, session, log, how):
    run = api.run(session, script(["begin_tool", "sub_agent"], ["gate", str(log)])).run
    if how == "cancel":
        api.Cancel(session_id=session)
    else:
        api.run(session, resume=[decline(run.interrupts[0])])
    assert sorted(outcomes(api, session)) == ["not_run", "unknown"]
    rewound = api.Rewind(session_id=session, before_run_id=run.run_id).rewound
    assert [(effect.call.name, effect.outcome) for effect in rewound.effects] == [
        ("sub_agent", pb.TOOL_OUTCOME_UNKNOWN)
    ]
