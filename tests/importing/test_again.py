"""Stopping an import, and running it again."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest
from google.adk.events._rewind_events import get_active_events
from google.adk.sessions import Session
from google.adk.sessions._rewind_utils import compute_state_delta_for_rewind

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.commands.importing import stores
from runcontrol_server.ledger.admin.sqlite import SqliteAdmin
from runcontrol_server.ledger.writer import Unstorable
from tests.harness import YES, answer
from tests.importing.stores import restore
from tests.importing.written import append, call, event, response
from tests.ledger.commands import fails, succeeds


def contents(tenant):
    return {
        session.session_id: (
            tenant.state(session.session_id),
            [artifact.name for artifact in tenant.session(session.session_id).artifacts],
            [(run.run_id, run.status, run.rewound) for run in tenant.runs(session.session_id)],
            [(message.role, message.text) for message in tenant.messages(session.session_id)],
        )
        for session in tenant.ListSessions().sessions
    }


def test_an_import_that_is_cut_off_after_every_commit_ends_as_a_whole_one(tenant, tmp_path, monkeypatch):
    source = restore("2.17.1-sqlite", tmp_path)
    assert "Would import" in tenant.take(source, "--dry-run")
    assert not contents(tenant)
    tenant.take(source)
    whole, commit, commits = contents(tenant), SqliteAdmin.commit, []
    other = type(tenant)(tenant.server, "tenant63")

    async def commit_once(self, *arguments):
        if commits:
            raise Unstorable("the power failed")
        commits.append(await commit(self, *arguments))

    monkeypatch.setattr(SqliteAdmin, "commit", commit_once)
    for attempts in range(200):  # noqa: B007
        commits.clear()
        if other.attempt(source).exit_code == 0:
            break
    monkeypatch.undo()
    assert attempts > 30
    assert contents(other) == whole
    assert "Imported 0 events as 0 runs: 0 new sessions, 0 updated, 15 unchanged" in other.take(source)
    assert "0 problems" in succeeds("verify", "--db", tenant.server.db)
    other.channel.close()


def test_it_takes_what_is_new(tenant, adk, provider, tmp_path):
    source = restore("1.40.0-sqlite", tmp_path)
    tenant.take(source)
    adk("talk", source, "cy", "waiting", [("answer", "adk_request_confirmation", {"confirmed": True})])
    adk("talk", source, "di", "files", [("call", "save", {"name": "notes.txt", "text": "third"})])
    adk("talk", source, "ann", "new", [("begin", {"user:tier": "second"})])
    adk(
        "talk",
        source,
        "ann",
        "plain",
        [("rewind", 2), ("call", "remember", {"key": "user:city", "value": "Nice"})],
    )
    assert "1 new session, 3 updated, 12 unchanged, 0 skipped" in tenant.take(source)

    assert tenant.messages("shop/cy/waiting")[-2].tool_result.result_json == '{"refunded":7}'
    notes = tenant.session("shop/di/files").artifacts[0]
    assert tenant.blob("shop/di/files", notes.blob_id) == b"third"
    assert tenant.state("shop/ann/plain") == adk("sessions", source)["ann", "plain"][0]
    adk("talk", source, "ann", "plain", [("say", "next")])
    tenant.run("shop/ann/plain", "next", streaming=api.STREAMING_MESSAGES)
    assert provider.requests[-1].body == provider.requests[-2].body


def test_a_session_that_has_gone_on_here_is_never_changed(tenant, tmp_path):
    source = tmp_path / "adk.db"
    for id in "here", "both", "rewound", "anew":
        append(source, id, [event("one", "user", "hello"), event("one", "shop", "hi")])
    tenant.take(source)
    for id in "here", "both":
        tenant.run(f"shop/ann/{id}", "in RunControl")
    tenant.Rewind(session_id="shop/ann/rewound", before_run_id="one")
    tenant.CreateSession(session_id="shop/ann/taken", agent="shop", user_id="ann")
    with closing(sqlite3.connect(source)) as connection, connection:
        connection.execute("DELETE FROM events WHERE session_id = 'anew'")
    for id in "both", "rewound", "taken", "anew":
        append(source, id, [event("two", "user", "in ADK"), event("two", "shop", "hi")])
    before, output = contents(tenant), tenant.take(source, status=1)
    assert "'shop/ann/both': it has gone on both in ADK and in RunControl" in output
    assert "'shop/ann/rewound': it has gone on both" in output
    assert "'shop/ann/taken': the ledger has a session of that name which was not imported" in output
    assert "'shop/ann/anew': its events in ADK no longer begin with those that were imported" in output
    assert "1 unchanged, 4 skipped" in output
    assert contents(tenant) == before

    tenant.DeleteSession(session_id="shop/ann/both")
    assert "1 new session" in tenant.take(source, "--again", "shop/ann/both", status=1)


def test_a_session_that_was_erased_here_does_not_come_back(new_ledger, tmp_path):
    source, db = append(tmp_path / "adk.db", "private-name", [event("i", "user", "hello")]), new_ledger()
    command = "import-adk", source, "--db", db
    succeeds(*command)
    assert "Erased 1 session" in succeeds("prune", "--older-than", "0s", "--db", db)
    append(source, "private-name", [event("j", "user", "more")])
    output = succeeds(*command)
    assert "Left out session 'shop/ann/private-name': it was deleted here" in output
    assert "0 new sessions, 0 updated, 0 unchanged, 0 skipped, 1 deleted here" in output
    assert "Checked 0 sessions, 0 runs, 0 events: 0 problems" in succeeds("verify", "--db", db)

    succeeds("backup", tmp_path / "copy.db", "--db", db)
    assert b"private-name" not in (tmp_path / "copy.db").read_bytes()
    assert "1 deleted here" in succeeds("import-adk", source, "--db", tmp_path / "copy.db")
    assert "1 new session" in succeeds(*command, "--tenant", "another")
    assert "ADK has no session 'private-name'" in fails(*command, "--again", "private-name")
    assert "1 new session" in succeeds(*command, "--again", "shop/ann/private-name")


def test_an_invocation_that_was_under_way_is_completed_later(tenant, provider, tmp_path):
    source = append(
        tmp_path / "adk.db", "s", [event("i", "user", "go"), event("i", "shop", call("c", "order"))]
    )
    tenant.take(source)
    append(
        source, "s", [event("i", "shop", response("c", "order", status="made")), event("i", "shop", "done")]
    )
    tenant.take(source)
    assert [run.status for run in tenant.runs("shop/ann/s")] == [
        pb.RUN_STATUS_FAILED,
        pb.RUN_STATUS_COMPLETED,
    ]
    assert tenant.messages("shop/ann/s")[-2].tool_result.result_json == '{"status":"made"}'


def test_changes_of_state_and_partial_answers_leave_the_rest_waiting(tenant, tmp_path):
    def asks(id):
        original = {"id": id, "name": "refund", "args": {"amount": 1}}
        return call(f"r{id}", "adk_request_confirmation", originalFunctionCall=original, toolConfirmation={})

    held = {"requested_tool_confirmations": {"a": {}, "b": {}}}
    events = [
        event("i", "user", "refund both"),
        event("i", "shop", call("a", "refund", amount=1), call("b", "refund", amount=1)),
        event("i", "shop", asks("a"), asks("b"), long_running_tool_ids={"ra", "rb"}),
        event(
            "i", "shop", response("a", "refund", error="?"), response("b", "refund", error="?"), actions=held
        ),
        event("p", "user", actions={"state_delta": {"cart": 1}}),
        event("j", "user", response("ra", "adk_request_confirmation", confirmed=True)),
        event("j", "shop", response("a", "refund", refunded=1)),
        event("q", "user", actions={"state_delta": {"cart": 2}}),
    ]
    tenant.take(append(tmp_path / "adk.db", "s", events))
    (interrupt,) = tenant.session("shop/ann/s").open_interrupts
    resumed = tenant.run("shop/ann/s", resume=[answer(interrupt, YES)])
    assert [(each.tool_call_id, each.result_json) for each in resumed.of("tool_result")] == [
        ("b", '{"refunded":1}')
    ]
    assert resumed.run.status == pb.RUN_STATUS_COMPLETED


@pytest.mark.parametrize("seed", range(4))
def test_random_turns_and_rewinds_in_random_instalments_end_as_in_adk(seed, tenant, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_EVENTS_AT_ONCE", 7)
    dice, source = random.Random(seed), append(tmp_path / "adk.db", "s", [], plan="gold")
    session = Session(id="s", app_name="shop", user_id="ann", state={"plan": "gold"})
    for number in range(40):
        if session.events and dice.random() < 0.3:
            target = dice.choice(session.events).invocation_id
            index = [each.invocation_id for each in session.events].index(target)
            delta = asyncio.run(compute_state_delta_for_rewind(session, index))
            new = [
                event(
                    f"r{number}",
                    "user",
                    actions={"rewind_before_invocation_id": target, "state_delta": delta},
                )
            ]
        else:
            delta = {dice.choice(["a", "b", "user:c", "app:d"]): dice.choice([None, number, {"n": number}])}
            new = [event(f"i{number}", "user", f"ask {number}")]
            new.append(event(f"i{number}", "shop", f"answer {number}", actions={"state_delta": delta}))
        session.events += new
        session.state |= delta
        append(source, "s", new)
        if dice.random() < 0.25 or number == 39:
            tenant.take(source)
            assert tenant.state("shop/ann/s") == session.state
            texts = [each.content.parts[0].text for each in get_active_events(session.events)]
            assert [message.text for message in tenant.messages("shop/ann/s")] == texts
