"""An adapter's secrets outlast workers, follow rewinds, and never reach the ledger."""

import os
import signal
from pathlib import Path

import pytest

from tests.acts import gone
from tests.harness import decline, eventually, new_id

AGENT = """
import os

async def agent(run):
    name, _, value = run.input.text.partition("=")
    if value:
        run.secrets.set(name, value[::-1])
    if name == "ask":
        run.interrupt("Which?")
    run.emit("pid", os.getpid())
    return (run.secrets.get(name) or "")[::-1]
"""


@pytest.fixture(scope="module")
def server(serve_agents, tmp_path_factory):
    source = tmp_path_factory.mktemp("agent") / "secretive.py"
    source.write_text(AGENT)
    return serve_agents(f"{source}:agent")


def test_a_secret_outlasts_its_worker_and_is_not_stored(server, api, session):
    worker = int(api.run(session, "token=terces-desrever").of("custom")[0].value_json)
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: gone(worker) and "A worker died" in server.log)
    assert api.run(session, "token").text == "terces-desrever"
    stored = b"".join(file.read_bytes() for file in Path(server.db).parent.glob("ledger.db*"))
    assert b"terces-desrever" in stored and b"reversed-secret" not in stored


def test_it_outlasts_a_run_that_never_reached_a_worker(api, session):
    api.run(session, "token=kept")
    api.run(session, resume=[decline(api.run(session, "ask").run.interrupts[0])])
    assert api.run(session, "token").text == "kept"


def test_it_follows_a_rewind_and_a_deletion(api, session):
    api.run(session, "token=first")
    api.Rewind(session_id=session, before_run_id=api.run(session, "token=second").run_id)
    assert api.run(session, "token").text == "first"
    api.DeleteSession(session_id=session)
    assert api.run(session, "token").text == ""


def test_only_a_user_name_is_shared_and_only_by_that_users_sessions(api):
    for text in "token=own", "user:token=shared":
        api.run("first", text, user_id="ada")
    asked = [("token", "ada"), ("user:token", "ada"), ("user:token", "bob"), ("user:token", "")]
    assert [api.run(new_id(), name, user_id=user).text for name, user in asked] == ["", "shared", "", ""]
