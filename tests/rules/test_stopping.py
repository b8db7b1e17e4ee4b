"""What Cancel and Rewind decide."""

import random

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.rules import status, stopping
from runcontrol_server.stored.v1 import stored_pb2 as stored
from tests.rules.support import (
    add_successor,
    cancel_command,
    complete,
    end,
    enqueue,
    event_kinds,
    move,
    new_session,
    rewind_command,
    start,
)

QUESTION = [pb.Interrupt(reason="input_required")]


@pytest.fixture
def session():
    return new_session()


def cancel_active(session, **fields):
    command = cancel_command(**fields)
    pending = stopping.check_cancel(session, command, session.active.record)
    stopping.cancel_active(session, command, pending)
    return pending


def cancel_inactive(session, record, planned, **fields):
    pending = stopping.check_cancel(session, cancel_command(**fields), record)
    return stopping.cancel_inactive(session, pending, record, planned)


def test_a_cancel_of_the_active_run_is_stored_and_answered_after_its_end(session):
    run = start(session, "a").run
    event_kinds(session)
    pending = cancel_active(session, reason="wrong way", request_id="1")
    assert (run.status, event_kinds(session)) == (status.STOPPING, ["run_stopping"])
    assert stopping.next_pending(session) == pending
    response = stopping.answer_pending(session, pending, end(session), move(session.head))
    assert (response.stopped, response.run.status) == (True, status.CANCELLED)
    assert (run.stop.reason, run.stop.requested_by) == ("wrong way", "operator")
    assert stopping.next_pending(session) is None
    assert session.change.receipts == [("cancel:1", response.SerializeToString())]


def test_the_first_cause_and_the_shortest_grace_win(session):
    run = start(session, "a").run
    cancel_active(session, reason="first", grace={"seconds": 5})
    cancel_active(session, reason="second", grace={"seconds": 9})
    assert (run.stop.reason, session.active.grace) == ("first", 5)
    stopping.abandon(session, stored.Abandon(run_id="a", cause=pb.STOP_CAUSE_DISCONNECTED))
    assert (run.stop.cause, session.active.grace) == (pb.STOP_CAUSE_REQUESTED, 0)


def test_a_later_cancel_adds_a_rewind_which_is_carried_out_first(session):
    run = start(session, "a").run
    cancel_active(session)
    rewinding = cancel_active(session, rewind=True)
    assert (run.stop.rewind, stopping.next_pending(session)) == (True, rewinding)


def test_a_cancel_with_nothing_to_stop_changes_nothing(session):
    complete(session, "a")
    event_kinds(session)
    assert stopping.run_to_cancel(session) is None
    assert not cancel_inactive(session, None, move(session.head)).stopped
    assert not session.change


def test_a_cancel_declines_open_interrupts(session):
    record = complete(session, "a", interrupts=QUESTION)
    assert stopping.run_to_cancel(session) is record
    assert cancel_inactive(session, record, move(record)).stopped
    assert not session.public.open_interrupts


def test_cancelling_the_active_run_holds_the_queue_but_cancelling_a_queued_one_does_not(session):
    start(session, "a")
    first, _ = enqueue(session, "b"), enqueue(session, "c")
    response = cancel_inactive(session, first, move(session.head), run_id="b", rewind=True)
    assert (response.run.stop.method, response.session.queue_held) == (pb.STOP_METHOD_NOT_STARTED, False)
    cancel_active(session)
    assert (session.public.queue_held, session.public.queued_run_ids) == (True, ["c"])


@pytest.mark.parametrize(("run_id", "left"), [("", []), ("a", ["b"])])
def test_only_a_cancel_that_names_no_run_also_stops_the_successor(session, run_id, left):
    start(session, "a")
    add_successor(session, "b")
    cancel_active(session, run_id=run_id)
    assert (session.public.queued_run_ids, session.public.queue_held) == (left, False)


def test_a_cancel_does_not_rewind_a_run_that_has_a_later_one(session):
    first, _ = complete(session, "a"), complete(session, "b")
    with pytest.raises(Refused, match="A later run follows"):
        stopping.check_cancel(session, cancel_command(run_id="a", rewind=True), first)


