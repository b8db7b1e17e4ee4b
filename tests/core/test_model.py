"""Random starts, cancels, edits, rewinds and restores, compared with a tree of runs.

History, state, artifacts, memory, files and bookings must all follow the head.
"""

from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.agents.scripted import script
from tests.core.conftest import custom
from tests.harness import AGENTS, new_id, refused

INITIAL = {"a": "initial"}
writes = st.dictionaries(st.sampled_from("abc"), st.sampled_from([1, None, "remove"]), max_size=2)


@pytest.fixture(scope="module")
def server(serve_agents, new_ledger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspaces")
    return serve_agents(f"{AGENTS}/reaching.py:agent", "--workspaces", folder, db=new_ledger())


@dataclass(eq=False)
class Node:
    run_id: str
    parent: "Node | None"
    writes: dict
    books: bool

    @property
    def path(self):
        return [*(self.parent.path if self.parent else []), self]


class Conversation(RuleBasedStateMachine):
    def __init__(self, api, bookings):
        super().__init__()
        self.api, self.session = api, new_id()
        self.bookings = bookings / self.session
        self.bookings.mkdir()
        self.nodes, self.head, self.live = [], None, None
        api.CreateSession(session_id=self.session, agent="agent", state_json='{"a": "initial"}')

    @property
    def path(self):
        return self.head.path if self.head else []

    def expected(self):
        state, artifacts = dict(INITIAL), set()
        for node in self.path:
            for key, value in node.writes.items():
                if value == "remove":
                    state.pop(key, None)
                    artifacts.discard(key)
                else:
                    state[key] = value
                    artifacts.add(key)
        return [node.run_id for node in self.path], state, sorted(artifacts)

    def start(self, changes, hang, **fields):
        run_id, steps = new_id(), [["prompt"], ["look_around"]]
        books = changes.get("c") == 1
        steps += [["book", str(self.bookings / run_id)]] if books else []
        for key, value in changes.items():
            steps += (
                [["remove", key], ["delete", key], ["drop", key]]
                if value == "remove"
                else [["set", key, value], ["save", key, "x"], ["keep", key, value]]
            )
        steps += [["say", run_id], *([["emit", "hanging"], ["hang"]] if hang else [])]
        stream = self.api.start(self.session, script(*steps), run_id=run_id, **fields)
        stream.until(lambda event: event.custom.name == "hanging" or event.HasField("run_ended"))
        (seen,) = custom(stream, "prompt")
        said = [item[1] for item in seen["history"] if item[0] == "assistant"]
        assert (said, seen["state"], seen["artifacts"]) == self.expected()
        kept = {key: seen["state"][key] for key in seen["artifacts"]}
        assert custom(stream, "memory") == custom(stream, "files") == [kept]
        self.head, self.live = Node(run_id, self.head, changes, books), stream if hang else None
        self.nodes.append(self.head)

    @rule(changes=writes, hang=st.booleans(), undo=st.booleans())
    def send(self, changes, hang, undo):
        if undo and self.live:
            self.head = self.head.parent
        self.start(changes, hang, on_busy="ON_BUSY_REWIND" if undo else "ON_BUSY_CANCEL")

    @precondition(lambda self: self.head)
    @rule(data=st.data(), changes=writes, hang=st.booleans())
    def edit(self, data, changes, hang):
        node = self.path[data.draw(st.integers(0, 50)) % len(self.path)]
        self.head = node.parent
        self.start(changes, hang, replace_run_id=node.run_id)

    @rule(rewind=st.booleans())
    def cancel(self, rewind):
        assert self.api.Cancel(session_id=self.session, rewind=rewind).stopped == bool(self.live)
        if rewind and self.live:
            self.head = self.head.parent
        self.live = None

    @precondition(lambda self: self.nodes)
    @rule(index=st.integers(0, 50), restore=st.booleans())
    def rewind(self, index, restore):
        node, before = self.nodes[index % len(self.nodes)], self.path
        target = {"to_run_id" if restore else "before_run_id": node.run_id}
        if restore and any(each.books and each not in before for each in node.path):
            assert refused(self.api.Rewind, session_id=self.session, **target).reason == "EFFECTS_UNDONE"
            return
        rewound = self.api.Rewind(session_id=self.session, **target).rewound
        if restore or node in before:
            self.head, self.live = node if restore else node.parent, None
        assert rewound.rewound_run_ids == [node.run_id for node in before if node not in self.path]
        assert rewound.restored_run_ids == [node.run_id for node in self.path if node not in before]

    @invariant()
    def the_server_agrees(self):
        said = [message.text for message in self.api.messages(self.session)][1::2]
        (listed,) = [
            session
            for session in self.api.ListSessions(page_size=5).sessions
            if session.session_id == self.session
        ]
        assert (
            said,
            self.api.state(self.session),
            [blob.name for blob in listed.artifacts],
        ) == self.expected()
        assert listed.active_run_id == (self.live.run_id if self.live else "")
        assert {file.name for file in self.bookings.iterdir()} == {
            node.run_id for node in self.path if node.books
        }
        if not self.live:
            assert [
                file.path for file in self.api.ListFiles(session_id=self.session).files
            ] == self.expected()[2]
        runs = self.api.ListRuns(session_id=self.session, include_rewound=True).runs
        assert {run.run_id: run.rewound for run in runs} == {
            node.run_id: node not in self.path for node in self.nodes
        }

    def teardown(self):
        self.api.DeleteSession(session_id=self.session)


def test_the_server_matches_a_simple_model(api, tmp_path):
    seeded = settings(
        max_examples=15,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Conversation(api, tmp_path), settings=seeded)
