"""An imported session is an ordinary one."""

import json
import sqlite3
from contextlib import closing

import httpx
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.auth.support import token_of
from tests.harness import NO, answer
from tests.importing.stores import restore
from tests.providers import User


@pytest.fixture
def source(tenant, tmp_path):
    uri = restore("1.40.0-sqlite", tmp_path)
    tenant.take(tmp_path)
    return uri


def said(provider):
    return [entry.text for entry in provider.requests[-1].entries if isinstance(entry, User)]


def test_invocations_are_runs_with_their_ids_times_and_messages(tenant, source, adk):
    session, (_, events) = "shop/ann/plain", adk("sessions", source)["ann", "plain"]
    runs = tenant.runs(session)
    assert [run.run_id for run in runs] == list(dict.fromkeys(event["invocationId"] for event in events))
    assert tenant.session(session).create_time.ToMilliseconds() == int(events[0]["timestamp"] * 1000)
    assert tenant.session(session).update_time.ToMilliseconds() == int(events[-1]["timestamp"] * 1000)
    assert (runs[1].usage.input_tokens, runs[1].usage.output_tokens, runs[1].usage.tool_calls) == (30, 6, 1)
    question, thought, reply, _, call, result, *_, picture, _, _ = tenant.messages(session)
    assert (question.message_id, question.text) == (events[0]["id"], "hello from Köln")
    assert (thought.role, reply.author, reply.text) == (pb.ROLE_REASONING, "shop", "You said hello from Köln")
    assert json.loads(call.tool_calls[0].args_json) == {"key": "cart", "value": "apples"}
    assert json.loads(result.tool_result.result_json) == {"remembered": "cart"}
    assert tenant.blob(session, picture.files[0].blob_id) == b"\x89PNG\r\n\x1a\n\xff\xfe"


def test_a_turn_can_be_rewound_edited_and_forked(tenant, source, provider):
    session = "shop/ann/plain"
    hello, apples, _, spring, *_ = tenant.runs(session)
    fork = tenant.ForkSession(session_id=session, at_run_id=hello.run_id).session.session_id
    tenant.run(fork, "in the fork")
    assert said(provider) == ["hello from Köln", "in the fork"]
    assert "cart" not in tenant.state(fork)

    rewound = tenant.Rewind(session_id=session, before_run_id=spring.run_id).rewound
    assert [effect.call.name for effect in rewound.effects] == ["remember"]
    state = {"plan": "gold", "user:tier": "first", "user:city": "Paris"}
    assert tenant.state(session) == {**state, "cart": "apples"}

    tenant.run(session, "no apples", replace_run_id=apples.run_id)
    assert said(provider) == ["hello from Köln", "no apples"]
    assert tenant.state(session) == state


def test_a_rewind_takes_a_shared_value_back_and_a_later_import_leaves_that(tenant, source):
    session = "shop/ann/a%2Fb 100%25"
    tenant.Rewind(session_id=session, before_run_id=tenant.runs(session)[-1].run_id)
    tenant.run("shop/bob/plain", "hello", state_json='{"app:sale": "winter"}')
    output = tenant.take(source)
    assert "Kept RunControl's 'user:city' for user 'ann'" in output
    assert "Kept RunControl's 'app:sale' for app 'shop'" in output
    assert tenant.state(session) == {"user:tier": "first", "user:city": "Oslo", "app:sale": "winter"}


def test_what_adk_had_rewound_is_a_branch_that_can_be_restored(tenant, source, provider):
    session = "shop/di/rewound"
    runs = tenant.runs(session)
    assert [run.rewound for run in runs] == [False, True, True, False, False, True, False]
    tenant.Rewind(session_id=session, to_run_id=runs[2].run_id)
    tenant.run(session, "back")
    assert tenant.state(session)["cart"] == "volcanoes"
    assert ["volcanoes" in text for text in said(provider)] == [False, True, False, False]


def test_a_rewind_into_a_summary_brings_the_messages_back(tenant, source, provider):
    session = "shop/di/compacted"
    tenant.run(session, "next")
    assert "volcanoes" not in str(provider.requests[-1].entries)
    tenant.run(session, "instead", replace_run_id=tenant.runs(session)[1].run_id)
    assert said(provider) == ["volcanoes one", "instead"]


