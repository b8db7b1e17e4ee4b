"""The commands that stop runs and move the head."""

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.control.answers import LaterAnswer
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import stopping
from runcontrol_server.rules.rewind import Move
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

Answer = api.CancelResponse | LaterAnswer


async def cancel(owner: Owner, command: stored.Command) -> Answer:
    request, session = command.cancel, owner.session
    if earlier := await owner.earlier_answer(stopping.receipt_of(command)):
        return earlier
    record = await owner.runs.get(request.run_id) if request.run_id else stopping.run_to_cancel(session)
    pending = stopping.check_cancel(session, command, record)
    if session.active and record is session.active.record:
        stopping.cancel_active(session, command, pending)
        return owner.answers.expect(pending)
    if stopping.is_paused_already(request, record):
        return stopping.answer(session, pending, record, Move(session.head))
    if owner.line and not session.active and (record is None or record is session.head):
        # Between exchanges the agent can still be at work, and the caller can still have audio to play.
        await owner.line.disconnect(request.reason or "The run was cancelled")
    answer = stopping.cancel_inactive(session, pending, record, await owner.runs.plan_move(pending))
    return answer or owner.answers.expect(pending)


async def rewind(owner: Owner, command: stored.Command) -> Answer:
    request, session = command.rewind, owner.session
    if earlier := await owner.earlier_answer(stopping.receipt_of(command)):
        return earlier
    target = await owner.runs.get(request.before_run_id or request.to_run_id or request.undo_run_id)
    pending = stopping.check_rewind(session, command, target)
    must_wait = stopping.rewind_must_wait(session, request, target)
    # A move that has to wait is planned when its time comes, and now only if it might be refused.
    move = Move(session.head) if must_wait and not target.run.rewound else await owner.runs.plan_move(pending)
    stopping.check_move(move)
    if must_wait:
        stopping.rewind_active(session, pending)
        return owner.answers.expect(pending)
    if owner.line and move and not request.dry_run:
        await owner.line.disconnect(request.reason or "The session was rewound")
    answer = stopping.rewind_inactive(session, request, pending, move)
    if answer and request.dry_run and owner.files and move.has_folder:
        return spawn(owner.files.preview(move, answer))
    return answer or owner.answers.expect(pending)


async def release_queue(owner: Owner, command: stored.Command) -> Answer:
    owner.session.hold_queue(False)
    await owner.advance()
    return api.CancelResponse(session=owner.session.public)


async def abandon(owner: Owner, command: stored.Command) -> Answer:
    stopping.abandon(owner.session, command.abandon)
    return api.CancelResponse()


async def recover(owner: Owner, command: stored.Command) -> Answer:
    """Loading a session that has lost its owner recovers it, so the command has nothing left to do."""
    return api.CancelResponse()
