"""A session's workspace, from the clients and the commands."""

import os
import subprocess
from pathlib import Path

import pytest

from runcontrol import Client, errors
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.client.support import COMMAND, SHELL, environment
from tests.harness import new_id

ODD = b"\xff\x1b[2J\r\n.txt"
FIRST = r"umask 022; mkdir src; printf 'one\ntwo\n' > src/a.py; touch empty; seq 400000 > big"
SECOND = r"""
    printf 'one\n\033[2J\r\n' > src/a.py; chmod 700 src/a.py; rm empty; echo >> big; ln -s src/a.py link
    printf '\0\377' > "$(printf '\377\033[2J\r\n.txt')"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(SHELL, "--workspaces", str(tmp_path_factory.mktemp("workspaces"))) as server:
        yield server


@pytest.fixture(scope="module")
def control(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def coded(control):
    session = new_id()
    control.run(FIRST, session_id=session, run_id="first")
    control.run(SECOND, session_id=session, run_id="second")
    return session


def paths(items):
    return [item.raw_path or item.path for item in items]


def test_files_are_listed_and_read_as_of_any_run(client, coded):
    assert paths(client.list_files(coded, page_size=2)) == ["big", "link", "src", "src/a.py", ODD]
    first = list(client.list_files(coded, "first"))
    assert paths(first) == ["big", "empty", "src", "src/a.py"]
    assert list(client.list_files(coded, "second", before=True)) == first
    assert paths(client.list_files(coded, prefix="src/")) == ["src/a.py"]

    assert client.read_file(coded, Path("src/a.py"), "second", before=True) == b"one\ntwo\n"
    assert client.read_file(coded, "empty", "first") == b""
    assert client.read_file(coded, "big").split() == [b"%d" % number for number in range(1, 400_001)]
    for missing in "empty", "link", "src":
        with pytest.raises(errors.NotFound):
            client.read_file(coded, missing)


def test_a_runs_changes_name_files_that_can_be_read_whatever_their_names(client, coded):
    changes = list(client.list_file_changes(coded, "second", page_size=2))
    assert paths(changes) == ["big", "empty", "link", "src/a.py", ODD]
    assert (changes[1].HasField("after"), changes[2].after.kind) == (False, pb.FILE_KIND_LINK)
    for name in changes[-1], changes[-1].after, ODD, os.fsdecode(ODD):
        assert client.read_file(coded, name) == b"\0\xff"


def test_the_commands_list_read_and_compare_files_as_text(cli, server, coded):
    assert cli("files", coded, "src/", "--run", "second").stdout.split() == ["0700", "10", "src/a.py"]
    assert cli("changes", coded, "second", "--diff").stdout.splitlines() == [
        "Changed: big",
        r"\ The file is over 512 KiB",
        "Removed: empty",
        "Added: link -> src/a.py",
        "Changed: src/a.py (mode 644 to 700)",
        "@@ -1,2 +1,2 @@",
        " one",
        "-two",
        r"+\x1b[2J\r",
        r"Added: \xff\x1b[2J\r\n.txt",
        r"\ The file is binary",
    ]
    assert subprocess.check_output([COMMAND, "cat", coded, ODD], env=environment(server)) == b"\0\xff"


def test_a_rewind_its_dry_run_and_an_edit_list_the_files_that_change(cli, control, session):
    control.run("pwd > a; touch b", session_id=session, run_id="first")
    control.run("echo 2 > a; mv b c", session_id=session)
    dry = cli("rewind", session, "--last", 1, "--dry-run").stdout.splitlines()
    assert dry[1:] == ["Would change: a", "Would add: b", "Would remove: c"]
    assert cli("rewind", session, "--last", 1).stdout.splitlines()[1:] == [
        "Changed: a",
        "Added: b",
        "Removed: c",
    ]
    folder = Path(control.read_file(session, "a").decode().strip())
    (folder / "b").write_text("by a person")
    edited = cli("run", "-s", session, "--replace", "first", "true")
    assert "Removed: a\nKept as a person left it: b\n" in edited.stderr
