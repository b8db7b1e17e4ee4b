from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.conformance.player import Player
from tests.conformance.talk import Talk
from tests.harness import ROOT, Api

AGENTS = Path(__file__).with_name("agents.py")
NAMES = """on_chat on_anthropic on_gemini on_responses on_bedrock on_groq unmetered dynamic finishing
    garbling delegating unstreamed validated guarded screened compacting shop counting supplied with_mcp"""


@pytest.fixture(scope="package")
def player():
    with Player() as stand_in:
        yield stand_in


@pytest.fixture(scope="package")
def mcp_log(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp") / "requests.jsonl"


@pytest.fixture(scope="package")
def server(player, mcp_log):
    example = f"example={ROOT}/examples/pydantic_ai_agent.py:agent"
    env = {**player.env(), "MCP_LOG": str(mcp_log)}
    with Server(*(f"{AGENTS}:{name}" for name in NAMES.split()), example, env=env) as started:
        yield started


@pytest.fixture
def talk_to(server, player):
    """Gives a new session with an agent. The test fails if the stand-in refuses a request."""
    player.forget()
    yield lambda agent: Talk(Api(server.address, agent), player=player)
    assert player.refusals == []


@pytest.fixture(params=["anthropic", "chat", "gemini", "responses"])
def provider(request):
    return request.param
