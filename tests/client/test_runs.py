"""Starting, following and stopping runs, with both clients."""

import asyncio
import json
import signal
import threading

import anyio
import pytest

import runcontrol
from runcontrol import AbortController, AbortSignal, AsyncClient, errors
from runcontrol.v1 import ledger_pb2 as pb
from tests.client.support import kinds


def test_events_run_from_accepted_to_ended_and_the_cursor_follows(client):
    with client.stream("a\nb", agent="echo") as stream:
        seen = [(event, stream.cursor) for event in stream]
    events = [event for event, _ in seen]
    assert (kinds(events)[0], kinds(events)[-1]) == ("run_accepted", "run_ended")
    assert [cursor for _, cursor in seen] == [event.sequence for event in events]
    assert (stream.result.status, stream.result.text) == ("completed", "a\nb")


def test_text_is_the_answer_without_reasoning(client):
    with client.stream("go", agent="rich") as stream:
        assert "".join(stream.text()) == stream.result.text == "Let me add.\n\nIt is 3."
    assert stream.result.reasoning == "thinking"


@pytest.mark.parametrize("method", ["run", "execute"])
def test_structured_values_arrive_exactly(client, method):
    data = {"big": 2**63 + 1, "one": 1, "none": None, "text": "é"}
    result = getattr(client, method)(agent="rich", data=data, state={"plan": "free"})
    assert result.output == {"data": data, "state": {"plan": "free"}}
    assert result.text == "Let me add.\n\nIt is 3."
    assert [call.name for call in result.tool_calls] == ["add"]
    assert [json.loads(each.result_json) for each in result.tool_results] == [3]


def test_a_replaced_message_replaces_its_text(client):
    assert client.run("go", agent="guarded").text == "final"


def test_execute_fetches_what_did_not_fit_its_response(client):
    assert client.execute("go", agent="wordy").text == "\n\n".join(letter * 2_000_000 for letter in "abc")


@pytest.mark.parametrize(
    ("method", "streaming", "text"), [("run", "tokens", "partial"), ("run", None, ""), ("execute", None, "")]
)
def test_a_failed_run_raises_with_its_partial_result(client, method, streaming, text):
    with pytest.raises(errors.RunFailed) as caught:
        getattr(client, method)("go", agent="broken", streaming=streaming)
    assert (caught.value.reason, caught.value.result.text) == ("AGENT_ERROR", text)


def test_text_raises_for_a_failed_run_and_events_do_not(client):
    with pytest.raises(errors.RunFailed), client.stream("go", agent="broken") as stream:
        list(stream.text())
    with client.stream("go", agent="broken") as stream:
        assert list(stream)[-1].run_ended.status == pb.RUN_STATUS_FAILED


def test_the_run_has_stopped_when_the_block_is_left(client, gate):
    with client.stream(gate.text, agent="gated") as stream:
        next(stream.text())
    assert gate.agent_stopped
    assert (stream.result.status, stream.result.text) == ("cancelled", "before ")


def test_an_exception_in_the_block_stops_the_run_and_passes_through(client, gate):
    with pytest.raises(KeyError), client.stream(gate.text, agent="gated") as stream:
        next(stream.text())
        raise KeyError
    assert gate.agent_stopped and stream.result.status == "cancelled"


@pytest.mark.parametrize("agent", ["gated", "echo"])
def test_leaving_early_rewinds_if_asked_even_when_the_run_has_ended_unseen(client, gate, agent):
    with client.stream(gate.text, agent=agent, on_disconnect="rewind") as stream:
        next(stream.text())
        if agent == "echo":
            list(client.watch(stream.session_id, stream.run_id))
    assert stream.result.run.rewound
    assert list(client.list_messages(stream.session_id)) == []


def test_a_run_that_was_read_to_its_end_is_not_rewound(client):
    result = client.run("kept", agent="echo", on_disconnect="rewind")
    assert not client.get_run(result.session_id, result.run_id).rewound


def test_a_run_told_to_continue_outlives_the_block_and_is_watched_from_the_cursor(client, gate):
    with client.stream(gate.text, agent="gated", on_disconnect="continue") as stream:
        first = next(stream.text())
    gate.open()
    rest = [
        event for _, event in client.watch(stream.session_id, stream.run_id, after_sequence=stream.cursor)
    ]
    assert first + "".join(event.text_delta.text for event in rest) == "before after"


def test_cancel_inside_the_block_leaves_the_last_events_to_read(client, gate):
    with client.stream(gate.text, agent="gated") as stream:
        next(stream.text())
        assert stream.cancel(reason="enough").stopped and gate.agent_stopped
        assert list(stream)[-1].run_ended.stop.reason == "enough"


def test_deleting_the_session_under_a_stream_does_not_bring_it_back(client, gate):
    with client.stream(gate.text, agent="gated") as stream:
        next(stream.text())
        client.delete_session(stream.session_id)
    with pytest.raises(errors.SessionNotFound):
        client.get_session(stream.session_id)


def test_an_abort_ends_the_stream_normally_with_partial_results(client, gate):
    controller = AbortController()
    with client.stream(gate.text, agent="gated", signal=controller.signal) as stream:
        for _ in stream.text():
            threading.Thread(target=controller.abort, args=["stop button"]).start()
        assert gate.agent_stopped
    result = stream.result
    assert (result.status, result.text, result.run.stop.reason) == ("cancelled", "before ", "stop button")


def test_a_reason_of_any_length_still_stops_the_run(client, gate):
    controller = AbortController()
    with client.stream(gate.text, agent="gated", signal=controller.signal) as stream:
        controller.abort("é" * 10_000)
        assert stream.wait().status == "cancelled"


