"""The inbox, the lists of runs, lost races, and stopping many runs."""

import json
import os
from contextlib import ExitStack

import grpc
import pytest
from click.testing import CliRunner

from runcontrol import errors
from runcontrol.cli import main
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.auth.support import token_of
from tests.harness import NO, YES, Api, answer, decline, error_info

GATE, HANG = script(["gate", os.devnull]), script(["say", "on"], ["hang"])


@pytest.fixture
def start():
    """Starts a run that hangs, and waits until it is under way or queued."""
    with ExitStack() as stack:

        def start(client, text=HANG, **options):
            stream = stack.enter_context(client.stream(text, **options))
            if "on_busy" not in options:
                next(stream.text())
            return stream

        yield start


@pytest.fixture
def cli(servers):
    def cli(*arguments, code=0, caller="otto"):
        variables = {"RUNCONTROL_ADDRESS": servers[-1].address, "RUNCONTROL_TOKEN": token_of(caller)}
        command = main.get_command(None, arguments[0])
        result = CliRunner().invoke(command, arguments[1:], env=variables, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return cli


def ids(items):
    return [item.session_id for item in items]


def test_the_inbox_has_what_still_waits_oldest_first(olga, otto, callers, user):
    asked = [olga.run(GATE, user_id=user) for _ in range(4)]
    olga.set_title(asked[0].session_id, "Changed last")
    answered = olga.run(resume=[answer(asked[1].interrupts[0], YES)], session_id=asked[1].session_id)
    olga.cancel(asked[2].session_id)
    assert ids(otto.list_inbox(user_id=user, page_size=1)) == ids([asked[0], asked[3]])
    assert ids(otto.list_runs(user_id=user, waiting=True, page_size=1)) == ids([asked[3], asked[0]])
    listed = otto.list_runs(user_id=user, status="input_required", with_sessions=True)
    assert [run.waiting for run in listed] == [True, False, False, True]
    assert not otto.get_session(answered.session_id).HasField("wait_time")
    # A question that is open again waits from then on.
    olga.rewind(answered.session_id, before=answered.run_id)
    olga.delete_session(asked[3].session_id)
    assert ids(otto.list_inbox(user_id=user)) == ids(asked[:2])
    assert otto.count_inbox(user_id=user) == 2
    assert otto.count_inbox(user_id=user, agent="other") == callers.rival.count_inbox() == 0


def test_ended_runs_come_in_the_order_of_their_ends(olga, otto, start, user):
    labels = {"case": user}
    early = start(olga, user_id=user, labels=labels)
    queued = start(olga, session_id=early.session_id, on_busy="enqueue", labels=labels)
    late = olga.run("quick", user_id=user, labels=labels)
    olga.cancel(early.session_id)
    for filters in {}, {"agent": "agent"}, {"user_id": user}, {"labels": labels}:
        runs = otto.list_runs(ended=True, page_size=1, **filters)
        assert [next(runs).run_id, next(runs).run_id] == [early.run_id, late.run_id]
    assert ids(otto.list_runs(ended=True, user_id=user, status="completed")) == [late.session_id]
    shown = {run.run_id: run for run in otto.list_runs(user_id=user, with_sessions=True)}
    assert [run_id for run_id, run in shown.items() if run.queue_held] == [queued.run_id]
    assert shown[late.run_id].session_title == "quick"


@pytest.mark.parametrize("outcome", ["approved", "denied", "cancelled", "declined", "rewound"])
def test_an_answer_that_comes_too_late_is_told_who_won(olga, otto, session, outcome):
    asked = olga.run(GATE, session_id=session)
    (interrupt,), run_id = asked.interrupts, ""
    if outcome in ("declined", "rewound"):
        olga.cancel(session) if outcome == "declined" else olga.rewind(session, before=asked.run_id)
    else:
        entry = (
            decline(interrupt)
            if outcome == "cancelled"
            else answer(interrupt, YES if outcome == "approved" else NO)
        )
        run_id = olga.run(resume=[entry], session_id=session).run_id
        assert otto.get_run(session, run_id).requested_by == "olga"
    with pytest.raises(errors.InterruptAlreadyAnswered, match=f"{outcome} by 'olga'") as caught:
        otto.run(resume=[answer(interrupt, NO)], session_id=session)
    assert {
        "outcome": outcome,
        "requested_by": "olga",
        "run_id": run_id,
    }.items() <= caught.value.metadata.items()


def test_one_call_stops_a_users_runs_on_every_replica(callers, olga, otto, start, user):
    active = [start(client, user_id=user) for client in (olga, otto)]
    queued = [start(olga, session_id=active[0].session_id, on_busy="enqueue") for _ in range(3)]
    waiting, spared = olga.run(GATE, user_id=user), [start(olga), start(callers.rival, user_id=user)]
    preview = callers.auditor.cancel_runs(user_id=user, dry_run=True)
    assert all(run.status <= pb.RUN_STATUS_RUNNING for run in preview.runs)
    done = otto.cancel_runs(user_id=user, reason="runaway")
    for response in preview, done:
        counts = (
            response.queued_count,
            response.active_count,
            response.waiting_count,
            response.left_waiting_count,
        )
        assert counts == (3, 2, 0, 1) and not response.failed_count
        assert sorted(run.run_id for run in response.runs) == sorted(run.run_id for run in active + queued)
    assert {(run.status, run.stop.reason, run.stop.requested_by) for run in done.runs} == {
        (pb.RUN_STATUS_CANCELLED, "runaway", "otto")
    }
    assert ids(otto.cancel_runs(user_id=user, include_waiting=True).runs) == [waiting.session_id]
    assert not otto.count_inbox(user_id=user)
    assert all(stream.cancel().stopped for stream in spared)


def test_all_means_all_that_the_caller_reaches_and_must_be_asked_for(callers, servers, olga, start):
    own, others = start(callers.alice), start(olga)
    stub, headers = Api(servers[0].address).stub, [("authorization", f"Bearer {token_of('alice')}")]
    for request in api.CancelRunsRequest(), api.CancelRunsRequest(all=True, agent="agent"):
        with pytest.raises(grpc.RpcError) as caught:
            stub.CancelRuns(request, metadata=headers)
        assert error_info(caught.value).metadata["field"] == "all"
    (run,) = callers.alice.cancel_runs(all=True, rewind=True).runs
    assert (run.run_id, run.rewound) == (own.run_id, True) and others.cancel().stopped


def test_callers_learn_who_they_are(callers):
    assert callers.auditor.get_caller() == api.GetCallerResponse(
        name="auditor", tenant="acme", read_only=True
    )
    alice = callers.alice.get_caller()
    assert (alice.user_id, alice.user_settings, alice.read_only) == ("alice", ["tone"], False)


def test_the_commands(cli, olga, start, user):
    session = olga.run("my \x1b[31m kettle leaks", user_id=user).session_id
    found = cli("search", "Kettle", "leak", "--user", user)
    assert session in found and "kettle leaks" in found and "\x1b" not in found
    assert "No session matches" in cli("search", "teapot", "--user", user)
    assert cli("title", session, "Kettle case") == "Kettle case\n"
    assert "Kettle case" in cli("sessions", "--user", user)
    asked = [olga.run(GATE, user_id=user).session_id for _ in range(2)]
    inbox = cli("inbox", "--user", user, "-n", "1")
    assert asked[0] in inbox and asked[1] not in inbox and "2 sessions" in inbox
    assert [
        json.loads(line)["sessionId"] for line in cli("inbox", "--user", user, "--json").splitlines()
    ] == asked
    start(olga, user_id=user)
    assert "Would stop 1 run" in cli("cancel", "--user", user, "--dry-run")
    assert "Stopped 1 run.\nLeft waiting for input: 2 runs" in cli("cancel", "--user", user)
    assert "Stopped 2 runs" in cli("cancel", "--user", user, "--include-waiting")
    assert "or --all" in cli("cancel", code=2)
    assert "read every user's sessions" in cli("whoami", caller="auditor")
