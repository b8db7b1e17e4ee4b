import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT
from tests.workspaces.support import AGENT, Desk


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("workspaces")


@pytest.fixture(scope="module")
def server(disk, tmp_path_factory):
    template = tmp_path_factory.mktemp("template")
    (template / "README").write_text("template")
    options = "--workspaces", disk, "--workspace-template", template, "--workspace-ignore", "*.tmp"
    limits = "--max-workspace-files", "2000", "--max-workspace-size", "8"
    with Server(AGENT, f"coder={ROOT}/examples/coder.py:agent", *options, *limits) as server:
        yield server


@pytest.fixture
def desk(server, disk):
    return Desk(server, disk)
