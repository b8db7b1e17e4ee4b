"""A session of ADK's REST API is an ordinary one, and its callers get RunControl's promises."""

import json
import os
import random
import signal
import subprocess
import sys
from base64 import b64encode, urlsafe_b64decode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adk_rest.support import Conversation, calls, frames, parts, responding
from tests.harness import YES, answer, eventually, new_id
from tests.providers import Call, Hold, HttpError, Result

MIB = 1 << 20


def events_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line)


def texts(events):
    return [(event["author"], text) for event in events for text in parts([event], "text")]


def test_turns_by_grpc_and_by_rest_make_one_conversation(http, api):
    user, name = new_id(), f"team/{new_id()}"
    first = api.run(name, "By gRPC", user_id=user)
    assert not first.of("custom")
    session = Conversation(http, "shop", user, name)
    session.path = session.path.replace(name, name.replace("/", "%2F"))
    assert [each["id"] for each in http.get(f"/apps/shop/users/{user}/sessions").json()] == [name]
    assert http.post(session.path).status_code == 409
    second = session.run("By REST")
    said = [message.text for message in api.messages(name) if message.role != pb.ROLE_REASONING]
    assert said == ["By gRPC", first.text, "By REST", parts(second, "text")[-1]]
    events = session.get()["events"]
    assert [text for _, text in texts(events) if text not in ("Hm.", "")] == said
    assert events[-1] == second[-1]
    assert session.rewind(events[0]["invocationId"]).json()["events"] == []
    assert Conversation(http, "team", user, name).post("/run", "Hi").status_code == 404


def test_one_id_can_be_that_of_many_users_and_apps(http, api):
    id = new_id()
    sessions = [Conversation(http, app, user, id) for app in ("shop", "desk") for user in ("a", "b")]
    for number, session in enumerate(sessions):
        session.create(n=number)
    assert [api.state(session.name)["n"] for session in sessions] == [0, 1, 2, 3]


@pytest.mark.parametrize("how", ["drop", "cancel", "rewind"])
def test_a_stop_ends_a_blocking_tool(shop, api, tmp_path, how):
    ticks = tmp_path / "ticks"
    with shop.stream(calls(("tick", {"path": str(ticks)}))) as response:
        events = events_of(response)
        run_id = next(events)["invocationId"]
        eventually(ticks.exists)
        if how == "cancel":
            assert api.Cancel(session_id=shop.name, run_id=run_id).stopped
        elif how == "rewind":
            assert shop.rewind(run_id).json()["events"] == []
        if how != "drop":
            *_, last = events
            assert last["errorCode"] == "INVOCATION_ABORTED"
            assert parts([last], "functionResponse")[0]["name"] == "tick"
    assert api.watch(shop.name, run_id).finish().status == pb.RUN_STATUS_CANCELLED
    ticks.unlink()
    shop.run("Go on")
    assert not ticks.exists()
    events = shop.get()["events"]
    assert len(parts(events, "functionCall")) == len(parts(events, "functionResponse")) == (how != "rewind")


def test_a_newer_message_follows_a_dropped_stream_whose_text_is_kept(shop, stand_in):
    with stand_in.script([["Half ", Hold()], ["Whole"]], when=shop.user):
        with shop.stream(shop.user) as response:
            assert parts([next(events_of(response))], "text") == ["Half "]
        shop.run("Again")
    assert texts(shop.get()["events"])[1:] == [("clerk", "Half "), ("user", "Again"), ("clerk", "Whole")]


def test_a_dropped_stream_stops_its_run_although_a_newer_message_came_first(shop, api, stand_in):
    hold = Hold()
    with stand_in.script([["Half ", hold], ["Whole"]], when=shop.user), ThreadPoolExecutor() as pool:
        with shop.stream(shop.user) as response:
            events = events_of(response)
            run_id = next(events)["invocationId"]
            newer = pool.submit(shop.run, "Again")
            api.watch(shop.name, run_id).until("run_stopping")
        assert hold.left.wait(60)
        assert parts(newer.result(), "text") == ["Whole"]


def test_a_stopped_invocation_goes_on_by_its_id(shop, api, stand_in):
    hold, noting = Hold(), Call("note", {"key": "k", "value": "v"})
    with stand_in.script([[noting], [hold], ["Done"]], when=shop.user):
        with shop.stream(shop.user) as response:
            run_id = next(events := events_of(response))["invocationId"]
            assert hold.reached.wait(60)
            api.Cancel(session_id=shop.name)
            list(events)
        (event,) = shop.run(invocationId=run_id)
    assert (event["invocationId"], parts([event], "text")) == (run_id, ["Done"])
    assert len(shop.get()["events"]) == 4


