"""Crashes, shutdown, overload and a failing ledger."""

import asyncio
import resource
import signal

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.tables import receipt_row
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.testing import Server
from tests.acts import UNRULY, first_act, gone, misbehave
from tests.agents.scripted import script
from tests.core.conftest import SCRIPTED, hanging, prompt, texts
from tests.core.test_queue import enqueue
from tests.harness import Api, answer, eventually, health, new_id, refused


def test_after_kill_9_everything_is_closed_or_goes_on(new_ledger, tmp_path):
    with Server(SCRIPTED, UNRULY, db=new_ledger()) as server:
        api = Api(server.address, "agent")
        done = api.run("done", script(["say", "a", 50]))
        (interrupt,) = api.run("waiting", script(["gate", f"{tmp_path}/log"])).run.interrupts
        in_tool = api.start("in tool", script(["set", "k", 1], ["say", "seen"], ["tool", "t", 1, ["hang"]]))
        in_tool.until("tool_call")
        dropped = enqueue(api, "in tool", "needs its caller")
        kept = enqueue(api, "in tool", "goes on", on_disconnect="ON_DISCONNECT_CONTINUE")
        stopping = hanging(api, "stopping")
        cancel = api.request(
            "Cancel", session_id="stopping", rewind=True, grace={"seconds": 600}, request_id="c"
        )
        unanswered = api.stub.Cancel.future(cancel)
        stopping.until("run_stopping")
        stuck = misbehave(api, "stuck", "native", tmp_path)
        stuck.until("text_delta")
        first_act(tmp_path)
        processes = psutil.Process(server.process.pid).children(recursive=True)

        server.stop(signal.SIGKILL)
        eventually(lambda: all(gone(process.pid) for process in processes))
        assert (unanswered.exception().code(), stuck.text) == (grpc.StatusCode.UNAVAILABLE, "ready")
        server.start()
        api = Api(server.address, "agent")

        replay = api.watch("in tool", in_tool.run_id)
        assert replay.finish().failure.code == "SERVER_LOST"
        assert replay.events[: len(in_tool.events)] == in_tool.events
        assert replay.of("tool_result")[0].outcome == pb.TOOL_OUTCOME_UNKNOWN
        assert api.watch("in tool", dropped.run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED
        assert api.watch("in tool", kept.run_id).finish().status == pb.RUN_STATUS_COMPLETED
        assert (texts(api, "in tool")[1], prompt(api, "in tool")["state"]) == ("seen", {"k": 1})
        assert api.stub.Cancel(cancel).rewound.rewound_run_ids == [stopping.run_id]
        again = api.watch("done", done.run_id, after=20)
        again.finish()
        assert again.events == done.events[20:]
        api.run("waiting", resume=[answer(interrupt, {"approved": True})])
        assert sorted(path.name for path in tmp_path.iterdir()) == ["acts", "log"]


def test_sigterm_drains_runs_and_then_stops_the_rest(new_ledger, tmp_path):
    with Server(SCRIPTED, "--drain", "600", db=new_ledger()) as server:
        api = Api(server.address, "agent")
        short = api.start("short", script(["wait_for", f"{tmp_path}/go"]))
        short.until("run_started")
        queued = enqueue(api, "short", "later", on_disconnect="ON_DISCONNECT_CONTINUE")
        long = hanging(api, "long")
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: health(api) == health_pb2.HealthCheckResponse.NOT_SERVING)
        assert refused(api.start, new_id(), "hi").reason == "SHUTTING_DOWN"
        assert refused(api.start, "short", "hi", on_busy="ON_BUSY_CANCEL").reason == "SHUTTING_DOWN"
        (tmp_path / "go").touch()
        assert short.finish().status == pb.RUN_STATUS_COMPLETED
        assert server.stop() == 0
        assert long.finish().stop.cause == pb.STOP_CAUSE_SHUTDOWN
        assert refused(lambda: queued).reason == "SHUTTING_DOWN"
        server.start()
        assert Api(server.address).watch("short", queued.run_id).finish().status == pb.RUN_STATUS_COMPLETED


