import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT

NAMES = {
    "agents": """on_chat on_anthropic on_gemini on_responses on_bedrock on_groq unmetered dynamic finishing
        garbling delegating unstreamed validated guarded screened compacting shop counting supplied
        with_mcp""",
    "stepping": """shopper_on_chat shopper_on_anthropic shopper_on_gemini shopper_on_responses judging
        judging_at_length proofreading signing researching rationed marked hinted submitting
        submitting_to_a_function loading""",
}


@pytest.fixture(scope="package")
def server(player):
    example = f"example={ROOT}/examples/pydantic_ai_agent.py:agent"
    targets = [f"{__package__}.{module}:{name}" for module, names in NAMES.items() for name in names.split()]
    with Server(*targets, example, env=player.env()) as started:
        yield started


@pytest.fixture(params=["anthropic", "chat", "gemini", "responses"])
def provider(request):
    return request.param
