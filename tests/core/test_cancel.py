"""Stopping agents that cooperate: Cancel, disconnects and limits."""

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.core.conftest import custom, hanging, prompt, texts
from tests.harness import eventually, kind, refused

MINUTE = {"seconds": 60}


def test_a_second_client_cancels_and_every_watcher_gets_one_ending(api, session):
    stream = hanging(api, session, ["say", "partial"])
    watch = api.watch(session, stream.run_id)
    response = api.Cancel(session_id=session, reason="wrong way")
    assert response.stopped
    assert response.run == stream.finish() == watch.finish()
    stop = pb.Stop(cause="STOP_CAUSE_REQUESTED", reason="wrong way", method="STOP_METHOD_COOPERATIVE")
    assert response.run.stop == stop
    assert [kind(event) for event in watch.events[-3:]] == ["run_stopping", "message_ended", "run_ended"]
    assert watch.events == stream.events
    last = api.messages(session)[-1]
    assert (last.text, last.incomplete) == ("partial", True)
    assert not api.Cancel(session_id=session).stopped


def test_of_two_parallel_tools_the_finished_one_keeps_its_result(api, session):
    stream = api.start(
        session, script(["together", ["tool", "slow", 1, ["emit", "began"], ["hang"]], ["tool", "fast", 2]])
    )
    stream.until("tool_result")
    effects = api.Cancel(session_id=session, rewind=True).rewound.effects
    assert {effect.call.name: effect.outcome for effect in effects} == {
        "fast": pb.TOOL_OUTCOME_SUCCEEDED,
        "slow": pb.TOOL_OUTCOME_UNKNOWN,
    }


def test_after_a_cancel_at_any_event_every_call_has_a_result(api, session):
    tools = ["together", ["tool", "a", 1, ["sleep", 0.002]], ["tool", "b", 2, ["sleep", 0.008]]]
    text = script(["say", "x", 2, 0.004], tools, ["say", "y", 2, 0.004], tools, ["hang"])
    for count in range(1, 16):
        stream = api.start(session, text)
        for _ in range(count):
            stream.until(lambda event: True)
        assert api.Cancel(session_id=session, run_id=stream.run_id).run == stream.finish()
        calls = sorted(made.tool_call_id for made in stream.of("tool_call"))
        assert calls == sorted(result.tool_call_id for result in stream.of("tool_result"))
    history = prompt(api, session)["history"]
    assert sum(len(item[2]) for item in history) == sum(item[0] == "tool" for item in history) > 0


def test_a_late_cancel_leaves_the_next_run_alone(api, session):
    first = api.run(session, "one")
    second = hanging(api, session)
    assert not api.Cancel(session_id=session, run_id=first.run_id).stopped
    assert (
        refused(api.Cancel, session_id=session, run_id=first.run_id, rewind=True).reason == "RUN_NOT_LATEST"
    )
    assert api.session(session).active_run_id == second.run_id


def test_a_repeated_cancel_gets_the_first_answer(api, session):
    stream = hanging(api, session)
    first = api.Cancel(session_id=session, rewind=True, request_id="once")
    assert (first.run.run_id, first.run.rewound) == (stream.run_id, True)
    later = hanging(api, session)
    assert api.Cancel(session_id=session, rewind=True, request_id="once") == first
    assert api.session(session).active_run_id == later.run_id


def test_stop_and_undo_works_on_a_run_that_just_finished_only_by_its_id(api, session):
    stream = api.run(session, "one")
    assert not api.Cancel(session_id=session, rewind=True).HasField("rewound")
    response = api.Cancel(session_id=session, run_id=stream.run_id, rewind=True)
    assert (response.stopped, list(response.rewound.rewound_run_ids)) == (False, [stream.run_id])
    assert texts(api, session) == []


def test_with_grace_the_agent_sees_the_signal_but_starts_no_tool(api, session, tmp_path):
    steps = ["emit", "up"], ["wait_for_signal"], ["say", "bye"], ["tool", "t", 1, ["note", f"{tmp_path}/ran"]]
    stream = api.start(session, script(*steps))
    stream.until("custom")
    run = api.Cancel(session_id=session, grace=MINUTE, reason="enough").run
    assert run == stream.finish()
    assert (run.status, stream.text, custom(stream, "aborted")) == (
        pb.RUN_STATUS_CANCELLED,
        "bye",
        ["enough"],
    )
    assert not stream.of("tool_call")
    assert not (tmp_path / "ran").exists()


def test_the_earliest_deadline_and_the_first_cause_win(api, session):
    stream = hanging(api, session)
    patient = api.stub.Cancel.future(
        api.request("Cancel", session_id=session, grace={"seconds": 3000}, reason="first")
    )
    stream.until("run_stopping")
    second = api.Cancel(session_id=session, reason="second", rewind=True)
    assert (second.run.stop.reason, second.run.stop.rewind, second.run.rewound) == ("first", True, True)
    assert patient.result().run.status == pb.RUN_STATUS_CANCELLED


def test_an_accepted_stop_completes_after_its_caller_leaves(api, session):
    stream = hanging(api, session)
    call = api.stub.Cancel.future(
        api.request("Cancel", session_id=session, grace={"nanos": 300_000_000}, rewind=True)
    )
    stream.until("run_stopping")
    call.cancel()
    stream.finish()
    assert texts(api, session) == []


