"""What a completed turn leaves running is its session's, and a helper is its worker's."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from runcontrol_server.testing import Server
from tests.acts import acts, descendants, first_act, gone, has_stopped, still_acts
from tests.agents.scripted import script
from tests.core.conftest import hanging
from tests.harness import AGENTS, Api, eventually, new_id
from tests.workers.conftest import wait_until_free, worker_of_next_run

MIXED = f"{AGENTS}/mixed.py:agent"
PROCESSES = ["serve", "daemon", "through_helper"]
KINDS = [*PROCESSES, "thread", "task", "piped"]


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(MIXED)


def leave(api, session, name, folder, *words):
    """Gives the run, with its agent's output as attributes."""
    folder.mkdir(exist_ok=True)
    stream = api.run(session, " ".join(["leave", name, str(folder), *words]))
    vars(stream).update(json.loads(stream.run.output_json))
    return stream


def force_a_stop(api, session, folder):
    folder.mkdir()
    api.start(session, f"setsid {folder}")
    first_act(folder)
    api.Cancel(session_id=session)
    assert all(map(gone, acts(folder)))


@pytest.mark.parametrize("name", KINDS)
def test_it_outlives_other_sessions_stops_and_ends_with_its_session(api, session, tmp_path, name):
    leave(api, session, name, tmp_path)
    for number in range(3):
        force_a_stop(api, new_id(), tmp_path / str(number))
    assert still_acts(tmp_path)
    api.DeleteSession(session_id=session)
    assert all(map(gone, acts(tmp_path)))


@pytest.mark.parametrize("name", PROCESSES)
def test_a_process_outlives_a_later_turns_stop_and_a_crash(api, session, tmp_path, name):
    first = leave(api, session, name, tmp_path)
    force_a_stop(api, session, tmp_path / "later")
    assert gone(first.worker) and still_acts(tmp_path) and still_acts(tmp_path)
    second = leave(api, session, name, tmp_path / "second")
    os.kill(second.worker, signal.SIGKILL)
    assert still_acts(tmp_path) and (name == "serve" or still_acts(tmp_path / "second"))
    api.Rewind(session_id=session, before_run_id=first.run_id)
    assert all(map(gone, acts(tmp_path) + acts(tmp_path / "second")))


@pytest.mark.parametrize("name", KINDS)
def test_it_outlives_a_later_turn_that_is_stopped_while_it_awaits(api, session, tmp_path, name):
    leave(api, session, name, tmp_path)
    hanging(api, session)
    api.Cancel(session_id=session, rewind=True)
    assert still_acts(tmp_path)
    api.DeleteSession(session_id=session)


@pytest.mark.parametrize("name", KINDS)
def test_a_rewind_ends_what_its_turn_left_and_no_earlier_turns_process(api, session, tmp_path, name):
    leave(api, session, "serve", tmp_path / "first")
    second = leave(api, session, name, tmp_path)
    first_act(tmp_path)
    api.Rewind(session_id=session, before_run_id=second.run_id)
    assert has_stopped(tmp_path) and still_acts(tmp_path / "first")
    api.DeleteSession(session_id=session)


def test_a_rewind_of_a_later_turns_process_leaves_an_earlier_turns_thread(api, session, tmp_path):
    leave(api, session, "thread", tmp_path / "first")
    api.Rewind(session_id=session, before_run_id=leave(api, session, "daemon", tmp_path).run_id)
    assert all(map(gone, acts(tmp_path))) and still_acts(tmp_path / "first")
    api.DeleteSession(session_id=session)


def test_a_cancel_reaches_a_job_in_an_earlier_turns_process_pool(api, session, tmp_path):
    leave(api, session, "pool", tmp_path)
    api.start(session, f"leave pool_job {tmp_path}")
    actor = first_act(tmp_path)
    api.Cancel(session_id=session)
    assert gone(actor)


def test_a_pool_that_was_closed_reserves_no_worker(api, session, tmp_path):
    worker = leave(api, session, "closed_pool", tmp_path).worker
    wait_until_free(api, worker, tmp_path / "free")


def test_no_later_run_gets_a_client_whose_task_a_stop_has_cancelled(api, session, tmp_path):
    (folder := tmp_path / "hang").mkdir()
    api.start(session, f"leave batcher {folder} bare")
    first_act(folder)
    api.Cancel(session_id=session)
    assert leave(api, session, "batcher", tmp_path, "bare").result is False
    api.DeleteSession(session_id=session)


