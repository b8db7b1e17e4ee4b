"""A Pydantic AI agent's dependencies, state and settings."""

import json
from dataclasses import dataclass

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.pydantic_ai.state import Deps
from runcontrol_server.agent import AgentError
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
)


def test_typed_state_is_checked_and_other_keys_stay(talk_to):
    talk = talk_to("shop")
    talk.run(script([call("add", item="b")]), state_json='{"items": ["a"], "other": 1}')
    assert talk.state() == {"items": ["a", "b"], "other": 1}
    assert "items" in talk.run("hi", pb.RUN_STATUS_FAILED, state_json='{"items": 5}').run.failure.message


def test_a_change_from_1_to_true_is_stored(talk_to):
    talk = talk_to("shop")
    talk.run(script([call("check_out")]), state_json='{"paid": 1}')
    assert talk.state()["paid"] is True


def test_settings_join_the_agents_metadata_for_one_run(talk_to):
    talk, text = talk_to("dynamic"), script([call("read_metadata")])
    streams = talk.run(text, settings_json='{"team": "us"}'), talk.run(text)
    assert [json.loads(stream.of("tool_result")[0].result_json) for stream in streams] == [
        {"team": "eu", "settings": {"team": "us"}},
        {"team": "eu"},
    ]


def test_host_supplies_deps_and_options(talk_to):
    talk = talk_to("supplied")
    (result,) = talk.run(script([call("whoami")]), user_id="ada", settings_json='{"a": 1}').of("tool_result")
    assert json.loads(result.result_json) == ["ada", {"for": "ada", "settings": {"a": 1}}]
    failed = talk.run(script([call("whoami")], [call("whoami")]), pb.RUN_STATUS_FAILED)
    assert "request_limit of 2" in failed.run.failure.message


@dataclass
class Bank:
    customer_id: int


@pytest.mark.parametrize("deps_type", [str, Bank])
def test_an_agent_whose_deps_cannot_be_built_is_refused_at_the_start(deps_type):
    with pytest.raises(AgentError, match=rf"needs deps of type {deps_type.__name__}.*host\(agent, deps="):
        Deps(deps_type)
