"""Two replicas, each with a disk of its own."""

import shutil
import signal
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from tests.harness import eventually
from tests.workspaces.support import AGENT, HERE, Desk


@pytest.fixture(scope="module")
def pair(serve_agents, postgres, tmp_path_factory):
    db, disks = postgres.new_database(), [tmp_path_factory.mktemp("disk") for _ in range(2)]
    return [
        (serve_agents(AGENT, f"{HERE}/graph.py:graph", "--workspaces", disk, db=db), disk) for disk in disks
    ]


def desks(pair, agent="agent"):
    here = Desk(*pair[0], agent=agent)
    return here, Desk(*pair[1], here.session, agent)


def test_a_disk_that_is_behind_catches_up_and_keeps_a_persons_changes(pair):
    here, there = desks(pair)
    here.run("echo 1 > a; echo 1 > b")
    second = there.run("cat a; echo 2 > a; echo 2 > c")
    here.person("echo person > a; echo person > b")
    here.run("true")
    texts = here.texts()
    (kept,) = (name for name in texts if name.startswith("a.kept-"))
    assert texts == {"a": "2", kept: "person", "b": "person", "c": "2"}
    there.rewind(before_run_id=second)
    assert there.texts() == {"a": "1", kept: "person", "b": "person"}
    there.api.DeleteSession(session_id=there.session)
    eventually(lambda: not any(here.disk.iterdir()))


def test_an_undo_action_finds_its_runs_files_on_a_disk_that_is_behind_or_empty(pair, path):
    for is_empty in False, True:
        here, there = desks(pair)
        first = here.run("echo 1 > booking")
        second = there.run("echo 2 > booking", f"on-rewind cat booking >> {path}")
        here.person("echo person > note")
        if is_empty:
            shutil.rmtree(here.home)
        assert here.rewind(before_run_id=second) == "~booking"
        here.run("true", replace_run_id=first)
        assert here.texts() == ({} if is_empty else {"note": "person"})
    assert Path(path).read_text() == "2\n2\n"


def test_a_graph_goes_on_elsewhere_with_what_its_finished_nodes_wrote(pair):
    here, there = desks(pair, "graph")
    stream = here.hang("go", on_disconnect=rpc.ON_DISCONNECT_CONTINUE)
    here.server.stop(signal.SIGKILL)
    assert there.api.watch(there.session, stream.run_id).finish().status == pb.RUN_STATUS_COMPLETED
    assert there.texts() == {"by-node": "once"}