def test_a_rewind_stops_the_active_run_unless_it_would_change_nothing(session):
    first = complete(session, "a")
    start(session, "b")
    assert stopping.rewind_must_wait(session, api.RewindRequest(before_run_id="a"), first)
    assert not stopping.rewind_must_wait(session, api.RewindRequest(before_run_id="a", dry_run=True), first)
    first.run.rewound = True
    assert not stopping.rewind_must_wait(session, api.RewindRequest(before_run_id="a"), first)
    assert stopping.rewind_must_wait(session, api.RewindRequest(to_run_id="a"), first)


@pytest.mark.parametrize(("target", "rewinds"), [("before_run_id", True), ("to_run_id", False)])
def test_a_rewind_to_the_active_run_stops_it_and_keeps_it(session, target, rewinds):
    record = start(session, "a")
    stopping.rewind_active(session, stopping.check_rewind(session, rewind_command(**{target: "a"}), record))
    assert (record.run.status, record.run.stop.rewind) == (status.STOPPING, rewinds)


def test_a_rewind_is_refused_for_a_queued_run_or_a_head_that_has_moved(session):
    active = start(session, "a")
    with pytest.raises(Refused, match="never been part"):
        stopping.check_rewind(session, rewind_command(before_run_id="b"), enqueue(session, "b"))
    with pytest.raises(Refused, match="head is 'a'"):
        stopping.check_rewind(session, rewind_command(before_run_id="a", expected_head_run_id=""), active)


def test_a_dry_run_tells_what_the_rewind_then_does(session):
    first, second = complete(session, "a", interrupts=QUESTION), complete(session, "b")
    event_kinds(session)

    def rewind(**fields):
        command = rewind_command(before_run_id="b", request_id="1", **fields)
        pending = stopping.check_rewind(session, command, second)
        return stopping.rewind_inactive(session, command.rewind, pending, move(first, second)).rewound

    assert (rewind(dry_run=True).rewound_run_ids, bool(session.change)) == (["b"], False)
    rewound = rewind()
    assert (rewound.rewound_run_ids, session.public.head_run_id) == (["b"], "a")
    assert rewound.reopened_interrupts[0].id not in ("", first.run.interrupts[0].id)


def test_a_superseding_run_rewinds_the_active_turn_once_it_has_stopped(session):
    record = start(session, "a")
    command = stored.Command(start=api.StartRunRequest(on_busy=api.ON_BUSY_REWIND))
    stopping.supersede(session, stopping.rewind_for_successor(session, command, None), None, move(record))
    assert (record.run.stop.cause, session.public.head_run_id) == (pb.STOP_CAUSE_SUPERSEDED, "a")
    assert stopping.next_pending(session).before_run_id == "a"


def test_a_deletion_stops_every_run(session):
    runs = [start(session, "a").run, enqueue(session, "b").run]
    assert stopping.stop_for_deletion(session, stored.Command()) is not None
    assert [run.status for run in runs] == [status.STOPPING, status.CANCELLED]


@pytest.mark.parametrize("seed", range(50))
def test_any_burst_of_stops_ends_the_run_once_and_answers_each(session, seed):
    choices, record = random.Random(seed), start(session, "a")
    requests = choices.choices(["cancel", "cancel and rewind", "rewind"], k=choices.randint(1, 6))
    for request in requests:
        if request == "rewind":
            command = rewind_command(before_run_id="a")
            stopping.rewind_active(session, stopping.check_rewind(session, command, record))
        else:
            cancel_active(session, rewind=request != "cancel", grace={"seconds": choices.randint(0, 3)})
    end(session)
    answers = []
    while pending := stopping.next_pending(session):
        planned = move(None, record) if stopping.moves_head(pending) and session.head else move(session.head)
        answers.append(stopping.answer_pending(session, pending, record, planned))
    rewinds, kinds = set(requests) != {"cancel"}, event_kinds(session)
    assert (kinds.count("run_ended"), kinds.count("rewound")) == (1, rewinds)
    assert [answer.session.head_run_id for answer in answers] == ["" if rewinds else "a"] * len(requests)
