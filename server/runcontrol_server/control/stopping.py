"""The commands that stop runs and move the head."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.owner import Owner, Promise
from runcontrol_server.rules import admission, fields, status
from runcontrol_server.rules import rewind as moves
from runcontrol_server.rules.rewind import Move
from runcontrol_server.stored.v1 import stored_pb2 as stored

Outcome = api.CancelResponse | Promise


async def cancel(owner: Owner, command: stored.Command) -> Outcome:
    request, session = command.cancel, owner.session
    pending = _pending(command, "cancel", request.request_id, request.reason)
    if earlier := await _earlier(owner, pending):
        return earlier
    busy = session.active or session.public.open_interrupts
    record = await owner.get(request.run_id) if request.run_id else session.head if busy else None
    if record is None:
        return owner.answer(pending, None, Move(session.head))
    if request.rewind and record.depth and not record.run.rewound:
        if record is not session.head:
            raise Refused(
                "RUN_NOT_LATEST", f"A later run follows {request.run_id!r}. Rewind undoes them both"
            )
        pending.before_run_id = record.run.turn_run_id
    pending.run_id = record.run.run_id
    why = _requested(command, request.reason, bool(pending.before_run_id))
    if session.active and record is session.active.record:
        if not request.run_id:
            drop_successor(owner, why)
        pending.stopped = owner.stop(record, why, fields.seconds("grace", request.grace))
        _hold(owner)
        return owner.defer(pending)
    move = await owner.plan(pending)
    pending.stopped = owner.stop(record, why)
    if record.depth and (pending.stopped or move):
        _hold(owner)
    return owner.answer(pending, record, move)


async def rewind(owner: Owner, command: stored.Command) -> Outcome:
    request, session = command.rewind, owner.session
    pending = _pending(command, "rewind", "" if request.dry_run else request.request_id, request.reason)
    if earlier := await _earlier(owner, pending):
        return earlier
    target = await owner.get(request.before_run_id or request.to_run_id)
    if not target.depth:
        raise Refused(
            "RUN_NOT_STARTED", f"The run {target.run.run_id!r} has never been part of the conversation"
        )
    admission.check_head(session, request)
    if request.before_run_id:
        pending.before_run_id = request.before_run_id
    else:
        pending.to_run_id = request.to_run_id
    if session.active and not request.dry_run and not (request.before_run_id and target.run.rewound):
        active = session.active.record
        why = _requested(command, request.reason, request.to_run_id != active.run.run_id)
        drop_successor(owner, why)
        pending.run_id, pending.stopped = active.run.run_id, owner.stop(active, why)
        _hold(owner)
        return owner.defer(pending)
    move = await owner.plan(pending)
    if request.dry_run:
        return api.CancelResponse(session=session.public, rewound=moves.preview(session, move, pending))
    if move:
        _hold(owner)
    return owner.answer(pending, None, move)


async def release_queue(owner: Owner, command: stored.Command) -> Outcome:
    owner.session.hold_queue(False)
    await owner.advance()
    return api.CancelResponse(session=owner.session.public)


async def abandon(owner: Owner, command: stored.Command) -> Outcome:
    record = owner.session.find(command.abandon.run_id)
    if record and not status.is_final(record.run):
        undo = record.on_disconnect == api.ON_DISCONNECT_REWIND and bool(record.depth)
        owner.stop(record, pb.Stop(cause=command.abandon.cause, rewind=undo))
        if undo:
            owner.defer(stored.Pending(before_run_id=record.run.turn_run_id))
    return api.CancelResponse()


async def recover(owner: Owner, command: stored.Command) -> Outcome:
    """Loading the session has done it."""
    return api.CancelResponse()


def stop_everything(owner: Owner, command: stored.Command) -> Promise | None:
    """Gives what to wait for, if a run is active."""
    why = _requested(command, "The session is being deleted", False)
    for record in owner.session.queue:
        owner.stop(record, why)
    if owner.session.active:
        owner.stop(owner.session.active.record, why)
        return owner.defer(stored.Pending())
    return None


def drop_successor(owner: Owner, why: pb.Stop) -> None:
    """Stops the run that waits to take the active one's place."""
    if owner.session.summary.successor:
        owner.stop(owner.session.queue[0], why)


def _hold(owner: Owner) -> None:
    session = owner.session
    if len(session.queue) > session.summary.successor:
        session.hold_queue(True)


def _requested(command: stored.Command, reason: str, rewind: bool) -> pb.Stop:
    return pb.Stop(
        cause=pb.STOP_CAUSE_REQUESTED, reason=reason, requested_by=command.requested_by, rewind=rewind
    )


def _pending(command: stored.Command, kind: str, request_id: str, reason: str) -> stored.Pending:
    receipt = request_id and f"{kind}:{request_id}"
    return stored.Pending(receipt=receipt, reason=reason, requested_by=command.requested_by)


async def _earlier(owner: Owner, pending: stored.Pending) -> Outcome | None:
    """The answer to the first request with this one's id."""
    if not pending.receipt:
        return None
    if promise := owner.waiting_for(pending.receipt):
        return promise
    data = await owner.ledger.receipt(owner.address.key, pending.receipt)
    return None if data is None else api.CancelResponse.FromString(data)
