from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT

HERE = Path(__file__).parent
NAMES = {
    "agents": """on_responses on_chat on_anthropic on_gemini hosted connected layered screened camera
        one_by_one compacting custom delegating masking provided wrapping_client consenting refusing
        hinted""",
    "workflows": """shop nested pipeline by_hand wrapped wrapping handoff concurrent uneven checked functional
        functional_agent reviewed magentic""",
    "stepped": """observed saving limited thinking_responses thinking_chat thinking_anthropic thinking_gemini
        repeating fanned nesting nesting_agent unstorable sequential side_by_side handing chatting managed
        stepping clerk counting ordering equipping unstorable_fan unstorable_inside unstorable_steps
        injecting""",
}


@pytest.fixture(scope="package")
def server(player):
    targets = [f"{HERE}/{file}.py:{name}" for file, names in NAMES.items() for name in names.split()]
    targets += [
        f"example_{name}={ROOT}/examples/microsoft_support.py:{name}" for name in ("agent", "workflow")
    ]
    with Server(*targets, env=player.env()) as started:
        yield started
