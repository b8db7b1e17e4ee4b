"""Memory and MCP servers."""

import json

import runcontrol
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.adapters.adk.conftest import result_of
from tests.adapters.mcp_tests import McpTests, pid_in
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
    custom,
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


class TestMcp(McpTests):
    agent = "mcp"

    def test_a_server_outlasts_the_agent_tool_that_used_it(self, talk_to):
        nested = script([call("helper", request=script([call("pid")]))])
        talk = talk_to(self.agent)
        eventually(lambda: pid_in(talk.run(nested)) == self.server_pid(talk))
