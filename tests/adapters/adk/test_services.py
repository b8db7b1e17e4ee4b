"""Memory and MCP servers."""

import json
import os

import pytest

import runcontrol
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.adapters.adk.conftest import result_of
from tests.conformance.script import script
from tests.conformance.talk import (
    FAILED,
    call,
    custom,
    lines,
    outcomes,
)
from tests.harness import AGENTS, eventually, new_id

# Memory


def recalled(talk, word, **fields):
    return [
        text for text in result_of(talk, "search", fields, query=word)["found"] if not text.startswith("[")
    ]


def test_memory_is_written_when_the_run_completes_and_is_an_effect(solo, talk_to):
    word, user = new_id(), new_id()
    solo.run(f"my word is {word}", user_id=user)
    solo.start(script([call("memorize")], [["hang"]])).until(custom("hanging"))
    solo.cancel()
    assert recalled(talk_to("solo"), word, user_id=user) == []
    stream = solo.run(script([call("memorize")]))
    assert recalled(talk_to("solo"), word, user_id=user) == [f"my word is {word}"]
    assert recalled(talk_to("solo"), word, user_id=new_id()) == []
    effects = solo.rewind(before_run_id=stream.run_id).effects
    assert [effect.call.name for effect in effects] == ["memorize", "add_session_to_memory"]


def test_a_cancelled_query_is_left_out_of_a_later_write_to_memory(solo):
    word = new_id()
    solo.start(script([["say", word], ["hang"]])).until(custom("hanging"))
    solo.cancel()
    solo.run(script([call("memorize")]))
    assert result_of(solo, "search", query=word) == {"found": []}


def test_sessions_without_a_user_share_no_memory(solo, talk_to):
    word = new_id()
    solo.run(word)
    solo.run(script([call("memorize")]))
    assert (recalled(solo, word), recalled(talk_to("solo"), word)) == ([word], [])
    solo.api.DeleteSession(session_id=solo.session)
    assert recalled(solo, word) == []


def test_tenants_with_the_same_user_id_share_no_memory(env, tmp_path):
    tokens = {tenant: new_id() + new_id() for tenant in ("a", "b", "")}
    callers = (
        f'[[caller]]\nname = "of {tenant}"\ntoken = "{token}"\n' + (tenant and f'tenant = "{tenant}"\n')
        for tenant, token in tokens.items()
    )
    (tmp_path / "auth.toml").write_text("".join(callers))
    with Server(f"{AGENTS}/adk/apps.py:solo", "--auth-file", tmp_path / "auth.toml", env=env) as server:

        def run(tenant, *reply, user_id="ada"):
            with runcontrol.Client(server.address, token=tokens[tenant]) as client:
                session = client.run(script(reply), user_id=user_id).run.session_id
                results = [
                    sent.tool_result for sent in client.list_messages(session) if sent.role == pb.ROLE_TOOL
                ]
                return json.loads(results[0].result_json)

        run("a", ["say", "otter"], call("memorize"))
        assert "otter" in run("a", call("search", query="otter"))["found"]
        for tenant, user_id in ("b", "ada"), ("", "ada"), ("", "a/user/ada"):
            assert run(tenant, call("search", query="otter"), user_id=user_id) == {"found": []}


# The outside world


@pytest.mark.parametrize("nested", [False, True])
def test_an_mcp_server_survives_another_runs_cancel(talk_to, path, nested):
    cancelled, other = talk_to("mcp"), talk_to("mcp")
    text = script([call("hold", path=f"{path}.cancelled")])
    cancelled.start(script([call("helper", request=text)]) if nested else text)
    pid = eventually(lambda: lines(f"{path}.cancelled"), 90)
    stream = other.start(script([call("hold", path=path)]))
    assert eventually(lambda: lines(path)) == pid
    assert cancelled.cancel().run.stop.method == pb.STOP_METHOD_COOPERATIVE
    os.remove(path)
    assert stream.finish().status == pb.RUN_STATUS_COMPLETED
    assert "released" in stream.of("tool_result")[0].result_json


def test_an_mcp_tools_error_is_a_failed_call(talk_to, path):
    stream = talk_to("mcp").run(script([call("hold", path=f"{path}/in/no/folder")]))
    assert outcomes(stream) == {"hold": FAILED}