def test_a_shielded_block_finishes_and_the_next_step_does_not_begin(api, session, tmp_path):
    block = ["shield", ["emit", "inside"], ["wait_for_signal"], ["sleep", 1.7], ["note", f"{tmp_path}/in"]]
    stream = api.start(session, script(block, ["note", f"{tmp_path}/after"]))
    stream.until("custom")
    assert api.Cancel(session_id=session).run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_deferred_write_happens_only_if_the_run_completes(api, session, tmp_path):
    memory = tmp_path / "memory"
    stream = hanging(api, session, ["remember", str(memory)])
    api.Cancel(session_id=session)
    assert not memory.exists()
    stream = api.start(session, script(["remember", str(memory), ["emit", "writing"], ["wait_for_signal"]]))
    stream.until("custom")
    response = api.Cancel(session_id=session, rewind=True)
    assert (response.run.status, memory.read_text()) == (pb.RUN_STATUS_COMPLETED, "remembered\n")
    assert [(effect.call.name, effect.outcome) for effect in response.rewound.effects] == [
        ("remember", pb.TOOL_OUTCOME_SUCCEEDED)
    ]


@pytest.mark.parametrize(("choice", "kept"), [("ON_DISCONNECT_UNSPECIFIED", 2), ("ON_DISCONNECT_REWIND", 0)])
def test_cancelling_the_call_stops_the_run(api, session, choice, kept):
    stream = hanging(api, session, ["say", "partial"], on_disconnect=choice)
    stream.call.cancel()
    assert api.watch(session, stream.run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert len(texts(api, session)) == kept


def test_a_dropped_connection_stops_the_run(api, server, session):
    other = type(api)(server.address, "agent")
    stream = hanging(other, session)
    other.channel.close()
    assert api.watch(session, stream.run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_the_calls_deadline_is_a_timeout(api, session):
    stream = hanging(api, session, deadline=2)
    with pytest.raises(grpc.RpcError):
        stream.finish()
    assert api.watch(session, stream.run_id).finish().stop.cause == pb.STOP_CAUSE_TIMEOUT


def test_a_continuing_run_is_picked_up_without_gap_or_repeat(api, session, tmp_path):
    text = script(["say", "a", 20, 0.002], ["wait_for", f"{tmp_path}/go"], ["say", "b", 20])
    stream = api.start(session, text, on_disconnect="ON_DISCONNECT_CONTINUE")
    stream.until("text_delta")
    stream.call.cancel()
    watch = api.watch(session, stream.run_id, stream.events[-1].sequence)
    (tmp_path / "go").touch()
    assert watch.finish().status == pb.RUN_STATUS_COMPLETED
    assert stream.text + watch.text == "a" * 20 + "b" * 20


def test_a_caller_that_rejoins_within_the_grace_keeps_its_run(api, session):
    text = script(["emit", "up"], ["sleep", 2.5], ["emit", "alive"], ["hang"])
    fields = {"run_id": "r", "disconnect_grace": {"seconds": 2}}
    first = api.start(session, text, **fields)
    cursor = first.until("custom").sequence
    first.call.cancel()
    second = api.start(session, text, after_sequence=cursor, **fields)
    assert second.until(lambda event: True).custom.name == "alive"
    second.call.cancel()
    assert api.watch(session, "r").finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED


def test_closing_a_watch_or_one_of_two_callers_stops_nothing(api, session, tmp_path):
    text = script(["emit", "up"], ["wait_for", f"{tmp_path}/go"])
    streams = [api.start(session, text, run_id="r") for _ in range(2)]
    for stream in streams:
        stream.until("custom")
    watch = api.watch(session, "r")
    watch.until("custom")
    watch.call.cancel()
    streams[0].call.cancel()
    eventually(lambda: not next(streams[1].call).events)
    (tmp_path / "go").touch()
    assert streams[1].finish().status == pb.RUN_STATUS_COMPLETED


@pytest.mark.parametrize(
    ("limits", "steps", "cause", "calls"),
    [
        ({"timeout": {"nanos": 50_000_000}}, [], "TIMEOUT", 0),
        ({"max_tokens": 10}, [["spend", 4, 4], ["tool", "a"], ["spend", 1, 1], ["tool", "b"]], "BUDGET", 1),
        ({"max_tool_calls": 2}, [["tool", "a"], ["tool", "b"], ["tool", "c"]], "BUDGET", 2),
        (
            {"max_cost_usd": 1},
            [["spend", 500, 0, "house"], ["tool", "a"], ["spend", 0, 300, "house"]],
            "BUDGET",
            1,
        ),
    ],
)
def test_a_limit_stops_the_run(api, session, limits, steps, cause, calls):
    run = api.run(session, script(*steps, ["hang"]), limits=limits).run
    assert (pb.StopCause.Name(run.stop.cause), run.usage.tool_calls) == (f"STOP_CAUSE_{cause}", calls)


def test_cost_comes_from_known_prices_and_is_unset_for_others(api, session):
    assert api.run(session, script(["spend", 10**6, 0, "openai/gpt-4o"])).run.usage.cost_usd == 2.5
    unknown = script(["spend", 1, 1, "house"], ["spend", 1, 1, "nobody's"], ["spend", 1, 1, "house"])
    assert not api.run(session, unknown).run.usage.HasField("cost_usd")
    run = api.run(session, unknown, limits={"max_cost_usd": 5}).run
    assert (run.status, run.failure.code) == (pb.RUN_STATUS_FAILED, "LIMIT_EXCEEDED")
    assert "nobody's" in run.failure.message
