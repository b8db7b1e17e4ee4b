"""What Cancel, Rewind and the other commands that stop runs do to a session.

A request is first checked, which may refuse it and changes nothing. It becomes a `Pending`. If the active
run has to end first, undo actions have to run or a folder has to be put right, that is stored in the session
and answered later. Otherwise it is answered at once.
"""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.contract.reports import lost
from runcontrol_server.rules import admission, fields, lifecycle, rewind, status, undoing
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def receipt_of(command: stored.Command) -> str:
    """The name under which the answer is kept for a retry. Empty if the request has no id."""
    if command.cancel.request_id:
        return f"cancel:{command.cancel.request_id}"
    if command.rewind.request_id and not command.rewind.dry_run:
        return f"rewind:{command.rewind.request_id}"
    return ""


# Cancel


def run_to_cancel(session: Session) -> stored.RunRecord | None:
    """The run that a Cancel means when it names none."""
    return session.head if _head_is_live(session) else session.next_in_queue


def check_cancel(
    session: Session, command: stored.Command, record: stored.RunRecord | None
) -> stored.Pending:
    pending = _pending(command, command.cancel.reason)
    if record is None:
        return pending
    pending.run_id = record.run.run_id
    if command.cancel.rewind and record.depth and not record.run.rewound:
        if record is not session.head:
            raise Refused(
                "RUN_NOT_LATEST", f"A later run follows {pending.run_id!r}. Rewind undoes them both"
            )
        pending.before_run_id = record.run.turn_run_id
    return pending


def cancel_active(session: Session, command: stored.Command, pending: stored.Pending) -> None:
    """Asks the active run to stop. `pending` is answered when it has."""
    request, why = command.cancel, _requested(pending, rewind=bool(pending.before_run_id))
    if not request.run_id:
        _drop_successors(session, why)
    has_no_time = request.HasField("grace") and request.grace.ToNanoseconds() == 0
    why.after_step = request.after_step and not has_no_time
    _stop_active_and_wait(session, pending, why, fields.seconds("grace", request.grace))


def is_paused_already(request: api.CancelRequest, record: stored.RunRecord | None) -> bool:
    """A pause can cross the run's question. To decline that would end the turn for good."""
    is_waiting = record is not None and record.run.status == status.INPUT_REQUIRED
    return is_waiting and request.after_step and not request.rewind


def cancel_inactive(
    session: Session, pending: stored.Pending, record: stored.RunRecord | None, move: Move
) -> api.CancelResponse | None:
    """Cancels a run that is queued, waits for input or has ended, and makes the `move` that was asked for."""
    if record:
        was_next = record is session.next_in_queue
        pending.stopped = lifecycle.stop(session, record, _requested(pending, bool(pending.before_run_id)))
        if was_next or (record.depth and (pending.stopped or move)):
            _hold_queue(session)
    return _answer_unless_undoing(session, pending, record, move)


# Rewind


def check_rewind(session: Session, command: stored.Command, target: stored.RunRecord) -> stored.Pending:
    request = command.rewind
    if not target.depth:
        problem = f"The run {target.run.run_id!r} has never been part of the conversation"
        raise Refused("RUN_NOT_STARTED", problem)
    admission.check_head(session, request)
    pending = _pending(command, request.reason)
    if request.undo_run_id and not target.run.rewound:
        raise invalid("undo_run_id", "is still part of the conversation. Rewinding it runs its undo actions")
    if request.undo_run_id and session.active and not request.dry_run:
        raise admission.busy(session.public.active_run_id)
    which = request.WhichOneof("target") or ""
    setattr(pending, which, getattr(request, which))
    return pending


def check_move(move: Move) -> None:
    if move.unrestorable:
        raise Refused(
            "EFFECTS_UNDONE",
            f"The run {move.unrestorable!r} cannot come back, since an effect of it has been undone",
            run_id=move.unrestorable,
        )


def rewind_must_wait(session: Session, request: api.RewindRequest, target: stored.RunRecord) -> bool:
    """Whether the active run has to stop first. Rewinding what is already rewound leaves it alone."""
    changes_nothing = request.dry_run or bool(request.before_run_id and target.run.rewound)
    return session.active is not None and not changes_nothing