def test_a_stream_outlives_its_worker_and_repeats_no_event(shop, stand_in):
    hold = Hold()
    with (
        stand_in.script([[Call("process")], [hold], ["Done"]], when=shop.user) as script,
        shop.stream(shop.user, stateDelta={"a": 1}) as response,
    ):
        assert hold.reached.wait(60)
        os.kill(script.requests[-1].entries[-1].value["id"], signal.SIGKILL)
        events = [event for event in events_of(response) if not event.get("partial")]
    assert events == shop.get()["events"][1:]
    assert len(events) == 3


def test_a_rewind_restores_initial_and_shared_state_and_artifacts(http):
    shop = Conversation(http, "shop", new_id(), "s").create(**{"a": 1, "user:b": 2})
    events = shop.run(calls(("save", {"name": "f", "text": "x"})), stateDelta={"a": 3, "user:b": 4, "c": 5})
    assert shop.rewind(events[0]["invocationId"]).json()["state"] == {"a": 1, "user:b": 2}
    assert http.get(f"{shop.path}/artifacts").json() == []


def test_a_change_waits_for_the_run_and_does_not_break_it(shop, http, stand_in):
    hold = Hold()
    with stand_in.script([["One ", hold, "two"]], when=shop.user), ThreadPoolExecutor() as threads:
        with shop.stream(shop.user) as response:
            next(events := events_of(response))
            patched = threads.submit(http.patch, shop.path, json={"stateDelta": {"a": 1}})
            assert shop.get()["state"] == {}
            hold.release()
            assert parts(list(events)[-1:], "text")[0] == "One two"
        assert patched.result().json()["state"] == {"a": 1, "last_answer": "One two"}


def test_a_response_that_comes_before_the_runs_end_answers_its_interrupt(shop, api, stand_in):
    hold = Hold()
    replies = [[Call("order", {"item": "tea"})], ["Ordered", hold], ["Sent"]]
    with (
        stand_in.script(replies, when=shop.user),
        ThreadPoolExecutor() as threads,
        shop.stream(shop.user) as response,
    ):
        events = events_of(response)
        (call,) = parts([next(event for event in events if not event.get("partial"))], "functionCall")
        assert hold.reached.wait(60)
        answered = threads.submit(shop.run, responding(call, {"status": "sent"}))
        shop.get()
        hold.release()
        assert "errorCode" not in list(events)[-1]
        assert parts(answered.result(), "text") == ["Sent"]
    (result,) = (message.tool_result for message in api.messages(shop.name) if message.role == pb.ROLE_TOOL)
    assert json.loads(result.result_json) == {"status": "sent"}


def test_a_second_message_lets_the_step_finish_and_is_answered(shop, api, tmp_path):
    ticks = tmp_path / "ticks"
    with ThreadPoolExecutor() as threads:
        first = threads.submit(shop.run, calls(("tick", {"path": str(ticks)})))
        eventually(ticks.exists)
        second = threads.submit(shop.run, "Never mind")
        api.watch(shop.name).until("run_stopping")
        ticks.with_suffix(".stop").touch()
    assert parts(first.result(), "functionResponse")[0]["response"] == {"ticked": True}
    assert first.result()[-1]["errorCode"] == "INVOCATION_ABORTED"
    assert shop.get()["events"][-1:] == second.result()


def test_a_command_takes_the_sessions_name(http, server):
    session = Conversation(http, "shop", f"{new_id()}@example.com", "a b").create()
    session.run("Hello there")
    program = Path(sys.executable).with_name("runcontrol")
    env = os.environ | {"RUNCONTROL_ADDRESS": server.address}
    assert "Hello there" in subprocess.check_output([program, "messages", session.name], env=env, text=True)


