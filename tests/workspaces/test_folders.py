import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from runcontrol_server.testing import Server
from tests.harness import eventually, new_id, refused, require
from tests.workspaces.support import AGENT, GIT, Desk, picture, summary

EVERY_KIND = r"""mkdir -p src/deep empty locked
echo one > src/a; echo run > tool; chmod 755 tool; : > nothing
ln -s src/a link; ln -s /nowhere dangling; echo odd > $'caf\xe9'; echo in > locked/file; chmod 500 locked
head -c 2500000 /dev/urandom > large; echo file > turns; mkdir back; echo x > back/x"""
UPHEAVAL = r"""echo two > src/a; chmod 600 tool; rmdir empty src/deep; ln -sfn tool link
rm $'caf\xe9' dangling
chmod 700 locked; echo other > locked/file; chmod 500 locked; echo more >> large
rm turns; mkdir turns; echo x > turns/x; rm -r back; echo file > back"""


def stored_bytes(server):
    with closing(sqlite3.connect(f"file:{server.db}?mode=ro", uri=True)) as ledger:
        return ledger.execute("SELECT sum(length(data)) FROM blobs").fetchone()[0]


def ledger_command(server, *arguments):
    command = [Path(sys.executable).with_name("runcontrol"), "ledger", *arguments, "--db", server.db]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_rewind_a_restore_an_edit_and_a_fork_put_every_kind_of_path_right(desk):
    first = desk.run(EVERY_KIND)
    one = desk.picture()
    second = desk.run(UPHEAVAL)
    two = desk.picture()
    assert (desk.stored(run_id=first), desk.stored(run_id=second, before=True), desk.stored()) == (
        one,
        one,
        two,
    )

    listed = desk.rewind(before_run_id=second, dry_run=True)
    assert desk.picture() == two
    assert desk.rewind(before_run_id=second) == listed
    assert listed == (
        "~back +back/x +caf\ufffd +dangling +empty ~large ~link ~locked/file"
        " ~src/a +src/deep ~tool ~turns -turns/x"
    )
    assert desk.picture() == desk.stored() == one
    assert desk.rewind(to_run_id=second) == desk.changes(second)
    assert desk.picture() == two

    fork = desk.fork(at_run_id=first)
    fork.run("true")
    assert fork.picture() == one
    desk.run("echo new > only", replace_run_id=first)
    assert desk.texts() == {"README": "template", "only": "new"}


def test_an_edit_of_the_same_size_and_time_is_not_missed(desk):
    desk.run("echo 0 > a; touch -d 2020-01-01 a")
    for number in range(1, 4):
        assert desk.changes(desk.run(f"echo {number} > a; touch -d 2020-01-01 a")) == "~a"


def test_a_finished_calls_files_are_in_the_ledger_with_its_result(desk):
    desk.run("echo 1 > a; echo 1 > b; mkdir folder")
    stream = desk.hang(
        "echo 2 > a; rm b; echo x > x.tmp", "echo 2 > folder/c", "mv folder moved", "echo 3 > moved/c", "hang"
    )
    assert desk.changes(stream.run_id) == "~a -b -folder +moved +moved/c"
    assert desk.read(path="moved/c") == b"3\n"
    desk.api.Cancel(session_id=desk.session)


def test_storage_follows_what_changed(desk, server):
    first = desk.run(
        "for n in $(seq 1500); do echo $n$RANDOM > file$n; done; head -c 3200000 /dev/urandom > big"
    )
    size = stored_bytes(server)
    desk.run("true")
    assert stored_bytes(server) == size
    desk.run("echo changed > file700; mv big moved; echo more >> moved")
    assert stored_bytes(server) - size < 100_000
    desk.rewind(to_run_id=first)
    desk.run("true")
    assert stored_bytes(server) - size < 120_000
    assert [file.path for file in desk.listed(prefix="file7", page_size=7)] == sorted(
        f"file{number}" for number in range(1, 1501) if str(number)[0] == "7"
    )


