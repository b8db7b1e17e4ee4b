"""Pausing, proceeding, steering and crashes, with both clients."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2

from runcontrol import AsyncClient, Client, errors
from runcontrol.v1 import ledger_pb2 as pb
from tests.client import agents
from tests.client.support import Bridged
from tests.harness import eventually, health
from tests.relay import Relay
from tests.robustness.cluster import replicas

WHOLE = "Building.\n\nIt is live."


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def read_to(stream, kind):
    return next(event for event in stream if event.HasField(kind))


def names(result):
    return [call.name for call in result.tool_calls]


def test_a_pause_waits_for_the_step_past_the_clients_deadline(connect, server, client, gate, threads):
    with client.stream(gate.text, agent="builder") as stream:
        eventually(lambda: gate.builds)
        hasty = connect(server.address, timeout=0.01)
        pausing = threads.submit(hasty.cancel, stream.session_id, after_step=True)
        assert read_to(stream, "run_stopping") and stream.result.run.stop.after_step
        time.sleep(0.05)  # The deadline passes.
        gate.open()
        assert pausing.result().run.status == pb.RUN_STATUS_CANCELLED
    assert [result.outcome for result in stream.result.tool_results] == [pb.TOOL_OUTCOME_SUCCEEDED]

    rest = client.proceed(session_id=stream.session_id)
    assert (rest.text, names(rest), rest.run.proceeds) == ("It is live.", ["deploy"], True)
    assert len(gate.builds) == 1
    with pytest.raises(errors.NothingToProceed):
        client.proceed(session_id=stream.session_id)


@pytest.mark.parametrize("grace", [0, 0.01])
def test_a_grace_limits_the_wait_for_the_step(client, gate, grace):
    with client.stream(gate.text, agent="builder") as stream:
        eventually(lambda: gate.builds)
        stream.cancel(after_step=True, grace=grace)
    assert stream.result.tool_results[0].outcome == pb.TOOL_OUTCOME_UNKNOWN


def test_a_failed_run_is_retried_with_other_settings(client, gate, session):
    gate.open()
    with pytest.raises(errors.RunFailed):
        client.run(gate.text, agent="builder", session_id=session, settings={"refuse": 503})
    assert client.execute(session_id=session, proceed=True, settings={"refuse": 0}).text == "It is live."
    assert len(gate.builds) == 1


def test_an_agent_that_cannot_proceed_is_refused_by_name(client, session):
    with pytest.raises(errors.RunFailed):
        client.run("go", agent="broken", session_id=session)
    with pytest.raises(errors.CannotProceed):
        client.proceed(session_id=session)
    with pytest.raises(ValueError, match="proceed needs session_id"):
        client.proceed()


def test_steering_lets_the_step_finish_and_comes_before_the_next(client, gate, session):
    with client.stream(gate.text, agent="builder", session_id=session) as first:
        eventually(lambda: gate.builds)
        with client.stream("use staging", session_id=session, on_busy="steer") as second:
            gate.open()
            assert second.wait().text == "Noted: use staging"
        assert first.wait().run.stop.cause == pb.STOP_CAUSE_SUPERSEDED
    assert [result.outcome for result in first.result.tool_results] == [pb.TOOL_OUTCOME_SUCCEEDED]


def test_a_restarted_message_has_been_streamed_but_is_not_in_the_result(client, gate, session):
    gate.open()
    (slow := Path(f"{gate.text}.slow")).touch()
    request, shown = {"agent": "builder", "session_id": session, "run_id": "r"}, ""
    with client.stream(gate.text, **request) as stream:
        for text in stream.text():
            shown += text
            if shown == "Building.\n\nIt is ":
                gate.kill_builder()
                slow.unlink()
    assert shown == "Building.\n\nIt is \n\nIt is live."
    assert stream.result.text == client.execute(gate.text, **request).text == WHOLE


def test_a_call_that_was_repeated_is_in_the_result_once(client, gate):
    with client.stream(gate.text, agent="builder", settings={"read_only": True}) as stream:
        gate.kill_builder()
        read_to(stream, "run_continued")
        assert stream.result.run.continuations == 1
        gate.open()
        assert names(stream.wait()) == ["build", "deploy"] and len(gate.builds) == 2


@pytest.mark.parametrize(("on_crash", "read_only", "continuations"), [("continue", 0, 1), ("fail", 1, 0)])
def test_on_crash_overrides_the_default(control, gate, on_crash, read_only, continuations):
    settings = {"read_only": read_only}
    with control.stream(gate.text, agent="builder", on_crash=on_crash, settings=settings) as stream:
        gate.kill_builder()
        assert read_to(stream, "run_ended").run_ended.continuations == continuations


@pytest.mark.parametrize("count", [1, 2], ids=["one server", "two replicas"])
def test_callers_see_one_stream_through_a_shutdown_and_a_death(request, portal, threads, gate, count):
    """Four callers follow one run. Its server shuts down during the build, and dies during a message."""
    db = request.getfixturevalue("postgres").new_database() if count > 1 else ""
    (slow := Path(f"{gate.text}.slow")).touch()
    run = {"session_id": "s", "run_id": "r", "streaming": "tokens"}

    def follow(client, events):
        with client.stream(gate.text, **run) as stream:
            for event in stream:
                events.append(event)
        return stream.result

    def have_seen(text, times):
        return all([each.text_delta.text for each in events].count(text) == times for events in seen)

    def replace(old, new):
        """Replicas change places as behind a balancer, and a single server comes back."""
        old.server.process.wait()
        if old is new:
            new.start()
        relay.lead_to(new.server.address)

    with ExitStack() as stack:
        fleet = stack.enter_context(replicas(count, f"{agents.__file__}:builder", "--drain", "60", db=db))
        first, second = fleet[0], fleet[-1]
        relay = stack.enter_context(Relay(first.server.address))
        blocking = stack.enter_context(Client(relay.address, reconnect=60))
        bridged = stack.enter_context(Bridged(AsyncClient(relay.address, reconnect=60), portal))
        seen = [], []
        results = [
            threads.submit(follow, blocking, seen[0]),
            threads.submit(follow, bridged, seen[1]),
            threads.submit(blocking.execute, gate.text, **run),
        ]
        eventually(lambda: gate.builds and have_seen("Building.", 1))
        watched = threads.submit(lambda: [event for _, event in bridged.watch("s", "r")])

        first.server.process.send_signal(signal.SIGTERM)
        eventually(lambda: health(first.api) == health_pb2.HealthCheckResponse.NOT_SERVING)
        gate.open()
        replace(first, second)
        eventually(lambda: have_seen("It is ", 1))

        second.kill()
        if first is not second:
            first.start()
        replace(second, first)
        eventually(lambda: have_seen("It is ", 2))
        slow.unlink()

        for result in (each.result(60) for each in results):
            assert (result.status, result.text, names(result)) == ("completed", WHOLE, ["build", "deploy"])
        assert seen[0] == seen[1] == watched.result(60)
    assert [event.sequence for event in seen[0]] == list(range(1, len(seen[0]) + 1))
    causes = [event.run_continued.cause for event in seen[0] if event.HasField("run_continued")]
    assert causes == [pb.CONTINUE_CAUSE_HANDED_OVER, pb.CONTINUE_CAUSE_SERVER_LOST] and len(gate.builds) == 1


def test_execute_has_a_whole_window_from_each_break(control, relay, gate, session, threads):
    def rejoined(data):
        return b"before " in data

    client, relay.hold_when = Client(relay.address, reconnect=1), rejoined
    relay.release.set()
    options = {"agent": "gated", "session_id": session, "streaming": "tokens", "disconnect_grace": 60}
    result = threads.submit(client.execute, gate.text, **options)
    eventually(lambda: session in [run.session_id for run in control.list_runs(status="running")])
    relay.cut()
    assert relay.holding.wait(30)
    time.sleep(1)  # The first break's window passes.
    relay.cut()
    gate.open()
    assert result.result().text == "before after"
