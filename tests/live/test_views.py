"""How the command line and AG-UI show a session that has had a call."""

import subprocess

import httpx
import pytest

from tests.agui.fronts import body, events_of
from tests.client.conftest import COMMAND
from tests.harness import new_id
from tests.live.support import Call


@pytest.fixture(scope="module")
def spoken(api):
    with Call(api, session := new_id()) as call:
        call.exchange(["unprompted"], ["say", "Welcome."])
        call.exchange(["unprompted"], ["hear", "What is "], ["say", "Noon."], ["hear", "the time?"])
        call.hang_up()
    return session


def command(server, *arguments):
    return [COMMAND, *arguments, "--address", server.address]


def test_agents_says_which_can_go_live(server):
    header, *rows = subprocess.check_output(command(server, "agents"), text=True).splitlines()
    column = header.index("LIVE")
    shown = {row.split()[0]: row[column:].split()[0] for row in rows}
    assert shown == {"agent": "yes", "mute": "no", "clerk": "yes", "parrot": "yes"}


def test_watch_shows_the_call_and_its_transcripts(server, spoken):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command(server, "watch", spoken), **options) as watch:
        lines = []
        for line in watch.stdout:
            lines += [line.strip()] * (not line.startswith("Run "))
            if "closed" in line:
                watch.kill()
    assert lines == [
        "The live call was opened.",
        "Welcome.",
        "> What is",
        "Noon.",
        "> the time?",
        "The live call was closed. The caller hung up",
    ]


def test_ag_uis_snapshot_has_the_transcripts(server, spoken):
    response = httpx.post(f"{server.http}/agui/agent", json=body(spoken), trust_env=False)
    (snapshot,) = (event for event in events_of(response) if event["type"] == "MESSAGES_SNAPSHOT")
    assert [(message["role"], message["content"]) for message in snapshot["messages"]] == [
        ("assistant", "Welcome."),
        ("user", "What is the time?"),
        ("assistant", "Noon."),
    ]