def test_a_persons_changes_outlast_runs_rewinds_and_restores(desk):
    first = desk.run("echo run > shared; echo run > dropped; mkdir made; echo run > made/a")
    desk.person("echo person > shared; rm dropped; echo person > made/b")
    second = desk.run("echo later > shared; echo later > new")
    desk.person("echo person > README")
    assert desk.changes(second) == "+new ~shared"
    mine = {"README": "person", "shared": "person", "made/b": "person"}

    listed = desk.rewind(before_run_id=first, dry_run=True)
    assert listed == desk.rewind(before_run_id=first) == "!made -made/a -new ~shared !shared"
    assert desk.texts() == mine
    desk.person("echo person > new")
    desk.rewind(to_run_id=second)
    assert desk.texts() == mine | {"made/a": "run", "shared": "later", "new": "person"}
    desk.run("true", replace_run_id=first)
    assert desk.texts() == mine | {"new": "person"}


def test_a_fork_has_what_a_person_changed_in_a_rewound_run_even_when_its_parent_is_gone(desk, server):
    first = desk.run("true")
    desk.person("echo person > note")
    desk.run("echo gone > other")
    desk.run("true", replace_run_id=first)
    fork, home = desk.fork(), desk.home
    desk.api.DeleteSession(session_id=desk.session)
    assert not home.exists()
    with closing(sqlite3.connect(f"file:{server.db}?mode=ro", uri=True)) as ledger:
        eventually(lambda: not ledger.execute("SELECT * FROM erasures").fetchall())
    fork.run("true")
    assert fork.texts() == {"README": "template", "note": "person"}


def test_a_repository_goes_back_whole_unless_a_person_has_committed(desk):
    require("git")
    desk.run(f"git init -q --template=; git add .; {GIT} commit -qm first")
    before = desk.picture()
    second = desk.run(f"echo a > a; git add .; {GIT} commit -qm second; git branch venv/x")
    desk.person("touch a; git status")
    desk.rewind(before_run_id=second)
    assert desk.picture() == before
    desk.rewind(to_run_id=second)
    assert "venv/x" in desk.person(f"git branch; echo b > b; git add .; {GIT} commit -qm third")
    desk.rewind(before_run_id=second)
    assert desk.person("git fsck; git log --format=%s").split() == ["third", "second", "first"]


def test_links_are_never_followed(desk, tmp_path):
    (tmp_path / "a").write_text("outside")
    outside = picture(tmp_path)
    first = desk.run("mkdir folder; echo in > folder/a; echo in > file; echo in > hard; mkfifo pipe")
    before = desk.picture()
    swap = desk.run(
        f"rm -r folder file hard; ln -s {tmp_path} folder; ln -s {tmp_path}/a file; ln {tmp_path}/a hard"
    )
    for path in "folder/a", "file", "../memo", "pipe":
        assert refused(desk.read, path=path).reason == "BLOB_NOT_FOUND"
    desk.rewind(before_run_id=swap)
    assert desk.picture() == before

    desk.person(f"rm -r folder; ln -s {tmp_path} folder")
    desk.rewind(before_run_id=first)
    assert (desk.folder / "folder").is_symlink()
    whole = desk.run(f"cd ..; rm -r files; ln -s {tmp_path} files")
    desk.rewind(before_run_id=whole)
    assert set(desk.picture()) == {b"README", b"folder"}
    desk.api.DeleteSession(session_id=desk.session)
    assert picture(tmp_path) == outside


def test_no_session_id_names_a_folder_elsewhere(desk, disk):
    folders = [desk.api.run(session, "pwd").text.strip() for session in ("../up", "/../up", "..", "é" * 120)]
    assert {Path(folder).parent.parent for folder in folders} == {disk.resolve()}
    assert len(set(folders)) == 4


def test_dependencies_and_caches_are_left_alone(desk):
    run_id = desk.run(
        "mkdir -p app/node_modules; echo x > app/node_modules/x; echo x > a.tmp; echo x > app/a"
    )
    assert desk.changes(run_id) == "+app +app/a"
    listed = desk.rewind(before_run_id=run_id, dry_run=True)
    assert listed == desk.rewind(before_run_id=run_id) == "!app -app/a"
    assert set(desk.texts()) == {"README", "a.tmp", "app/node_modules/x"}


