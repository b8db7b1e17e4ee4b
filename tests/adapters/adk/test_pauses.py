"""Confirmations, input, long-running tools and credentials."""

import json
import os
import signal
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.adk.conftest import ASKS, TOKEN, result_of
from tests.conformance.script import script
from tests.conformance.talk import (
    SUCCEEDED,
    call,
    custom,
    last_prompt,
    lines,
    outcomes,
    results,
)
from tests.harness import NO, YES, answer, decline, new_id


@pytest.mark.parametrize(("given", "days"), [({}, ["1"]), ({"payload": {"days": 3}}, ["3"]), (NO, [])])
def test_a_tool_asks_for_its_own_confirmation(solo, path, given, days):
    (interrupt,) = solo.ask(script([call("book", path=path)]))
    assert (interrupt.message, json.loads(interrupt.metadata_json)) == (
        "How many days?",
        {"payload": {"days": 1}},
    )
    solo.run(resume=[answer(interrupt, YES | given)])
    assert lines(path) == days
    assert ("booked" if days else "declined") in results(solo.next_prompt())[0]


@pytest.mark.parametrize("schema", [{"type": "integer"}, {"type": "NOT A TYPE"}])
def test_the_model_asks_for_input_beside_another_call(solo, schema):
    ask = call("adk_request_input", message="How many?", response_schema=schema)
    (interrupt,) = solo.ask(script([ask, call("echo", text="a", seconds=0)], [["say", "done"]]))
    assert (interrupt.reason, interrupt.message) == ("input_required", "How many?")
    assert solo.run(resume=[answer(interrupt, 7)]).text == "done"
    assert results(solo.next_prompt()) == ['{"result": 7}', '{"result": "echoed a"}']


def test_a_long_running_tool_waits_for_its_result(solo):
    stream = solo.run(script([call("start_job", name="x")], [["say", "started"]]), ASKS)
    (interrupt,) = stream.run.interrupts
    assert (interrupt.reason, interrupt.tool_call.name, stream.text) == (
        "adk:long_running",
        "start_job",
        "started",
    )
    assert json.loads(interrupt.metadata_json) == {"result": {"status": "pending", "job": "x"}}
    declined = solo.fork()
    declined.cancel()
    assert "declined" in results(declined.next_prompt())[0]
    (result,) = solo.run(resume=[answer(interrupt, {"status": "done"})]).of("tool_result")
    assert (result.outcome, json.loads(result.result_json)) == (SUCCEEDED, {"status": "done"})
    assert results(solo.next_prompt()) == ['{"status": "done"}']


def test_an_approval_and_a_client_tool_are_answered_together(solo, path):
    pick = {"tools": [pb.ClientTool(name="pick")]}
    interrupts = solo.ask(script([call("guarded", path=path, line="a"), call("pick")]), **pick)
    stream = solo.run(
        resume=[answer(each, YES if each.reason == "tool_call" else "red") for each in interrupts], **pick
    )
    for prompt in last_prompt(stream), solo.next_prompt():
        assert results(prompt) == ['{"result": "guarded a"}', '{"result": "red"}']


def test_a_client_tool_cannot_take_the_place_of_the_agents_own(solo):
    stream = solo.run("hello", pb.RUN_STATUS_FAILED, tools=[pb.ClientTool(name="echo")])
    assert stream.run.failure.message == "The client tool 'echo' has the name of one of the agent's tools"


def check_never_stored(server, *secrets):
    stored = b"".join(file.read_bytes() for file in Path(server.db).parent.iterdir())
    assert b"adk_request_credential" in stored
    assert [secret for secret in secrets if secret.encode() in stored or secret in server.log] == []


def test_an_api_key_reaches_the_tool_and_is_never_stored(server, solo, path):
    key = "key-" + new_id()
    # The model must not report its prompt, in which the careless tool puts the key.
    text = "quiet" + script([call("use_key", path=path)])
    (interrupt,) = solo.ask(text)
    assert (interrupt.reason, interrupt.secret) == ("adk:credential", True)
    given = answer(interrupt, {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": key}})
    resumed = solo.run(resume=[given])
    assert (lines(path), outcomes(resumed)) == ([key], {"use_key": SUCCEEDED})
    os.remove(path)
    assert json.loads(solo.run(text).of("tool_result")[0].result_json) == {"result": "used [secret]"}
    assert lines(path) == [key]
    check_never_stored(server, key)
    solo.rewind(before_run_id=solo.messages()[0].run_id)
    solo.ask(text)


def test_a_credential_outlasts_its_worker_and_is_never_stored(server, solo, path):
    key = "key-" + new_id()
    text = "quiet" + script([call("use_key", path=path)])
    (interrupt,) = solo.ask(text)
    solo.run(resume=[answer(interrupt, {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": key}})])
    os.remove(path)
    stream = solo.start("quiet" + script([call("wait_for_file", path=path)]))
    os.kill(int(stream.until(custom("waiting")).custom.value_json), signal.SIGKILL)
    assert stream.finish().failure.code == "WORKER_LOST"
    assert outcomes(solo.run(text)) == {"use_key": SUCCEEDED}
    assert lines(path) == [key]
    check_never_stored(server, key)


def test_a_credential_and_an_approval_are_answered_together(solo, path):
    key = {"exchangedAuthCredential": {"authType": "apiKey", "apiKey": "short"}}
    interrupts = solo.ask(script([call("use_key", path=f"{path}.key"), call("guarded", path=path, line="a")]))
    stream = solo.run(resume=[answer(each, key if each.secret else YES) for each in interrupts])
    assert outcomes(stream) == {"use_key": SUCCEEDED, "guarded": SUCCEEDED}
    assert results(last_prompt(stream)) == ['{"result": "used short"}', '{"result": "guarded a"}']


def test_an_oauth_code_is_exchanged_and_neither_it_nor_the_token_is_stored(server, solo, talk_to, path):
    code, user = "code-" + new_id(), {"user_id": new_id()}
    (interrupt,) = solo.ask(script([call("use_token", path=path)]), **user)
    credential = json.loads(interrupt.metadata_json)["authConfig"]["exchangedAuthCredential"]
    credential["oauth2"]["authResponseUri"] = (
        f"http://127.0.0.1/?code={code}&state={credential['oauth2']['state']}"
    )
    solo.run(resume=[answer(interrupt, {"exchangedAuthCredential": credential})])
    assert lines(path) == [TOKEN]
    assert result_of(talk_to("solo"), "use_token", user, path=path) == {"result": "used the token"}
    talk_to("solo").ask(script([call("use_token", path=path)]))
    check_never_stored(server, code, TOKEN)


def test_a_cancelled_credential_beside_an_approval_leaves_valid_history(solo, path):
    interrupts = solo.ask(script([call("use_key", path=f"{path}.key"), call("guarded", path=path, line="a")]))
    stream = solo.run(resume=[decline(each) if each.secret else answer(each, YES) for each in interrupts])
    for prompt in last_prompt(stream), solo.next_prompt():
        without, approved = results(prompt)
        assert "declined" in without and "guarded a" in approved
