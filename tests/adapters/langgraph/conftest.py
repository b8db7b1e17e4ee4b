from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT

HERE = Path(__file__).parent
AGENTS = {
    "graphs": "by_hand appended front_end stepped nested remembering per_call form tally branches functional "
    "with_context configured in_place unreduced with_mcp threaded needy supplied direct "
    "timed joker ticket greeting memoised aliased per_run",
    "speakers": "censored censored_inside careful routed wrapped guard_node masked plain "
    "second_try built_late redacting blocking masking_in_a_thread",
    "steppers": "chain as_node invoked invoked_in_a_thread handled remembered unsaved tasks tasks_in_threads "
    "fanned in_parallel all_in_one calling questions questions_in_parallel break_before break_after "
    "misrouted rewriting checked limited looping structured returning stamping untracked untracked_inside",
    "clients": "on_anthropic on_chat on_responses on_gemini cached",
}


@pytest.fixture(scope="package")
def server(player):
    targets = [f"{HERE}/{module}.py:{name}" for module, names in AGENTS.items() for name in names.split()]
    example = f"example={ROOT}/examples/langgraph_agent.py:graph"
    with Server(*targets, example, HERE / "project", "--http", "127.0.0.1:0", env=player.env()) as server:
        yield server