@pytest.mark.parametrize(
    ("excess", "problem"),
    [
        ("truncate -s 9M big", "over 8 MiB, with 'big'"),
        ("touch $(seq 2001)", "over 2000 files"),
        ("mkdir -p $(printf 'd/%.0s' $(seq 300))", "over 199 folders"),
    ],
)
def test_past_a_limit_the_run_fails_and_the_last_snapshot_stands(desk, excess, problem):
    failure = desk.api.run(desk.session, f"echo kept > a\n{excess}\necho never > b").run.failure
    assert (failure.code, problem in failure.message) == ("LIMIT_EXCEEDED", True)
    desk.run("true")
    assert desk.picture() == desk.stored()
    assert desk.texts() == {"README": "template", "a": "kept"}


def test_a_rewind_that_cannot_store_a_persons_file_says_so_and_is_made_up_for(desk):
    run_id = desk.run("echo run > a")
    desk.person("truncate -s 9M big")
    assert "over 8 MiB" in desk.api.Rewind(session_id=desk.session, before_run_id=run_id).rewound.files_error
    assert desk.api.run(desk.session, "true").run.failure.code == "LIMIT_EXCEEDED"
    desk.person("truncate -s 0 big")
    desk.run("true")
    assert desk.texts() == {"README": "template", "big": ""}


@pytest.mark.parametrize("ending", ["stop", "kill", "failure", "death"])
def test_files_are_taken_however_a_run_ends(desk, ending):
    last = {
        "stop": "outside-a-call echo late > a\nhang",
        "kill": "trap 'echo late > a' TERM; touch begun; while :; do sleep 0.01 || :; done",
        "failure": "outside-a-call echo late > a; false",
        "death": "outside-a-call echo late > a\ndie",
    }[ending]
    stream = desk.api.start(desk.session, f"echo early > b\n{last}", on_crash=rpc.ON_CRASH_FAIL)
    if ending in ("stop", "kill"):
        stream.until("custom" if ending == "stop" else "tool_result")
        eventually(lambda: ending == "stop" or (desk.folder / "begun").exists())
        assert "-b" in desk.rewind(before_run_id=stream.run_id, dry_run=True)
        desk.api.Cancel(session_id=desk.session)
    assert stream.finish().status in (pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_FAILED)
    assert desk.read(run_id=stream.run_id, path="a") == b"late\n"
    desk.rewind(before_run_id=stream.run_id)
    assert desk.texts() == {"README": "template"}


def test_a_lasting_shell_never_serves_another_session_and_imports_go_on_working(desk):
    other = Desk(desk.server, desk.disk)
    desk.run("lasting X=1; echo $X > a", "import imported_late")
    other.run("lasting echo $X > b")
    desk.run("lasting echo $X > c")
    assert desk.texts() == {"README": "template", "a": "1", "c": "1"}
    assert other.texts() == {"README": "template", "b": ""}


def test_an_undo_action_runs_in_the_folder_before_that_goes_back(desk, path):
    desk.rewind(before_run_id=desk.run("echo 7 > booking", f"on-rewind cp booking {path}"))
    assert (Path(path).read_text(), set(desk.texts())) == ("7\n", {"README"})


def test_paths_that_their_owner_may_not_read_are_stored_and_restored(desk):
    run_id = desk.run("mkdir shut; echo secret > shut/a; chmod 000 shut/a shut")
    desk.rewind(before_run_id=run_id)
    assert set(desk.picture()) == {b"README"}
    desk.rewind(to_run_id=run_id)
    assert desk.read(path="shut/a") == b"secret\n"
    assert desk.person("for path in shut shut/a; do stat -c %a $path; chmod 700 $path; done").split() == [
        "0",
        "0",
    ]


