"""Runs the manual's snippets, against their page's server or that of `make serve`, and checks its links."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from runcontrol_server.testing import Server
from tests.harness import ROOT, free_port, require

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r'^(<!-- not run: .+ -->\n)?```(\w*)(?: title="(.+)")?\n((?s:.*?))^```$', re.M)
SERVE = re.compile(r"^\S*runcontrol serve .*", re.M)
INSTALL = re.compile(r"^pip install '\.\[(.+)]'", re.M)
# A busy machine can take longer than a reader would wait.
WAIT_FOR_THE_TOOL = "until [[ $(runcontrol messages demo --json) = *toolCalls* ]]; do sleep 0.1; done"
# The echo agent takes minutes over it, so it is still running when a snippet stops it.
LONG_STORY = "Write a long story" + " and more" * 400
OFFLINE = {"NO_GCE_CHECK": "true", "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


def blocks(page):
    """Each block that is to be used: its language, its file name if it has one, and its text."""
    found = BLOCK.findall(page.read_text())
    return [
        (kind, name, text)
        for skipped, kind, name, text in found
        if not skipped and (name or kind in ("sh", "python"))
    ]


def serve(line):
    """Starts what a `runcontrol serve` line would, on free ports."""
    words = shlex.split(line.replace(":8080", ":0"), comments=True)
    return Server(*words[words.index("serve") + 1 :], env=OFFLINE)


def shown(page):
    """The output that the page shows."""
    return [text for _, kind, _, text in BLOCK.findall(page.read_text()) if kind == "text"]


def without_installs(shell):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra for names in INSTALL.findall(shell) for extra in names.split(",")} <= set(extras)
    return INSTALL.sub("", shell)


def environment(address):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "RUNCONTROL_ADDRESS": address}


def test_the_tutorial_prints_what_it_shows(tmp_path):
    """It starts and restarts its own server, so its commands run as they stand, in one shell."""
    address, shell = f"127.0.0.1:{free_port()}", ""
    for _, name, text in blocks(TUTORIAL):
        if name:
            (tmp_path / name).write_text(text.replace("127.0.0.1:50051", address))
        else:
            shell += text.replace(":8080", ":0")
    env = {**environment(address), "RUNCONTROL_LISTEN": address}
    command = ["bash", "-eo", "pipefail", "-c", without_installs(shell)]
    with (tmp_path / "printed").open("w") as printed:
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=printed, start_new_session=True)
    try:
        assert process.wait() == 0, (tmp_path / "server.log").read_text()
    finally:
        # A command that fails leaves the server running.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for text in shown(TUTORIAL):
        assert text in (tmp_path / "printed").read_text()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_commands_and_snippets_work(page, tmp_path, monkeypatch):
    recipe = subprocess.check_output(["make", "-n", "-o", "setup", "serve"], cwd=ROOT, text=True)
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    python = shell = ""
    for kind, name, text in blocks(page):
        if name:
            Path(name).write_text(text)
        python += text if kind == "python" and not name else ""
        shell += text if kind == "sh" else ""
    line = SERVE.search(shell) or SERVE.search(recipe)
    shell = SERVE.sub("", without_installs(shell)).replace("sleep 3", WAIT_FOR_THE_TOOL)
    for program in re.findall(r"\b(grpcurl|curl) ", shell):
        require(program)
    with serve(line[0]) as server:
        env = environment(server.address)
        printed = ""
        for program, text in ([sys.executable], python), (["bash", "-eo", "pipefail"], shell):
            text = text.replace("127.0.0.1:50051", server.address).replace("Write a long story", LONG_STORY)
            command = [*program, "-c", text.replace("http://127.0.0.1:8080", server.http)]
            result = subprocess.run(command, env=env, input="hello\n", capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-2000:] + result.stderr
            assert page.name != "clients.md" or result.stderr == ""
            printed += result.stdout
        assert "The agent failed" not in server.log
    if page.name == "clients.md":
        assert printed.startswith("Hello completed And again ") and printed.endswith("session_id\n")
    if page.name == "commands.md":
        assert "cancelled, rewound" in printed
        assert printed.split()[-4:] == ["user:", "Hello", "assistant:", "Hello"]
    if page.name == "README.md":
        (answer,) = shown(page)
        assert answer.strip() in result.stdout
        assert "TOOL_OUTCOME_UNKNOWN" in result.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_and_named_tests_exist(page):
    text = BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []
