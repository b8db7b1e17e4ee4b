"""Calls on several replicas, and on servers that shut down, die or have other options."""

import signal
from pathlib import Path

import grpc
import pytest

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


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_call_that_its_server_cuts_off_leaves_a_sound_session(session, how):
    with Server(TARGETS[0]) as server:
        idle = new_id()
        with Call(Api(server.address), session) as call, Call(Api(server.address), idle):
            call.hanging(["unprompted"], ["say", "Well"], ["hear", "Hello"])
            server.stop(how)
        server.start()
        api = Api(server.address)
        (run,) = api.ListRuns(session_id=session).runs
        if how == signal.SIGTERM:
            assert run.stop.cause == pb.STOP_CAUSE_SHUTDOWN
        else:
            assert run.failure.code == "SERVER_LOST"
        assert not api.session(idle).live
        with Call(api, session) as call:
            assert call.look()["history"] == ["Hello", "Well"]
            call.hang_up()
        succeeds("verify", "--db", server.db)


def test_each_exchange_has_its_own_changes_to_the_workspace(session, tmp_path):
    with (
        Server(TARGETS[0], "--workspaces", tmp_path) as server,
        Call(api := Api(server.address), session) as call,
    ):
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


def test_media_does_not_wait_for_the_ledger_and_a_ledger_that_fails_ends_the_call(session, path):
    with replicas(1, TARGETS[0]) as (replica,):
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
