import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT

NAMES = {
    "agents": """desk direct direct_and_guarded connected equipped forced travel airline configured chosen
        screened bounded unbounded on_responses on_chat on_anthropic on_gemini""",
    "stepping": """shopper_on_responses shopper_on_chat shopper_on_anthropic shopper_on_gemini cashier
        cashier_at_length rationed reception researching marked hesitant routing stopping""",
}


@pytest.fixture(scope="package")
def server(player):
    player._kept.update(resp_known=[], conv_known=[])
    targets = [f"{__package__}.{module}:{name}" for module, names in NAMES.items() for name in names.split()]
    # The example comes first, since it turns off the tracing that the other agents have.
    with Server(f"example={ROOT}/examples/openai_support.py:agent", *targets, env=player.env()) as server:
        yield server


@pytest.fixture
def desk(talk_to):
    return talk_to("desk")
