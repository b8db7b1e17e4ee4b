"""Each framework's tests have a `server` fixture of their own."""

from pathlib import Path

import pytest

from tests.conformance.player import Player
from tests.conformance.talk import Talk
from tests.harness import Api


def pytest_itemcollected(item):
    """A framework's folder of tests stays in one process, where they share one server."""
    if item.path.parent != Path(__file__).parent:
        item.add_marker(pytest.mark.xdist_group(f"adapters-{item.path.parent.name}"))


@pytest.fixture(scope="session")
def player():
    with Player() as stand_in:
        yield stand_in


@pytest.fixture
def talk_to(server, player):
    """Gives a new session with an agent. The test fails if the stand-in refuses a request."""
    player.forget()
    yield lambda agent: Talk(Api(server.address, agent), player)
    assert player.refusals == []
