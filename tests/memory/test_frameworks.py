"""ADK's memory service, and what agents bring of their own."""

import json

import pytest
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import Api, new_id
from tests.memory.adk.keeper.agent import said
from tests.memory.conftest import HERE
from tests.providers import StandIn


@pytest.fixture(scope="module")
def api():
    with Server(HERE / "adk") as server:
        yield Api(server.address, "keeper")


@pytest.fixture
def user():
    return new_id()


@pytest.fixture
def find(api, user):
    return lambda query: json.loads(api.run(new_id(), f"find: {query}", user_id=user).text)


async def test_it_finds_what_adks_own_service_does(api, session, user, find):
    texts = [
        "Red otters swim",
        "otters",
        "私はPythonを使う",
        "un CAFÉ rouge",
        *(f"red {n}" for n in range(10)),
        "keep",
    ]
    for text in texts:
        api.run(session, text, user_id=user)
    native, owner = InMemoryMemoryService(), {"app_name": "keeper", "user_id": user}
    await native.add_events_to_memory(
        **owner, events=[Event(author="user", content=said(text)) for text in texts]
    )
    for query in "otters, red!", "otter", "python", "使う", "café", "", "a b c d e f g h 7 red":
        expected = (await native.search_memory(**owner, query=query)).memories
        assert find(query) == [memory.content.parts[0].text for memory in expected], query


def test_it_follows_a_rewind_a_restore_and_a_deletion(api, session, user, find):
    api.run(session, "keep: first otter", user_id=user)
    second = api.run(session, "keep: second otter").run_id
    api.run(session, "note: third otter")
    assert find("otter") == ["keep: first otter", "keep: second otter", "third otter"]
    assert not api.Rewind(session_id=session, before_run_id=second).rewound.effects
    assert find("otter") == ["keep: first otter"]
    api.Rewind(session_id=session, to_run_id=second)
    assert find("second") == ["keep: second otter"]
    api.DeleteSession(session_id=session)
    assert find("otter") == []


def test_a_deleted_memory_is_not_added_again_by_its_session_or_a_fork(api, session, user, find):
    api.run(session, "keep: otter", user_id=user)
    api.ForkSession(session_id=session, new_session_id=(fork := new_id()))
    api.run(forgetter := new_id(), "forget: otter", user_id=user)
    for adder in session, fork:
        api.run(adder, "keep")
    assert find("otter") == []
    api.DeleteSession(session_id=forgetter)
    api.run(fork, "keep")
    assert find("otter") == ["keep: otter"]


def test_writes_to_what_an_agent_brings_are_listed_and_taken_back_where_they_can_be(tmp_path, session):
    targets = HERE / "adk", f"{HERE}/providing.py:saving"
    with (
        StandIn() as provider,
        Server(*targets, "--adk-memory", f"files://{tmp_path}", env=provider.env()) as server,
    ):
        api = Api(server.address)
        api.run(session, "keep: first", agent="keeper")
        second = api.run(session, "keep: second").run_id
        assert len(list(tmp_path.iterdir())) == 2
        (effect,) = api.Rewind(session_id=session, before_run_id=second).rewound.effects
        assert (effect.call.name, effect.undo) == ("add_session_to_memory", pb.UNDO_DONE)
        assert [path.read_text() for path in tmp_path.iterdir()] == ["keep: first"]

        for _ in range(2):
            run = api.run("provided", "hello", agent="saving").run
        (effect,) = api.Rewind(session_id="provided", before_run_id=run.run_id).rewound.effects
        assert (effect.call.name, effect.undo) == ("Saves.after_run", pb.UNDO_UNSPECIFIED)