def test_either_edge_answers_the_others_confirmation_and_only_once(shop, api, http):
    api.run(shop.name, calls(("pay", {"amount": 1})))
    request = parts(shop.get()["events"], "functionCall")[-1]
    http.patch(f"/apps/shop/users/{shop.user}/memory", json={"sessionId": "s"}).raise_for_status()
    confirmed = responding(request, {"confirmed": True})
    assert parts(shop.run(confirmed), "functionResponse")[0]["response"] == {"paid": 1}
    assert shop.post("/run", confirmed).status_code == 409

    first, _ = parts(shop.run(calls(("pay", {"amount": 2}), ("pay", {"amount": 3}))), "functionCall")[-2:]
    shop.run(responding(first, {"confirmed": True}))
    (interrupt,) = api.session(shop.name).open_interrupts
    http.patch(shop.path, json={"stateDelta": {"a": 1}}).raise_for_status()
    api.run(shop.name, resume=[answer(interrupt, YES)])
    results = [
        json.loads(m.tool_result.result_json) for m in api.messages(shop.name) if m.role == pb.ROLE_TOOL
    ]
    assert results == [{"paid": 1}, {"paid": 2}, {"paid": 3}]


def test_a_confirmation_outlasts_messages_by_rest_and_counts_once(shop, api):
    def confirmation():
        request = parts(shop.run(calls(("pay", {"amount": 1}))), "functionCall")[-1]
        return responding(request, {"confirmed": True})

    cancelled = confirmation()
    api.Cancel(session_id=shop.name)
    superseded = confirmation()
    api.run(shop.name, "By gRPC", on_busy="ON_BUSY_CANCEL")
    passed_over = confirmation()
    shop.run("What is this for?")
    assert [shop.post("/run", each).status_code for each in (cancelled, superseded)] == [409, 409]
    with ThreadPoolExecutor() as threads:
        answers = threads.map(lambda _: shop.post("/run", passed_over).status_code, range(3))
    assert sorted(answers) == [200, 409, 409]
    assert [each.tool_result.result_json for each in api.messages(shop.name)].count('{"paid":1}') == 1


def test_a_confirmation_that_was_passed_over_is_answered_in_a_fork_and_after_a_rewind(shop, api):
    request = parts(shop.run(calls(("pay", {"amount": 1}))), "functionCall")[-1]
    message = shop.run("What is this for?")[0]["invocationId"]
    fork = Conversation(shop.http, "shop", shop.user, "fork")
    api.ForkSession(session_id=shop.name, new_session_id=fork.name)
    shop.rewind(message).raise_for_status()
    for session in shop, fork:
        events = session.run(responding(request, {"confirmed": True}))
        assert parts(events, "functionResponse")[0]["response"] == {"paid": 1}


def test_the_model_is_told_when_a_late_confirmations_call_was_cut_off(shop, api, stand_in, tmp_path):
    ticks = tmp_path / "ticks"
    request = parts(shop.run(calls(("tick_if_allowed", {"path": str(ticks)}))), "functionCall")[-1]
    shop.run("What is this for?")
    with shop.stream(responding(request, {"confirmed": True})):
        eventually(ticks.exists)
        api.Cancel(session_id=shop.name)
    with stand_in.script([["Done"]], when=shop.user) as script:
        shop.run(shop.user)
    (result,) = (entry.value for entry in script.requests[-1].entries if isinstance(entry, Result))
    in_ledger = [each.tool_result for each in api.messages(shop.name) if each.role == pb.ROLE_TOOL][-1]
    assert (in_ledger.outcome, json.loads(in_ledger.result_json)) == (pb.TOOL_OUTCOME_UNKNOWN, result)


def test_an_upload_during_a_run_is_made_at_once(shop, http, api, stand_in):
    hold, artifacts = Hold(), f"{shop.path}/artifacts"
    with stand_in.script([["One ", hold, "two"]], when=shop.user), shop.stream(shop.user) as response:
        run_id = next(events := events_of(response))["invocationId"]
        for name in "a", "a", "b":
            http.post(artifacts, json={"filename": name, "artifact": {"text": name}}).raise_for_status()
        http.delete(f"{artifacts}/b").raise_for_status()
        assert (http.get(artifacts).json(), http.get(f"{artifacts}/a/versions").json()) == (["a"], [0, 1])
        hold.release()
        assert parts(list(events)[-1:], "text")[0] == "One two"
    (loaded,) = parts(shop.run(calls(("load", {"name": "a"}))), "functionResponse")
    assert loaded["response"] == {"part": {"text": "a"}}
    shop.rewind(run_id).raise_for_status()
    assert http.get(artifacts).json() == []


