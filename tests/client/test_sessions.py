"""The calls that do not start a run, and errors, with both clients."""

import json
import os
import pickle
import re

import pytest

import runcontrol
from runcontrol import AbortController, AsyncClient, Client, errors
from runcontrol._connection import Connection
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import CODES
from runcontrol_server.testing import Server
from tests.client.support import kinds, targets
from tests.harness import ROOT


def texts(client, session):
    return [message.text for message in client.list_messages(session) if message.role == pb.ROLE_USER]


def detach(client, gate, **options):
    with client.stream(gate.text, agent="gated", on_disconnect="continue", **options) as stream:
        return stream


def test_the_two_clients_have_the_same_methods():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(Client) == public(AsyncClient)


def test_lists_go_through_every_page(client, session):
    for number in range(3):
        client.run(str(number), agent="echo", session_id=session, user_id=session)
        client.create_session(agent="echo", user_id=session)
    assert len(list(client.list_runs(session, status="completed", page_size=2))) == 3
    assert len(list(client.list_sessions(user_id=session, page_size=3))) == 4
    newest = client.list_messages(session, newest_first=True, page_size=4)
    assert "".join(message.text for message in newest) == "221100"
    messages, last_sequence = client.transcript(session)
    assert (len(messages), last_sequence) == (6, client.get_session(session).last_sequence)


def test_a_long_transcript_takes_few_calls(client, session, monkeypatch):
    client.create_session(
        session,
        agent="echo",
        messages=[runcontrol.user_message("Hello")] + [{"role": "assistant", "content": "Hi"}] * 1500,
    )
    calls, call = [], Connection.call
    monkeypatch.setattr(Connection, "call", lambda *arguments: calls.append(arguments[1]) or call(*arguments))
    assert len(client.transcript(session).messages) == 1501
    assert calls == ["ListMessages"] * 2


def test_a_fork_outlives_its_source(client, session):
    client.create_session(session, agent="echo", state={"n": 1})
    first, _ = (client.run(text, session_id=session) for text in "ab")
    fork = client.fork_session(session, at_run_id=first.run_id).session_id
    client.delete_session(session)
    assert texts(client, fork) == ["a"]
    assert json.loads(client.get_session(fork).state_json) == {"n": 1}


def test_rewind_last_counts_turns_and_not_runs(client, session):
    for text in "abc":
        waiting = client.run(text, agent="payer", session_id=session)
        client.resume(runcontrol.deny(waiting.interrupts[0]), session_id=session)
    assert len(client.rewind(session, last=2, dry_run=True).rewound.rewound_run_ids) == 4
    with pytest.raises(errors.RunNotFound, match="3 turns"):
        client.rewind(session, last=4)
    assert texts(client, session) == ["a", "b", "c"]
    undo = client.rewind(session, last=2).rewound
    assert texts(client, session) == ["a"]
    client.rewind(session, to=undo.previous_head_run_id)
    assert texts(client, session) == ["a", "b", "c"]


def test_a_queue_that_cancel_held_goes_on_when_released(client, gate, session):
    detach(client, gate, session_id=session)
    with client.stream(gate.text, session_id=session, on_busy="enqueue") as queued:
        assert queued.result.status == "queued"
        assert client.cancel(session).session.queue_held
        gate.open()
        client.release_queue(session)
        assert queued.wait().text == "before after"


def test_cancel_matching_stops_queued_and_active_runs_and_no_others(client, gate, session):
    labels = {"batch": session}
    doomed = [detach(client, gate, labels=labels) for _ in range(3)]
    doomed.append(detach(client, gate, labels=labels, session_id=doomed[0].session_id, on_busy="enqueue"))
    spared = detach(client, gate, labels={"batch": "other"})
    assert len(client.cancel_matching(labels=labels, dry_run=True)) == 4
    stopped = client.cancel_matching(labels=labels)
    assert {(run.run_id, run.status) for run in stopped} == {
        (stream.run_id, pb.RUN_STATUS_CANCELLED) for stream in doomed
    }
    assert client.cancel(spared.session_id).stopped


@pytest.mark.parametrize("filters", [{}, {"labels": {}}, {"agent": "gated", "user_id": ""}])
def test_a_missing_filter_does_not_cancel_everything(control, filters):
    with pytest.raises(ValueError, match="user"):
        control.cancel_matching(**filters)


def test_a_file_comes_back_whole_as_a_blob(client, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(data := os.urandom(5_000_000))
    result = client.run("keep", agent="rich", files=[path])
    (artifact,) = result.artifacts
    assert (artifact.name, artifact.media_type) == ("photo.png", "image/png")
    assert client.read_blob(result.session_id, artifact) == data


def test_a_signal_ends_a_watch_and_leaves_the_run_alone(client, gate):
    stream, controller, events = detach(client, gate), AbortController(), []
    for run_id, event in client.watch(stream.session_id, signal=controller.signal):
        assert run_id == stream.run_id
        events.append(event)
        if event.HasField("text_delta"):
            controller.abort()
    assert kinds(events) == ["run_accepted", "run_started", "text_delta"]
    assert client.cancel(stream.session_id).stopped


def test_a_refusal_is_raised_on_entering_the_block(client, gate, session):
    first = detach(client, gate, session_id=session)
    with pytest.raises(errors.SessionBusy) as caught, client.stream("more", session_id=session):
        pytest.fail("the block was entered")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, errors.Conflict) and copy.metadata == {"run_id": first.run_id}
    assert client.cancel(session).stopped


def test_an_invalid_field_is_named(client):
    with pytest.raises(errors.InvalidField) as caught:
        client.run("hi", agent="echo", session_id="x" * 257)
    assert (caught.value.code, caught.value.field) == ("INVALID_ARGUMENT", "session_id")


@pytest.fixture(scope="module")
def small_server():
    with Server(*targets(), "--max-active-runs", "1") as server:
        yield server


def test_a_full_server_says_when_to_retry(connect, small_server, gate):
    client = connect(small_server.address)
    with client.stream(gate.text, agent="gated"), pytest.raises(errors.ServerFull) as caught:
        client.run("hi", agent="echo")
    assert caught.value.retry_after > 0


def test_every_reason_in_the_contract_has_its_exception():
    contract = (ROOT / "protos/runcontrol/v1/run_control.proto").read_text()
    comments = " ".join(re.findall(r"//(.*)", contract))
    listed = re.findall(r"([A-Z_]+):\s+([A-Z_]{4,}(?:,\s+[A-Z_]{4,})*)", comments)
    expected = {(code, reason) for code, reasons in listed for reason in re.split(r",\s+", reasons)}
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and hasattr(kind, "reason")]
    expected |= {(code, reason) for reason, code in CODES.items() if reason != code}
    assert len(expected) > 20 and expected <= {(kind.code, kind.reason) for kind in kinds}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sesion_id": "s"}, "sesion_id"),
        ({"run_id": "r"}, "needs session_id"),
        ({"on_busy": "wait"}, "reject, enqueue, cancel, rewind"),
        ({"timeout": float("nan")}, "timeout"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"data": float("inf")}, "JSON"),
        ({"files": [pb.File(data=bytes(33 * 2**20))]}, "32 MiB"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(control, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        control.stream("hi", **options)


def test_an_endless_timeout_does_not_expire_at_once(connect, server):
    assert connect(server.address, timeout=float("inf")).list_agents()
