"""Broken connections, with both clients."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from runcontrol import AbortController, AbortError, AsyncClient, Client, _run, errors
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.auth.support import token_of, write_callers
from tests.client import agents
from tests.client.support import Bridged, targets
from tests.harness import Api, eventually


def test_a_stream_goes_on_from_its_cursor_with_no_gap_or_repeat(connect, relay):
    client, events = connect(relay.address, reconnect=30), []
    with client.stream("Count to 40", agent="count") as stream:
        for event in stream:
            events.append(event)
            if event.text_delta.text in ("2 ", "20 "):
                relay.cut()
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert stream.result.text.split() == [str(number) for number in range(1, 41)]
    assert stream.result.status == "completed" and relay.connections > 1


@pytest.mark.parametrize("method", ["run", "execute"])
def test_a_run_whose_answer_was_lost_runs_once(connect, relay, session, method):
    client = connect(relay.address, reconnect=30)
    relay.cut_when = lambda data: session.encode() in data
    assert getattr(client, method)("hi", agent="echo", session_id=session).text == "hi"
    assert len(list(client.list_runs(session))) == 1 and relay.connections == 2


def test_a_rewind_whose_answer_was_lost_acts_once(connect, control, relay, session):
    _, second = (control.run(text, agent="echo", session_id=session) for text in "ab")
    relay.cut_when = lambda data: b"the reason" in data
    response = connect(relay.address, reconnect=30).rewind(session, last=1, reason="the reason")
    assert list(response.rewound.rewound_run_ids) == [second.run_id] and relay.connections == 2
    assert [message.text for message in control.list_messages(session)] == ["a", "a"]


def test_a_watch_goes_on_from_its_cursor(connect, control, relay, gate):
    with control.stream(gate.text, agent="gated") as stream:
        sequences = []
        for _, event in connect(relay.address).watch(stream.session_id, stream.run_id, reconnect=30):
            sequences.append(event.sequence)
            if event.text_delta.text == "before ":
                relay.cut()
                gate.open()
    assert sequences == list(range(1, len(sequences) + 1)) and event.HasField("run_ended")


def test_a_rejoined_stream_hears_at_once_that_it_is_back(gate):
    """Otherwise a second break before the next heartbeat would count against the first one's window."""
    with Server(f"{agents.__file__}:gated", "--heartbeat", "3600") as server:
        api = Api(server.address)
        first = api.start("s", gate.text, run_id="r")
        cursor = first.until("text_delta").sequence
        again = api.start("s", gate.text, run_id="r", after_sequence=cursor, deadline=30)
        assert not next(again.call).events


def test_calls_go_on_with_a_new_token_if_their_run_waits_for_it(portal, gate, tmp_path):
    callers, holder = write_callers(tmp_path / "callers.toml", old={}, new={}), ["old"]
    with Server(*targets(), "--auth-file", callers) as server, ExitStack() as stack:
        options = {"address": server.address, "token": lambda: token_of(holder[0])}
        blocking = stack.enter_context(Client(**options))
        bridged = stack.enter_context(Bridged(AsyncClient(**options), portal))
        patient = stack.enter_context(bridged.stream(gate.text, agent="gated", reconnect=60))
        watch = blocking.watch(patient.session_id, patient.run_id)
        next(watch)
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(gate.open)
        executed = threads.submit(blocking.execute, gate.text, agent="gated", reconnect=60)
        with pytest.raises(errors.Unauthenticated), blocking.stream(gate.text, agent="gated") as impatient:
            eventually(lambda: len(list(blocking.list_runs(status="running"))) == 3)
            holder[0] = "new"
            write_callers(callers, new={})
            impatient.wait()
        gate.open()
        assert patient.wait().text == executed.result().text == "before after"
        assert list(watch)[-1][1].run_ended.status == pb.RUN_STATUS_COMPLETED
        holder[0] = "old"
        with pytest.raises(errors.Unauthenticated):
            blocking.execute("hi", agent="echo", reconnect=60)


def test_a_blob_goes_on_from_its_last_byte(connect, control, relay):
    data = os.urandom(4_000_000)
    result = control.run("keep", agent="rich", files=[pb.File(name="big", data=data)])
    passed = []
    relay.cut_when = lambda chunk: passed.append(len(chunk)) or sum(passed) > 2_500_000
    assert connect(relay.address, reconnect=30).read_blob(result.session_id, result.artifacts[0]) == data
    assert relay.connections == 2


@pytest.mark.parametrize("reconnect", [0, 0.2])
def test_a_connection_that_stays_broken_raises_and_the_server_stops_the_run(
    connect, control, relay, gate, reconnect
):
    client = connect(relay.address, reconnect=reconnect)
    with pytest.raises(errors.Unavailable), client.stream(gate.text, agent="gated") as stream:
        for _ in stream.text():
            relay.refusing = True
            relay.cut()
    assert stream.result.text == "before "
    *_, (_, last) = control.watch(stream.session_id, stream.run_id)
    assert last.run_ended.stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_leaving_raises_if_the_stop_cannot_be_confirmed(connect, relay, gate):
    with pytest.raises(errors.Unavailable), connect(relay.address).stream(gate.text, agent="gated"):
        relay.refusing = True
        relay.cut()


def test_closing_the_client_ends_a_stream_that_would_reconnect(connect, server, gate):
    client = connect(server.address, reconnect=3600)
    with pytest.raises(errors.Unavailable), client.stream(gate.text, agent="gated") as stream:
        for _ in stream.text():
            threading.Thread(target=client.close).start()
    gate.open()
    with pytest.raises(errors.Unavailable, match="closed"):
        client.list_agents()


def test_a_signal_gives_up_on_a_server_that_never_answers(connect, monkeypatch):
    monkeypatch.setattr(_run, "_ACCEPT_WAIT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = connect(f"127.0.0.1:{silent.getsockname()[1]}", reconnect=3600)
        controller, held = AbortController(), []
        threading.Thread(target=lambda: (held.append(silent.accept()[0]), controller.abort("enough"))).start()
        with pytest.raises(AbortError, match="enough"):
            client.run("hi", signal=controller.signal)
        held[0].close()


async def test_a_task_cancelled_before_the_acceptance_arrives_still_stops_its_run(control, relay, gate):
    loop = asyncio.get_running_loop()
    async with AsyncClient(relay.address, reconnect=3600) as client:
        stream = client.stream(gate.text, agent="gated")
        task = asyncio.create_task(stream.wait())

        def hold_back_the_acceptance(data):
            if stream.run_id.encode() in data and not task.cancelling():
                loop.call_soon_threadsafe(task.cancel)
                list(control.watch(stream.session_id, stream.run_id))

        relay.cut_when = hold_back_the_acceptance
        with pytest.raises(asyncio.CancelledError):
            await task
    assert control.get_run(stream.session_id, stream.run_id).status == pb.RUN_STATUS_CANCELLED


def test_a_stream_learns_the_end_of_its_run_from_a_restarted_server(connect, gate):
    with Server(*targets()) as server:
        client = connect(server.address, reconnect=60)
        with pytest.raises(errors.RunFailed) as caught, client.stream(gate.text, agent="gated") as stream:
            for _ in stream.text():
                server.stop(signal.SIGKILL)
                server.start()
    assert (caught.value.reason, caught.value.result.text) == ("SERVER_LOST", "before ")