def test_stop_and_undo_of_the_coder_leaves_no_trace(server, disk):
    def is_running(desk):
        pid = int((desk.folder / "server.pid").read_text())
        return lambda: psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    def page(stream):
        return httpx.get(re.search(r"http://\S+", stream.text)[0], trust_env=False).text

    desk = Desk(server, disk, agent="coder")
    stream = desk.api.start(desk.session, "Hello", settings_json='{"check_seconds": 600}')
    stream.until("text_delta")
    dev_server = is_running(desk)
    assert (page(stream), dev_server()) == ("<h1>Hello</h1>\n", True)
    rewound = desk.api.Cancel(session_id=desk.session, rewind=True).rewound
    assert summary(rewound.files) == "-CHANGES -server.log -server.pid -site -site/images -site/index.html"
    assert (set(desk.picture()), dev_server()) == ({b"README"}, False)

    # A completed turn leaves its server running, which writes to its log between turns.
    first, second = (desk.api.run(desk.session, text, settings_json='{"check_seconds": 0}') for text in "12")
    dev_server = is_running(desk)
    assert page(second) == "<h1>2</h1>\n"
    desk.rewind(before_run_id=second.run_id)
    assert page(first) == "<h1>1</h1>\n"
    desk.rewind(before_run_id=first.run_id)
    assert (set(desk.picture()), dev_server()) == ({b"README"}, False)


def test_after_a_crash_a_runs_writes_are_told_from_a_persons(desk, server):
    stream = desk.hang("echo run > a", "outside-a-call echo run > b", "hang", on_crash=rpc.ON_CRASH_FAIL)
    goes_on = Desk(server, desk.disk)
    going = goes_on.hang("echo once >> a", "hang-once", "cat a", on_disconnect=rpc.ON_DISCONNECT_CONTINUE)
    server.stop(signal.SIGKILL)
    probe = desk.disk / "probe"
    eventually(lambda: probe.touch() or probe.stat().st_ctime_ns > (desk.home / "visit").stat().st_mtime_ns)
    desk.person("echo person > c")
    shutil.rmtree(goes_on.home)
    server.start()

    desk = Desk(server, desk.disk, desk.session)
    assert desk.api.watch(desk.session, stream.run_id).finish().failure.code == "SERVER_LOST"
    assert desk.rewind(before_run_id=stream.run_id) == "-a -b"
    assert desk.texts() == {"README": "template", "c": "person"}
    watch = desk.api.watch(goes_on.session, going.run_id)
    assert (watch.finish().status, watch.text) == (pb.RUN_STATUS_COMPLETED, "once\n")


def test_a_run_that_a_shutdown_cuts_off_goes_on_with_its_files_and_a_persons(desk, server):
    lines = "echo run > a", "hang-once", "cat a b > c; echo run > b"
    stream = desk.hang(*lines, on_disconnect=rpc.ON_DISCONNECT_CONTINUE)
    server.stop()
    desk.person("echo person > b")
    server.start()
    desk = Desk(server, desk.disk, desk.session)
    assert desk.api.watch(desk.session, stream.run_id).finish().status == pb.RUN_STATUS_COMPLETED
    assert desk.texts()["c"] == "run\nperson"
    desk.rewind(before_run_id=stream.run_id)
    assert desk.texts() == {"README": "template", "b": "person"}


def test_a_crash_in_the_middle_of_a_restore_loses_nothing(desk, server):
    desk.run("for n in $(seq 1500); do echo old > $n; done")
    before = desk.picture()
    second = desk.run("for n in $(seq 1500); do echo new$n > $n; done")
    request = desk.api.request("Rewind", session_id=desk.session, before_run_id=second, request_id="once")
    answer = desk.api.stub.Rewind.future(request)
    while not (desk.home / "writing").exists() and not answer.done():
        os.sched_yield()
    server.stop(signal.SIGKILL)
    desk.person("echo person > note")
    server.start()
    desk = Desk(server, desk.disk, desk.session)
    assert len(desk.api.stub.Rewind(request).rewound.files) == 1500
    after = desk.picture()
    assert (after.pop(b"note")[1], after) == (b"person\n", before)


def test_the_ledger_is_sound_and_a_prune_removes_the_folders(desk, server, disk):
    desk.run("mkdir locked; touch locked/a; chmod 000 locked")
    verified = ledger_command(server, "verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    stranger = disk / f"{new_id()}.1"
    stranger.mkdir()
    pruned = ledger_command(server, "prune", "--older-than", "0s")
    assert pruned.returncode == 0, pruned.stderr
    eventually(lambda: list(disk.glob("*.*")) == [stranger])


def test_shared_isolation_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="--workspaces cannot come with --isolation shared"):
        Server(AGENT, "--workspaces", tmp_path, "--isolation", "shared")
