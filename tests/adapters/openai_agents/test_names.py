"""A session knows its current agent by name."""

import pytest

from runcontrol_server.testing import Server
from tests.adapters.openai_agents.helpers import authors
from tests.harness import Api, new_id
from tests.providers import MODELS, Call

TEAM = """
from agents import Agent, set_tracing_disabled

set_tracing_disabled(True)
clerk = Agent({name!r}, model={model!r})
agent = Agent("desk", model={model!r}, handoffs=[clerk])
"""


def team(folder, name):
    (folder / "team.py").write_text(TEAM.format(name=name, model=MODELS["responses"]))
    return f"{folder}/team.py:agent"


def test_two_agents_of_one_name_are_refused_at_start_up(tmp_path):
    with pytest.raises(RuntimeError, match="two agents named 'desk'"), Server(team(tmp_path, "desk")):
        pass


def test_the_log_tells_when_a_sessions_agent_was_renamed(tmp_path, player):
    session = new_id()
    with player.script([Call("transfer_to_clerk"), "Hello.", "Again."]):
        for name, author in ("clerk", "clerk"), ("cashier", "desk"):
            with Server(team(tmp_path, name), db=tmp_path / "ledger.db", env=player.env()) as server:
                assert authors(Api(server.address).run(session, "hi")) == [author]
                assert ("'clerk' had the turn" in server.log) == (name == "cashier")