def test_confirmations_are_interrupts(tenant, source):
    def outcomes(session):
        return [each.tool_result.outcome for each in tenant.messages(session) if each.role == pb.ROLE_TOOL]

    assert outcomes("shop/cy/approved") == [pb.TOOL_OUTCOME_SUCCEEDED]
    assert outcomes("shop/cy/denied") == outcomes("shop/cy/ignored") == [pb.TOOL_OUTCOME_NOT_RUN]
    (interrupt,) = tenant.session("shop/cy/waiting").open_interrupts
    assert (interrupt.reason, interrupt.tool_call.args_json) == ("tool_call", '{"amount":7}')

    asked, answered = tenant.runs("shop/cy/approved")
    assert (asked.status, answered.turn_run_id) == (pb.RUN_STATUS_INPUT_REQUIRED, asked.run_id)
    (again,) = tenant.Rewind(session_id=asked.session_id, to_run_id=asked.run_id).rewound.reopened_interrupts
    assert tenant.run(asked.session_id, resume=[answer(again, NO)]).run.status == pb.RUN_STATUS_COMPLETED
    assert outcomes(asked.session_id) == [pb.TOOL_OUTCOME_NOT_RUN]


def test_an_approved_call_without_a_result_is_in_doubt(tenant, tmp_path):
    source = restore("1.40.0-sqlite", tmp_path)
    with closing(sqlite3.connect(source.removeprefix("sqlite:///"))) as connection, connection:
        connection.execute(
            "DELETE FROM events WHERE event_data LIKE '%refunded%' OR event_data LIKE '%is done%'"
        )
    tenant.take(source)
    assert tenant.runs("shop/cy/approved")[-1].status == pb.RUN_STATUS_FAILED
    assert tenant.messages("shop/cy/approved")[-1].tool_result.outcome == pb.TOOL_OUTCOME_UNKNOWN


def test_a_call_without_a_result_is_in_doubt_and_never_runs_again(tenant, source):
    (run,) = tenant.runs("shop/bob/cut")
    assert run.failure.message == "ADK has no result for the call of remember"
    assert tenant.messages(run.session_id)[-1].tool_result.outcome == pb.TOOL_OUTCOME_UNKNOWN
    assert "This turn was imported" in tenant.run(run.session_id, proceed=True).run.failure.message
    assert "cart" not in tenant.state(run.session_id)


def test_artifacts_move_with_their_turns(tenant, source):
    session = "shop/di/files"

    def contents():
        return {each.name: tenant.blob(session, each.blob_id) for each in tenant.session(session).artifacts}

    assert contents() == {"notes.txt": b"second", "up.csv": b"a,b", "user:profile.txt": b"Di"}
    runs = tenant.runs(session)
    tenant.Rewind(session_id=session, before_run_id=runs[-1].run_id)
    assert "up.csv" in contents()
    tenant.Rewind(session_id=session, to_run_id=runs[0].run_id)
    assert contents() == {"notes.txt": b"first", "user:profile.txt": b"Di"}
    (result,) = tenant.run(session, 'call load {"name": "notes.txt"}').of("tool_result")
    assert json.loads(result.result_json) == {"text": "first"}


def test_adks_rest_api_shows_the_sessions_and_goes_on_with_them(tenant, source, adk, provider):
    headers = {"authorization": f"Bearer {token_of(tenant.name)}"}
    with httpx.Client(base_url=tenant.server.http, headers=headers, timeout=60) as http:
        sessions = adk("sessions", source)
        for (user, id), (state, events) in sessions.items():
            if "/" not in id:
                shown = http.get(f"/apps/shop/users/{user}/sessions/{id}").json()
                assert (shown["id"], shown["state"]) == (id, state)
                in_conversation = {run.run_id for run in tenant.runs(f"shop/{user}/{id}") if not run.rewound}
                kept = [
                    each
                    for each in events
                    if (id not in ("rewound", "files") or each["invocationId"] in in_conversation)
                    and "rewindBeforeInvocationId" not in each["actions"]
                ]
                assert shown["events"] == kept, id

        rewind = {"rewind_before_invocation_id": sessions["ann", "plain"][1][2]["invocationId"]}
        assert len(http.post("/apps/shop/users/ann/sessions/plain/rewind", json=rewind).json()["events"]) == 2

        (request,) = {
            id for each in sessions["cy", "waiting"][1] for id in each.get("longRunningToolIds", ())
        }
        confirmed = {"id": request, "name": "adk_request_confirmation", "response": {"confirmed": True}}
        message = {"role": "user", "parts": [{"functionResponse": confirmed}]}
        body = {"appName": "shop", "userId": "cy", "sessionId": "waiting", "newMessage": message}
        first, *_ = http.post("/run", json=body).json()
        assert first["content"]["parts"][0]["functionResponse"]["response"] == {"refunded": 7}