def test_a_full_server_refuses_runs_with_a_hint_but_never_cancel():
    with Server(SCRIPTED, "--max-active-runs", "2") as server:
        api = Api(server.address)
        streams = [hanging(api, name) for name in "ab"]
        with pytest.raises(grpc.RpcError) as caught:
            api.run("c", "hi")
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert b"RetryInfo" in dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
        assert api.run("a", "edited", replace_run_id=streams[0].run_id).text == "echo: edited"
        assert api.Cancel(session_id="b").stopped
        assert api.run("c", "hi").text == "echo: hi"


def test_a_full_disk_stops_runs_and_nothing_unstored_is_seen(tmp_path):
    with Server(SCRIPTED) as server:
        api = Api(server.address)
        process = psutil.Process(server.process.pid)
        unlimited = process.rlimit(resource.RLIMIT_FSIZE)
        stream = api.start("s", script(["say", "x" * 1000, 10**6, 0.001], ["note", f"{tmp_path}/after"]))
        stream.until("text_delta")
        process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, unlimited[1]))
        assert refused(lambda: stream).reason == "LEDGER_FAILED"
        process.rlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        assert refused(api.start, "other", "hi").reason == "LEDGER_FAILED"
        process.rlimit(resource.RLIMIT_FSIZE, unlimited)
        replay = api.watch("s", stream.run_id)
        assert replay.finish().status == pb.RUN_STATUS_FAILED
        assert replay.events[: len(stream.events)] == stream.events
        assert api.run("s", "hi").text == "echo: hi"
        assert refused(api.session, "other").reason == "SESSION_NOT_FOUND"


def test_a_client_that_stops_reading_slows_nothing_and_costs_bounded_memory():
    with Server(SCRIPTED) as server:
        api, process = Api(server.address), psutil.Process(server.process.pid)
        flood = script(["emit", "bulk", "x" * 100_000, 1500])
        api.run("warm-up", script(["emit", "bulk", "x" * 100_000, 500]))
        before = process.memory_info().rss
        stalled = api.start("s", flood)
        stalled.until("run_accepted")
        other = Api(server.address)
        eventually(lambda: not other.session("s").active_run_id, 120)
        assert process.memory_info().rss - before < 75_000_000
        stalled.finish()
        assert [event.sequence for event in stalled.events] == list(range(1, 1504))


def test_folding_a_long_run_lets_other_calls_in():
    async def fold(db):
        ledger = await Ledger.open(db)
        key = (await ledger.session("", "long")).address.key
        record = await ledger.run(key, 1)
        messages, turns = {}, 0
        folding = asyncio.create_task(
            ledger.transcript(key, record, record.last_sequence, messages.__setitem__)
        )
        while not folding.done():
            await asyncio.sleep(0)
            turns += 1
        await ledger.close()
        return turns, len(messages)

    with Server(SCRIPTED) as server:
        Api(server.address).run("long", script(["say_long", "x", 6 << 20]))
        server.stop()
        turns, messages = asyncio.run(fold(server.db))
    assert (turns >= 4, messages) == (True, 3)


def test_a_stored_request_that_another_replica_has_answered_does_not_wedge_its_session():
    async def store_answer(db):
        ledger = await Ledger.open(db)
        key = (await ledger.session("", "s")).address.key
        await ledger.writer.write(Transaction({"insert_receipt": [receipt_row(key, "cancel:twice", b"")]}))
        await ledger.close()

    with Server(SCRIPTED) as server:
        api = Api(server.address)
        stream = hanging(api, "s")
        request = api.request("Cancel", session_id="s", request_id="twice", grace={"seconds": 600})
        cancelling = api.stub.Cancel.future(request)
        stream.until("run_stopping")
        server.stop(signal.SIGKILL)
        assert cancelling.exception()
        asyncio.run(store_answer(server.db))
        server.start()
        assert Api(server.address).run("s", "again").text == "echo: again"
