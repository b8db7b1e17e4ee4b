from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT

AGENTS = Path(__file__).with_name("agents.py")
NAMES = """on_chat on_anthropic on_gemini on_responses on_bedrock on_groq unmetered dynamic finishing
    garbling delegating unstreamed validated guarded screened compacting shop counting supplied with_mcp"""


@pytest.fixture(scope="package")
def server(player):
    example = f"example={ROOT}/examples/pydantic_ai_agent.py:agent"
    with Server(*(f"{AGENTS}:{name}" for name in NAMES.split()), example, env=player.env()) as started:
        yield started


@pytest.fixture(params=["anthropic", "chat", "gemini", "responses"])
def provider(request):
    return request.param
