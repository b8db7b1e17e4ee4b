"""Cancel means stopped, whatever the agent does, and no other run notices."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from grpc_health.v1 import health_pb2

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.acts import UNRULY, acts, first_act, gone, has_stopped, method_of, misbehave
from tests.core.conftest import SCRIPTED, hanging
from tests.harness import AGENTS, Api, eventually, health, new_id
from tests.workers.conftest import waiting_run, worker_of_next_run

METHODS = {
    "COOPERATIVE": "wait own_timeout call_later leaked_task bare_task leaked_thread async_driven",
    "INTERRUPTED": "spin sleep read child system background subshell setsid timeout multiplies stopped_child "
    "driven async_child process thread_spin thread_child thread_subshell",
    "KILLED": "swallow swallow_all slow_finally native deaf_child thread_sleep thread_read thread_regex",
    # These end by one step or the next, depending on what the libraries' own threads are doing.
    "": "fork pool_imap pool_job other_loop",
}
BEHAVIOURS = {name: method for method, names in METHODS.items() for name in names.split()}


def cancel_after_first_act(api, session, name, folder, *words):
    stream = misbehave(api, session, name, folder, *words)
    first_act(folder)
    stream.run = api.Cancel(session_id=session).run
    assert has_stopped(folder)
    return stream


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_nothing_of_a_tool_acts_after_the_answer_and_another_run_finishes(api, session, tmp_path, name):
    bystander = waiting_run(api, tmp_path / "go")
    stream = cancel_after_first_act(api, session, name, tmp_path)
    assert all(map(gone, {stream.worker, *acts(tmp_path)}))
    assert method_of(stream.run) in ([BEHAVIOURS[name]] if BEHAVIOURS[name] else ["INTERRUPTED", "KILLED"])
    assert (stream.finish(), stream.of("tool_result")[0].outcome) == (stream.run, pb.TOOL_OUTCOME_UNKNOWN)
    assert not (tmp_path / "next step").exists()
    (tmp_path / "go").touch()
    assert (bystander.finish().status, bystander.text) == (pb.RUN_STATUS_COMPLETED, "unharmed")


@pytest.mark.xdist_group("workers-outside-tools")
@pytest.mark.parametrize("name", [name for name, method in BEHAVIOURS.items() if method != "KILLED"])
def test_nothing_acts_after_the_answer_although_it_was_outside_any_tool_call(api, session, tmp_path, name):
    assert method_of(cancel_after_first_act(api, session, name, tmp_path, "bare").run) != "FENCED"


def test_a_server_that_a_stopped_run_has_opened_ends_with_the_worker(api, session, tmp_path):
    assert gone(cancel_after_first_act(api, session, "unix_server", tmp_path, "bare").worker)


def test_an_agent_may_cancel_every_other_task(api, session, tmp_path):
    assert misbehave(api, session, "cancels_other_tasks", tmp_path).finish().status == pb.RUN_STATUS_COMPLETED


def test_a_run_that_only_awaits_keeps_its_worker(api, session):
    worker = worker_of_next_run(api, session)
    hanging(api, session, ["tool", "finished", 1], ["say", "half"])
    assert method_of(api.Cancel(session_id=session).run) == "COOPERATIVE"
    assert worker_of_next_run(api, session) == worker


@pytest.mark.parametrize("name", ["tidy", "thread_tidy", "trap", "thread_trap"])
def test_blocking_code_unwinds_normally_and_takes_no_next_step(api, session, tmp_path, name):
    assert method_of(cancel_after_first_act(api, session, name, tmp_path).run) == "INTERRUPTED"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["acts", "finally"]


@pytest.mark.parametrize("name", ["thread_transfer", "transfer", "thread_slow_transfer"])
def test_no_later_run_commits_half_of_a_cancelled_transaction(api, session, tmp_path, name):
    with closing(sqlite3.connect(tmp_path / "bank.db")) as bank:
        bank.execute("CREATE TABLE entries (kind)")
        cancel_after_first_act(api, session, name, tmp_path)
        assert misbehave(api, session, "deposit", tmp_path).finish().status == pb.RUN_STATUS_COMPLETED
        assert bank.execute("SELECT kind FROM entries").fetchall() == [("deposit",)]


def test_ten_runs_that_are_killed_while_they_hold_a_lock_leave_nobody_waiting_for_it(api, tmp_path):
    streams = [misbehave(api, new_id(), "thread_locked", tmp_path) for _ in range(10)]
    eventually(lambda: len(acts(tmp_path)) == 10)
    cancels = [api.stub.Cancel.future(api.request("Cancel", session_id=each.session_id)) for each in streams]
    assert {method_of(cancel.result().run) for cancel in cancels} == {"KILLED"}
    for stream in streams:
        assert (
            misbehave(api, stream.session_id, "take_lock", tmp_path).finish().status
            == pb.RUN_STATUS_COMPLETED
        )


@pytest.mark.parametrize("name", ["git_commit", "thread_git_commit"])
def test_git_gets_to_remove_its_lock(api, session, tmp_path, name):
    setup = (
        "git init -q; git config user.name t; git config user.email t@example.com; echo 1 >file; git add file"
    )
    subprocess.run(f"{setup}; echo 2 >file", shell=True, cwd=tmp_path, check=True)
    hook = tmp_path / ".git" / "hooks" / "pre-commit"
    hook.write_text("#!/bin/sh\necho $$ >>acts\nsleep 600\n")
    hook.chmod(0o755)
    misbehave(api, session, name, tmp_path)
    first_act(tmp_path)
    assert (tmp_path / ".git" / "index.lock").exists()
    api.Cancel(session_id=session)
    assert not (tmp_path / ".git" / "index.lock").exists()


def test_a_loop_that_retries_on_cancellation_is_cancelled_only_once(api, session, tmp_path):
    stream = cancel_after_first_act(api, session, "retries", tmp_path)
    assert (method_of(stream.run), len(acts(tmp_path))) == ("KILLED", 2)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("sibling_raises", pb.RUN_STATUS_FAILED),
        ("fails_with_a_child", pb.RUN_STATUS_FAILED),
        ("sibling_raises_and_is_caught", pb.RUN_STATUS_COMPLETED),
    ],
)
def test_what_a_failure_cuts_off_stops_with_its_run(api, session, tmp_path, name, status):
    assert misbehave(api, session, name, tmp_path, "bare").finish().status == status
    assert acts(tmp_path) and all(map(gone, acts(tmp_path)))


def test_a_timeout_stops_as_a_cancel_does(api, session, tmp_path):
    stream = api.start(session, f"setsid {tmp_path}", agent="unruly", limits={"timeout": {"seconds": 1}})
    assert stream.finish().stop.cause == pb.STOP_CAUSE_TIMEOUT
    assert all(map(gone, acts(tmp_path)))


@pytest.mark.parametrize(
    ("name", "code"),
    [("exit_now", "WORKER_LOST"), ("segfault", "WORKER_LOST"), ("system_exit", "AGENT_ERROR")],
)
def test_a_crash_fails_only_its_own_run(api, session, tmp_path, name, code):
    bystander = waiting_run(api, tmp_path / "go")
    assert misbehave(api, session, name, tmp_path).finish().failure.code == code
    (tmp_path / "go").touch()
    assert bystander.finish().status == pb.RUN_STATUS_COMPLETED


@pytest.mark.parametrize("name", ["timeout", "setsid"])
def test_a_killed_workers_processes_are_gone_when_its_run_ends(api, session, tmp_path, name):
    stream = misbehave(api, session, name, tmp_path)
    actor = first_act(tmp_path)
    os.kill(stream.worker, signal.SIGKILL)
    assert (stream.finish().failure.code, gone(actor)) == ("WORKER_LOST", True)


def test_a_killed_servers_processes_end_and_their_traps_run(tmp_path):
    with Server(UNRULY) as server:
        api, folders = (
            Api(server.address),
            [tmp_path / name for name in ("timeout", "setsid", "trap", "native")],
        )
        for folder in folders:
            folder.mkdir()
            misbehave(api, new_id(), folder.name, folder)
        actors = [first_act(folder) for folder in folders]
        server.stop(signal.SIGKILL)
        eventually(lambda: all(map(gone, actors)) and (tmp_path / "trap" / "finally").exists())
        assert not (tmp_path / "trap" / "next step").exists()


def test_a_runaway_expression_holds_up_neither_health_nor_other_runs(api, session, tmp_path):
    misbehave(api, session, "thread_regex", tmp_path)
    first_act(tmp_path)
    streams = [api.start(new_id(), "hi") for _ in range(40)]
    assert {stream.finish().status for stream in streams} == {pb.RUN_STATUS_COMPLETED}
    assert health(api) == health_pb2.HealthCheckResponse.SERVING
    api.Cancel(session_id=session)


def test_a_generator_stops_at_its_next_yield_at_the_latest(serve_agents):
    names = "blocking_generator", "never_awaits"
    api = Api(serve_agents(SCRIPTED, *(f"{AGENTS}/unruly.py:{name}" for name in names)).address)
    for name in names:
        api.start(name, "go", agent=name).until("text_delta")
        assert method_of(api.Cancel(session_id=name).run) in ("COOPERATIVE", "INTERRUPTED")