def rewind_active(session: Session, pending: stored.Pending) -> None:
    """Asks the active run to stop. `pending` is carried out when it has."""
    pending.run_id = session.public.active_run_id
    why = _requested(pending, rewind=pending.to_run_id != pending.run_id)
    _drop_successors(session, why)
    _stop_active_and_wait(session, pending, why)


def rewind_inactive(
    session: Session, request: api.RewindRequest, pending: stored.Pending, move: Move
) -> api.CancelResponse | None:
    if request.dry_run:
        return api.CancelResponse(session=session.public, rewound=rewind.preview(session, move, pending))
    waiting = session.next_in_queue if move or request.to_run_id else None
    if waiting:
        pending.run_id = waiting.run.run_id
        pending.stopped = lifecycle.stop(session, waiting, _requested(pending, rewind=False))
    if move or waiting:
        _hold_queue(session)
    return _answer_unless_undoing(session, pending, waiting, move)


# A new run that takes another's place


def rewind_for_successor(
    session: Session, command: stored.Command, replaced: stored.RunRecord | None
) -> stored.Pending:
    """What a superseding StartRun takes out of the conversation. It has no target if nothing."""
    pending = stored.Pending(requested_by=command.requested_by, keep_effects=command.start.keep_effects)
    if replaced and replaced.depth:
        pending.before_run_id = replaced.run.run_id
    elif (
        not replaced
        and command.start.on_busy == api.ON_BUSY_REWIND
        and session.head
        and _head_is_live(session)
    ):
        pending.before_run_id = session.head.run.turn_run_id
    return pending


def supersede(
    session: Session, pending: stored.Pending, replaced: stored.RunRecord | None, move: Move
) -> None:
    why = pb.Stop(
        cause=pb.STOP_CAUSE_SUPERSEDED, requested_by=pending.requested_by, rewind=bool(pending.before_run_id)
    )
    # An edit of a steering message that waits leaves those that came before it.
    kept = session.successors.index(replaced) if replaced and replaced in session.successors else 0
    _drop_successors(session, why, kept)
    if replaced and not replaced.depth:
        lifecycle.stop(session, replaced, why)
    # A turn that is rewound keeps its interrupts, in case it is restored.
    if session.head and (session.active or not why.rewind):
        lifecycle.stop(session, session.head, why)
    if why.rewind and session.active:
        _defer(session, pending)
    elif why.rewind:
        _answer_unless_undoing(session, pending, None, move)


def steer(session: Session, command: stored.Command) -> None:
    """Makes way for a new message, with all that was done. A run that waits for a worker keeps its place."""
    if session.active:
        why = pb.Stop(cause=pb.STOP_CAUSE_SUPERSEDED, requested_by=command.requested_by, after_step=True)
        lifecycle.stop(session, session.active.record, why)
    else:
        session.summary.successors = max(session.summary.successors, 1)


# Stops that no Cancel asked for


def abandon(session: Session, request: stored.Abandon) -> None:
    """Stops a run whose last caller has left."""
    record = session.find(request.run_id)
    if record and not status.is_final(record.run):
        undo = record.on_disconnect == api.ON_DISCONNECT_REWIND and bool(record.depth)
        if _is_steering(session, record) and record.on_disconnect != api.ON_DISCONNECT_REWIND:
            # Its message joins the conversation all the same, as that of a run which had started would.
            record.run.stop.cause = request.cause
            session.touch(record)
            return
        # A step that was told to finish still may, as when a caller closes its stream in order to steer. To a
        # caller of a framework's own API that is the stop button, even if its next message is heard of first.
        after_step = record.run.stop.after_step and not (undo or record.native_json)
        lifecycle.stop(session, record, pb.Stop(cause=request.cause, rewind=undo, after_step=after_step))
        if undo:
            _defer(
                session,
                stored.Pending(before_run_id=record.run.turn_run_id, keep_effects=record.keep_effects),
            )


def _is_steering(session: Session, record: stored.RunRecord) -> bool:
    return bool(session.active and session.active.record.run.stop.after_step and record in session.successors)


def cause_to_pass_over(session: Session, record: stored.RunRecord) -> "pb.StopCause.ValueType":
    """Set if the next run only adds its message: another steering message follows, or its caller has left."""
    return pb.STOP_CAUSE_SUPERSEDED if session.summary.successors > 1 else record.run.stop.cause


