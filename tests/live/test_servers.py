"""Calls on several replicas, and on servers that shut down, die or have other options."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from runcontrol import Client
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import YES, Api, answer, eventually, new_id, refused
from tests.ledger.commands import succeeds
from tests.live.agents import script
from tests.live.support import TARGETS, Call, has_stopped_writing, wait_for_writes
from tests.robustness.cluster import replicas


@pytest.fixture(scope="module")
def pair(postgres):
    with replicas(2, TARGETS[0], "--drain", "30", db=postgres.new_database()) as both:
        yield both


def test_another_replica_cancels_rewinds_and_deletes(pair, session, path):
    here, there = (replica.api for replica in pair)
    with Call(here, session) as call:
        first = call.exchange(["unprompted"], ["hear", "One"])
        call.send(text=script(["call", "write_in_task", {"path": path}]))
        wait_for_writes(path)
        assert there.Cancel(session_id=session).run == call.until("run_ended")
        assert has_stopped_writing(path, call)

        there.Rewind(session_id=session, to_run_id=first.run_id)
        assert call.look()["connected_with"] == ["One"]

        asked = call.exchange(["ask"])
        assert (
            refused(there.start, session, resume=[answer(asked.interrupts[0], YES)]).reason == "SESSION_BUSY"
        )
        assert refused(there.start, session, "Hello").reason == "SESSION_BUSY"
        assert Call(there, session).refusal().reason == "SESSION_BUSY"

        there.DeleteSession(session_id=session)
        assert call.refusal().reason == "SESSION_NOT_FOUND"


def test_of_calls_that_race_on_two_replicas_one_opens(pair):
    for _ in range(5):
        session = new_id()
        pair[0].api.CreateSession(session_id=session)
        calls, opened = [Call(replica.api, session) for replica in pair * 2], []
        for call in calls:
            try:
                call.until("live_changed")
                opened.append(call)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.ABORTED
                call.done_sending()
        (winner,) = opened
        winner.look()
        winner.hang_up()


def test_shutdown_lets_the_exchange_finish_and_the_conversation_goes_on_elsewhere(pair, session, path):
    leaving, staying = pair
    with Call(leaving.api, session) as call, Call(leaving.api, new_id()) as silent:
        call.send(text=script(["unprompted"], ["hear", "Hello"], ["call", "wait_for_file", {"path": path}]))
        call.until("tool_call")
        leaving.server.process.terminate()
        assert silent.refusal().reason == "SHUTTING_DOWN"
        Path(path).touch()
        assert call.until("run_ended").status == pb.RUN_STATUS_COMPLETED
        assert call.refusal().reason == "SHUTTING_DOWN"
        assert "Connect again" in call.error.details()
    with Call(staying.api, session) as call:
        assert call.look()["history"][0] == "Hello"
    assert leaving.server.process.wait() == 0


@pytest.fixture(scope="module")
def small():
    with Server(TARGETS[0], TARGETS[2], "--max-workers", "2", "--max-in-flight", "16") as server:
        yield server


@pytest.mark.parametrize("how", ["cancel", "kill_tool", "crash", "rewind"])
def test_a_queued_run_does_not_take_the_place_of_a_call_that_connects_again(small, session, path, how):
    api = Api(small.address, "agent")
    with Call(api, session) as call, Call(api, new_id()) as other:
        other.look()
        booked = call.exchange(["call", "book", {"path": f"{path}.booked"}])
        if how == "kill_tool":
            call.send(text=script(["call", "write_forever", {"path": path}]))
            wait_for_writes(path)
        else:
            pid = call.hanging()
        with Call(api, new_id()) as queued:
            if how == "crash":
                os.kill(pid, signal.SIGKILL)
            elif how == "rewind":
                api.Rewind(session_id=session, before_run_id=booked.run_id)
            else:
                api.Cancel(session_id=session)
            call.until("run_ended")
            assert call.look()["reconnected"]
            call.hang_up()
            queued.look()


def test_the_frames_of_all_calls_are_within_max_in_flight(small):
    api, deaf = Api(small.address, "agent"), {"at_once": "deaf"}
    with ThreadPoolExecutor(5) as pool, ExitStack() as stack:
        calls = [stack.enter_context(Call(api, new_id(), settings=deaf)) for _ in range(5)]
        for call in calls * 4:
            call.send(text="a" * 1_000_000)
        refusals = [pool.submit(call.refusal) for call in calls]
        assert next(as_completed(refusals)).result().reason == "SERVER_FULL"
        assert any("frames" in call.error.details() for call in calls if hasattr(call, "error"))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_call_that_its_server_cuts_off_leaves_a_sound_session(small, session, how):
    idle = new_id()
    with Call(Api(small.address, "agent"), session) as call, Call(Api(small.address, "agent"), idle):
        call.hanging(["unprompted"], ["say", "Well"], ["hear", "Hello"])
        small.stop(how)
    small.start()
    api = Api(small.address, "agent")
    (run,) = api.ListRuns(session_id=session).runs
    if how == signal.SIGTERM:
        assert run.stop.cause == pb.STOP_CAUSE_SHUTDOWN
    else:
        assert run.failure.code == "SERVER_LOST"
    assert not api.session(idle).live
    with Call(api, session) as call:
        assert call.look()["history"] == ["Hello", "Well"]
        call.hang_up()
    succeeds("verify", "--db", small.db)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_client_connects_again_and_each_message_is_stored_once(small, path, how):
    with Client(small.address, reconnect=60) as client:
        with client.live(agent="clerk", settings={"log": path}) as call:
            for text in "One", "Hold on", "Two":
                call.send_text(text)
            next(event for response in call for event in response.events if "Hold" in event.text_delta.text)
            small.stop(how)
            call.send_text("Three")
            call.done_sending()
            small.start()
            list(call)
        asked = [message.text for message in client.list_messages(call.session_id) if not message.author]
    assert asked == [f"Customer: {text}" for text in ("One", "Hold on", "Two", "Three")]


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with replicas(1, TARGETS[0], "--workspaces", tmp_path_factory.mktemp("workspaces")) as (replica,):
        yield replica


def test_each_exchange_has_its_own_changes_to_the_workspace(replica, session):
    with Call(api := replica.api, session) as call:
        call.exchange(["write", "a", "one"])
        second = call.exchange(["write", "b", "two"])
        changes = api.ListFileChanges(session_id=session, run_id=second.run_id).changes
        assert [change.path for change in changes] == ["b"]
        call.hanging(["write", "c", "three"])
        api.Cancel(session_id=session)
        call.until("run_ended")
        assert [file.path for file in api.ListFiles(session_id=session).files] == ["a", "b", "c"]
        api.Rewind(session_id=session, before_run_id=second.run_id)
        call.exchange(["write", "d", "four"])
        assert [file.path for file in api.ListFiles(session_id=session).files] == ["a", "d"]


def test_calls_share_a_worker_and_count_towards_the_servers_limit(session, path):
    with Server(TARGETS[0], "--isolation", "shared", "--max-active-runs", "2") as server:
        api = Api(server.address)
        with Call(api, session) as call, Call(api, new_id()) as other:
            assert call.look()["pid"] == other.look()["pid"]
            assert Call(api, new_id()).refusal().reason == "SERVER_FULL"
            call.send(text=script(["call", "write_in_task", {"path": path}]))
            wait_for_writes(path)
            api.Cancel(session_id=session)
            call.until("run_ended")
            assert has_stopped_writing(path, call)
            assert not other.look()["reconnected"]


def test_media_does_not_wait_for_the_ledger_and_a_ledger_that_fails_ends_the_call(replica, session, path):
    with Call(replica.api, session) as call:
        call.exchange(["background", path])
        wait_for_writes(path)
        with replica.locked():
            call.send(text=script(["say", "Stored later"]))
            for number in range(20):
                call.audio(bytes([number]))
                assert call.read().media.data == bytes([number])
        assert call.until("text_delta").text == "Stored later"
        call.until("run_ended")
        with replica.full_disk():
            call.send(text=script(["say", "Never stored"]))
            assert call.refusal().reason == "LEDGER_FAILED"
    eventually(lambda: not replica.api.session(session).live)
    with Call(replica.api, session) as call:
        assert has_stopped_writing(path, call)
