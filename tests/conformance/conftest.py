import ast
from functools import cache
from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.conformance.player import Player
from tests.conformance.talk import Talk
from tests.harness import Api

KITS = {path.stem: path for path in sorted((Path(__file__).parent / "kits").glob("[!_]*.py"))}


@cache
def declared(kind, name):
    """A kit's literal constant. Importing the kit would import its framework into every test process."""
    for node in ast.parse(KITS[kind].read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.literal_eval(node.value)
    raise LookupError(f"The kit {kind} does not declare {name}")


def capabilities(kind):
    return declared(kind, "CAPABILITIES")


def agent_names(kind):
    """The kit's agent on each of its providers."""
    providers = declared(kind, "PROVIDERS")
    return {provider: "agent" if provider == providers[0] else f"on_{provider}" for provider in providers}


def pytest_generate_tests(metafunc):
    """A test marked `needs` exists only for the kinds that declare those capabilities.

    One that takes `provider` runs on each provider of each kit, and the others on the kit's first.
    """
    needs = {name for mark in metafunc.definition.iter_markers("needs") for name in mark.args}
    on_each = "provider" in metafunc.fixturenames
    cases = [
        pytest.param(
            kind,
            *rest,
            id="-".join([f"kit_{kind}", *rest]),
            marks=pytest.mark.xdist_group(f"conformance-{kind}"),
        )
        for kind in KITS
        if needs <= capabilities(kind)
        for rest in ([[provider] for provider in agent_names(kind)] if on_each else [[]])
    ]
    metafunc.parametrize(["kind", "provider"] if on_each else ["kind"], cases)


@pytest.fixture(scope="session")
def player():
    with Player() as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def servers(player):
    started = {}
    yield started
    for server in started.values():
        server.close()


@pytest.fixture
def server(kind, servers, player):
    if kind not in servers:
        names = {"agent", *agent_names(kind).values()}
        names |= {"typed"} if "structured_output" in capabilities(kind) else set()
        servers[kind] = Server(
            *(f"{KITS[kind]}:{name}" for name in sorted(names)), "--drain", "30", env=player.env()
        )
    return servers[kind]


@pytest.fixture
def agent_name():
    return "agent"


@pytest.fixture
def new_talk(server, player, agent_name):
    """Gives a `Talk` with a fresh session. The test fails if the stand-in refuses a request."""
    api = Api(server.address, agent_name)
    player.forget()
    yield lambda: Talk(api, player)
    api.channel.close()
    assert player.refusals == []


@pytest.fixture
def talk(new_talk):
    return new_talk()
