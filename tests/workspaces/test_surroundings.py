"""What a run finds around its folder, and what it may take from there to another session."""

import shutil
import subprocess

from tests.harness import require
from tests.workspaces.support import Desk


def test_a_file_that_a_run_keeps_open_never_serves_another_session(desk):
    other = Desk(desk.server, desk.disk)
    desk.run("note mine")
    other.run("note theirs")
    assert (desk.texts().get("notes"), other.texts().get("notes")) == ("mine", "theirs")


def test_a_file_that_a_rewound_run_kept_open_is_opened_anew(desk):
    desk.run("note second", replace_run_id=desk.run("note first"))
    desk.run("note fourth", replace_run_id=desk.run("note third"))
    assert desk.texts().get("notes") == "second\nfourth"


def test_a_program_that_no_shell_starts_is_told_its_folder(desk):
    assert desk.api.run(desk.session, "environ PWD").text == str(desk.folder.resolve())


def test_git_does_not_reach_a_repository_around_the_workspaces(desk, disk):
    require("git")
    subprocess.run(["git", "init", "-q", disk], check=True)
    desk.run("echo run > a; git add -A || true")
    staged = subprocess.check_output(["git", "ls-files"], cwd=disk)
    shutil.rmtree(disk / ".git")
    assert staged == b""


def test_a_helper_whose_folder_is_gone_is_started_anew(desk):
    desk.run("echo 1 > a", "lasting true")
    shutil.rmtree(desk.home)
    desk.run("lasting cp a b")
    assert desk.texts().get("b") == "1"