def test_a_timeout_signal_stops_a_run_told_to_continue(client, gate):
    result = client.run(gate.text, agent="gated", on_disconnect="continue", signal=AbortSignal.timeout(0.05))
    assert result.status == "cancelled" and "timed out" in result.run.stop.reason


def test_a_signal_that_is_already_aborted_sends_nothing(client, session):
    result = client.run("hi", agent="echo", session_id=session, signal=AbortSignal.timeout(0))
    assert (result.status, result.run.stop.method) == ("cancelled", pb.STOP_METHOD_NOT_STARTED)
    with pytest.raises(errors.SessionNotFound):
        client.get_session(session)


def test_race_returns_the_first_to_complete_once_the_rest_have_stopped(client, gate):
    streams = [
        client.stream(gate.text, agent="gated", on_disconnect="rewind"),
        client.stream("go", agent="broken"),
        client.stream("go", agent="payer"),
        client.stream("go", agent="nobody"),
        client.stream("Count to 20", agent="count"),
    ]
    assert client.race(streams).run_id == streams[-1].run_id
    assert streams[0].result.status == "cancelled" and streams[0].result.run.rewound
    assert not client.get_session(streams[2].session_id).open_interrupts


def test_a_race_with_no_winner_says_what_became_of_each(client, gate):
    streams = [client.stream("go", agent=agent) for agent in ("broken", "nobody")]
    with pytest.raises(errors.NoWinner) as caught:
        client.race(streams)
    assert list(map(type, caught.value.outcomes)) == [errors.RunFailed, errors.AgentNotFound]
    with pytest.raises(errors.NoWinner, match="cancelled"):
        client.race([client.stream(gate.text, agent="gated")], signal=AbortSignal.timeout(0.05))


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (runcontrol.approve, "paid 5"),
        (lambda interrupt: runcontrol.approve(interrupt.id, {"amount": 7}), "paid 7"),
        (runcontrol.deny, "not paid"),
        (runcontrol.decline, ""),
    ],
)
def test_resume_answers_an_approval(client, reply, text):
    waiting = client.run("go", agent="payer")
    assert waiting.status == "input_required"
    assert client.resume(*map(reply, waiting.interrupts), session_id=waiting.session_id).text == text


def test_the_caller_runs_its_own_tool(client):
    tool = runcontrol.client_tool("locate", "Finds the user.", {"type": "object"})
    waiting = client.run("go", agent="asker", tools=[tool])
    (interrupt,) = waiting.interrupts
    assert (interrupt.tool_call.name, json.loads(interrupt.tool_call.args_json)) == (
        "locate",
        {"type": "object"},
    )
    done = client.resume(runcontrol.answer(interrupt, "Oslo"), session_id=waiting.session_id)
    assert [each.result_json for each in done.tool_results] == ['"Oslo"']


def test_replace_regenerates_without_input_and_edits_with_it(client):
    first = client.run("one", agent="echo")
    again = client.run(session_id=first.session_id, replace_run_id=first.run_id)
    edited = client.run("two", session_id=first.session_id, replace_run_id=again.run_id)
    assert (again.text, edited.text) == ("one", "two")
    assert [message.text for message in client.list_messages(first.session_id)] == ["two", "two"]


def test_the_same_run_id_joins_the_run_even_from_past_its_end(client, session):
    ids = {"agent": "echo", "session_id": session, "run_id": "r"}
    with client.stream("once", **ids) as stream:
        stream.wait()
    assert client.run("once", **ids).text == "once"
    assert client.run("once", **ids, after_sequence=stream.cursor).status == "completed"
    assert len(list(client.list_runs(session))) == 1


def test_limits_reach_the_server(client, gate):
    assert client.run(gate.text, agent="gated", timeout=0.02).run.stop.cause == pb.STOP_CAUSE_TIMEOUT


def test_a_stream_is_read_only_inside_its_block(client):
    with pytest.raises(RuntimeError, match="with"):
        list(client.stream("hi", agent="echo"))


def test_keyboard_interrupt_during_a_read_stops_the_run(control, gate):
    main = threading.main_thread().ident
    with pytest.raises(KeyboardInterrupt), control.stream(gate.text, agent="gated") as stream:
        for _ in stream.text():
            threading.Timer(0.02, signal.pthread_kill, [main, signal.SIGINT]).start()
    assert gate.agent_stopped and stream.result.status == "cancelled"


async def test_cancelling_the_task_waits_for_the_run_to_stop(server, gate):
    async with AsyncClient(server.address) as client:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline, client.stream(gate.text, agent="gated") as stream:
                async for _ in stream.text():
                    deadline.reschedule(0)
        assert gate.agent_stopped and stream.result.status == "cancelled"


async def test_an_anyio_cancel_scope_waits_for_the_run_to_stop(server, gate):
    async with AsyncClient(server.address) as client:
        with anyio.CancelScope() as scope:
            async with client.stream(gate.text, agent="gated") as stream:
                async for _ in stream.text():
                    scope.cancel()
        assert scope.cancelled_caught and gate.agent_stopped and stream.result.status == "cancelled"


async def test_cancelling_a_race_stops_all_its_runs(server, gate):
    async with AsyncClient(server.address) as client:
        streams = [client.stream(gate.text, agent="gated") for _ in range(3)]
        race = asyncio.create_task(client.race(streams))
        while not all(stream.result.text for stream in streams):
            await asyncio.sleep(0.005)
        race.cancel()
        with pytest.raises(asyncio.CancelledError):
            await race
        assert [stream.result.status for stream in streams] == ["cancelled"] * 3


async def test_the_blocking_client_works_inside_an_event_loop(control):
    result = control.run("hi", agent="echo")
    assert next(control.list_messages(result.session_id)).text == "hi"