def halt_restored(session: Session) -> None:
    """For a session that was at work when a backup was taken.

    Its runs may have gone on since, so what they would do next may be done already. A person has to decide.
    """
    reason = "The ledger was restored from a backup, and the run may have done more after that was taken"
    if active := session.active:
        active.loss = lost("SERVER_LOST", reason, pb.STOP_METHOD_FENCED)
        active.record.on_crash, active.record.handed_over = api.ON_CRASH_FAIL, False
        session.touch(active.record)
    for record in session.successors:
        lifecycle.stop(session, record, pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN, reason=reason))
    session.hold_queue(True)


def stop_for_deletion(session: Session, command: stored.Command) -> stored.Pending | None:
    """Stops every run. Gives what to wait for, if one is active."""
    why = _requested(_pending(command, "The session is being deleted"), rewind=False)
    for record in session.queue:
        lifecycle.stop(session, record, why)
    if session.active is None:
        return None
    lifecycle.stop(session, session.active.record, why)
    _defer(session, pending := stored.Pending())
    return pending


# Answering


def next_pending(session: Session) -> stored.Pending | None:
    """The stored request to carry out next. Rewinds come first, so that every answer shows them."""
    waiting = session.summary.pending
    first = min(waiting, key=lambda pending: not moves_head(pending), default=None)
    return None if first is None else stored.Pending.FromString(first.SerializeToString())


def moves_head(pending: stored.Pending) -> bool:
    return pending.WhichOneof("target") is not None


def answer_pending(
    session: Session, pending: stored.Pending, record: stored.RunRecord | None, move: Move
) -> api.CancelResponse | None:
    """Carries out a stored request, now that it need wait no longer. None if it can no longer be done."""
    session.summary.pending.remove(pending)
    session.touch()
    return None if move.unrestorable else answer(session, pending, record, move)


def answer(
    session: Session, pending: stored.Pending, record: stored.RunRecord | None, move: Move
) -> api.CancelResponse:
    """Makes the move, and keeps the answer for a retry."""
    response = api.CancelResponse(stopped=pending.stopped, run=record.run if record else None)
    if move or moves_head(pending):
        response.rewound.CopyFrom(rewind.apply(session, move, pending))
    if record:
        response.run.rewound |= any(moved.number == record.number for moved in move.undone)
    response.session.CopyFrom(session.public)
    if pending.receipt:
        session.change.receipts.append((pending.receipt, response.SerializeToString()))
    return response


def _answer_unless_undoing(
    session: Session, pending: stored.Pending, record: stored.RunRecord | None, move: Move
) -> api.CancelResponse | None:
    if move.has_folder or undoing.due(session, pending, move.undoable.values()):
        _defer(session, pending)
        return None
    return answer(session, pending, record, move)


def _head_is_live(session: Session) -> bool:
    return bool(session.active or session.public.open_interrupts)


def _stop_active_and_wait(session: Session, pending: stored.Pending, why: pb.Stop, grace: float = 0) -> None:
    assert session.active
    pending.stopped = lifecycle.stop(session, session.active.record, why, grace)
    _hold_queue(session)
    _defer(session, pending)


def _defer(session: Session, pending: stored.Pending) -> None:
    """Being stored, the request survives its caller and the server."""
    pending.sequence = session.public.last_sequence
    session.summary.pending.append(pending)
    session.touch()


def _drop_successors(session: Session, why: pb.Stop, kept: int = 0) -> None:
    """Stops the runs that wait to take the active one's place, or the one that waits for a worker."""
    for record in session.successors[kept:] or filter(None, [session.next_in_queue]):
        lifecycle.stop(session, record, why)


def _hold_queue(session: Session) -> None:
    """Whoever stops a run does not expect the next one to start in its place."""
    if len(session.queue) > session.summary.successors:
        session.hold_queue(True)


def _pending(command: stored.Command, reason: str) -> stored.Pending:
    return stored.Pending(
        receipt=receipt_of(command),
        reason=reason,
        requested_by=command.requested_by,
        keep_effects=command.cancel.keep_effects or command.rewind.keep_effects,
    )


def _requested(pending: stored.Pending, rewind: bool) -> pb.Stop:
    return pb.Stop(
        cause=pb.STOP_CAUSE_REQUESTED, reason=pending.reason, requested_by=pending.requested_by, rewind=rewind
    )