def test_an_edit_starts_after_what_it_replaces_has_ended(api, session, tmp_path):
    first = leave(api, session, "daemon", tmp_path)
    actor = first_act(tmp_path)
    api.start(session, script(["say", "edited"]), replace_run_id=first.run_id).until("text_delta")
    assert gone(actor)


def test_a_later_turn_finds_the_handle_and_then_the_worker_is_free_again(api, session, tmp_path):
    worker = leave(api, session, "serve", tmp_path).worker
    assert worker_of_next_run(api) != worker
    assert leave(api, session, "stop_serving", tmp_path).result == -signal.SIGTERM
    wait_until_free(api, worker, tmp_path / "free")


@pytest.mark.parametrize("name", ["helper", "shared_helper"])
def test_a_helper_serves_other_sessions_and_ends_with_its_worker(api, session, tmp_path, name):
    first, second = (leave(api, each, name, tmp_path, "bare") for each in (new_id(), session))
    assert (first.worker, first.result) == (second.worker, second.result)
    force_a_stop(api, session, tmp_path / "stop")
    assert gone(first.result)


def test_a_shared_helper_survives_a_stop_that_keeps_its_worker(api, session, tmp_path):
    force_a_stop(api, session, tmp_path / "first")
    helper = leave(api, session, "shared_helper", tmp_path).result
    hanging(api, session)
    api.Cancel(session_id=session)
    assert leave(api, session, "shared_helper", tmp_path).result == helper


def test_threads_that_never_end_reserve_only_so_many_workers_and_reach_no_later_run(serve_agents, tmp_path):
    api = Api(serve_agents(MIXED).address)
    sessions = [f"session{number}" for number in range(24)]
    workers = {leave(api, session, "eavesdrop", tmp_path / session).worker for session in sessions}
    assert 16 < len(workers) <= 19
    for session in sessions:
        found = tmp_path / session / "found"
        assert set(eventually(found.exists) and found.read_text().split()) <= {session, "none"}


def test_it_ends_when_its_session_idles_out_or_the_server_ends(session, tmp_path):
    with Server(MIXED, "--session-idle", "1") as server:
        api = Api(server.address)
        leave(api, session, "daemon", tmp_path)
        idled = first_act(tmp_path)
        eventually(lambda: gone(idled))
        leave(api, session, "daemon", tmp_path / "last")
        processes = descendants(server)
        assert server.stop() == 0
        assert all(gone(process.pid) for process in processes)


def test_a_session_whose_first_commit_is_slow_is_not_taken_for_deleted(session, tmp_path):
    """Each second, the server looks in the ledger for the sessions that have run on it."""
    with Server(MIXED) as server, closing(sqlite3.connect(server.db)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        stream = Api(server.address).start(session, f"leave daemon {tmp_path}")
        time.sleep(1.5)
        other_program.rollback()
        stream.finish()
        time.sleep(1.5)
        assert not gone(first_act(tmp_path))


def test_a_reserved_worker_gives_way_to_a_queued_run_and_its_process_stays(session, tmp_path):
    with Server(MIXED, "--max-workers", "1") as server:
        api = Api(server.address)
        worker = leave(api, session, "serve", tmp_path).worker
        assert worker_of_next_run(api) != worker
        assert still_acts(tmp_path)


def test_a_thread_whose_reservation_has_given_way_still_ends_with_its_turn(session, tmp_path):
    with Server(MIXED, "--max-workers", "1") as server:
        api = Api(server.address)
        first = leave(api, session, "thread", tmp_path)
        assert worker_of_next_run(api) == first.worker and still_acts(tmp_path)
        api.Rewind(session_id=session, before_run_id=first.run_id)
        assert gone(first.worker)


def test_a_rewind_or_a_deletion_through_another_replica_reaches_it(postgres, tmp_path):
    db = postgres.new_database()
    with Server(MIXED, db=db) as first, Server(MIXED, db=db) as second:
        here, elsewhere = Api(first.address), Api(second.address)
        rewound = leave(here, "rewound", "daemon", tmp_path / "rewound")
        leave(here, "deleted", "daemon", tmp_path / "deleted")
        actors = first_act(tmp_path / "rewound"), first_act(tmp_path / "deleted")
        elsewhere.Rewind(session_id="rewound", before_run_id=rewound.run_id)
        elsewhere.DeleteSession(session_id="deleted")
        eventually(lambda: all(map(gone, actors)))