def test_a_credential_is_neither_stored_nor_shown(shop, api):
    request = parts(shop.run(calls(("sign_in", {}))), "functionCall")[-1]
    credential = {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": "the-users-key"}}
    events = shop.run(responding(request, request["args"]["authConfig"] | credential))
    assert parts(events, "functionResponse")[0]["response"] == {"key_length": 13}
    stored = api.watch(shop.name, api.session(shop.name).head_run_id)
    stored.finish()
    assert "-key" not in f"{shop.get()} {stored.events}"


@pytest.mark.parametrize("name", ["quiet", "loud"])
def test_partial_events_store_no_temp_state(http, api, name):
    desk = Conversation(http, "desk", new_id(), "s").create()
    events = frames(desk.post("/run_sse", calls(("transfer_to_agent", {"agent_name": name})), streaming=True))
    assert events[-2]["partial"]
    assert events[-2]["author"] == name
    stored = api.watch(desk.name, events[0]["invocationId"])
    stored.finish()
    assert "never stored" not in str(stored.events)


def test_a_turn_is_regenerated_as_its_caller_sent_it(shop, api):
    message = ["One", {"fileData": {"fileUri": "gs://a/b", "mimeType": "image/png"}}, "two"]
    api.run(shop.name, replace_run_id=shop.run(*message)[0]["invocationId"])
    assert shop.get()["events"][0]["content"] == shop.body(*message)["newMessage"]


def test_a_providers_failure_is_named(shop, stand_in):
    with stand_in.script(lambda request: [HttpError(400)], when=shop.user):
        assert "400" in shop.post("/run", shop.user).json()["detail"]
        assert frames(shop.post("/run_sse", "Again"))[-1]["error_details"]["error_type"] == "PROVIDER_ERROR"


def test_large_events_and_artifacts_arrive_whole(shop, http):
    text = 'é"' * (2 * MIB)
    for route in "/run", "/run_sse":
        response = shop.post(route, calls(("large", {"size": len(text)})))
        events = frames(response) if route == "/run_sse" else response.json()
        assert parts(events, "functionResponse")[0]["response"]["text"] == text
        assert shop.get()["events"][1:] == events
        shop.rewind(events[0]["invocationId"]).raise_for_status()
    data = random.Random(1).randbytes(2 * MIB + 1)
    for name, part in ("text", {"text": text}), ("data", {"inlineData": {"data": b64encode(data).decode()}}):
        http.post(f"{shop.path}/artifacts", json={"filename": name, "artifact": part}).raise_for_status()
    assert http.get(f"{shop.path}/artifacts/text").json() == {"text": text}
    assert urlsafe_b64decode(http.get(f"{shop.path}/artifacts/data").json()["inlineData"]["data"]) == data


def test_a_bad_request_is_told_its_cause_and_changes_nothing(shop, http, api):
    stranger = responding({"id": "c1", "name": "pay"}, {})
    sessions, artifacts = shop.path.rpartition("/")[0], f"{shop.path}/artifacts"
    nested = b'{"stateDelta": {"a": ' + b"[" * 200 + b"]" * 200 + b"}}"
    headers = {"content-type": "application/json"}
    for response, status, cause in [
        (shop.post("/run"), 400, "requires either"),
        (shop.post("/run", newMessage={"parts": []}), 400, "No parts"),
        (shop.post("/run", {"functionCall": {"name": "pay"}}), 400, "cannot contain function calls"),
        (shop.post("/run", "Hi", stranger), 400, "both function responses and text"),
        (shop.post("/run_sse", stranger), 400, "Function call not found"),
        (shop.post("/run_sse", "x" * 4 * MIB), 400, "the limit is"),
        (shop.post("/run", "Hi", sessionId="x" * 300), 404, "Session not found"),
        (http.post(sessions, json={"sessionId": "x" * 300}), 400, "the limit is 256"),
        (http.post(sessions, json={"events": [{"author": "user", "timestamp": 1e30}]}), 400, "in seconds"),
        (http.post("/apps/missing/users/u/sessions"), 404, "desk, flow, shop, store, team"),
        (http.post(artifacts, json={"filename": "", "artifact": {"text": ""}}), 400, "filename is required"),
        (http.patch(shop.path, json={"stateDelta": {"a": "x" * 4 * MIB}}), 400, "the limit is"),
        (http.patch(shop.path, json={"stateDelta": {"a": [0] * 600_000}}), 413, "commas"),
        (http.patch(shop.path, content=nested, headers=headers), 422, "nested more than 128"),
        (http.patch(shop.path, content=b"{", headers=headers), 422, "JSON decode error"),
        (http.get(f"{shop.path}%00"), 404, "Session not found"),
    ]:
        assert (response.status_code, cause in str(response.json()["detail"])) == (status, True), (
            response.text
        )
    assert api.session(shop.name).last_sequence == 0
    assert len(http.get(sessions).json()) == 1
