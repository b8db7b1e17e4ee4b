"""Whether a run that has lost its process goes on, and whether a new run may proceed with an ended one."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import Done, lost
from runcontrol_server.rules import status
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.rules.transcript import abandoned
from runcontrol_server.stored.v1 import stored_pb2 as stored

MOST_CRASHES = 3
_CAUSES = {
    "HANDED_OVER": pb.CONTINUE_CAUSE_HANDED_OVER,
    "WORKER_LOST": pb.CONTINUE_CAUSE_WORKER_LOST,
    "SERVER_LOST": pb.CONTINUE_CAUSE_SERVER_LOST,
}
_SHUT_DOWN = lost("SERVER_LOST", "The server shut down while the run was active", pb.STOP_METHOD_COOPERATIVE)


# Losing the process


def server_lost(record: stored.RunRecord, maybe_frozen: bool) -> Done:
    """How a run ends whose server is gone. Workers die with a server, but not with a frozen one."""
    if record.handed_over:
        return _SHUT_DOWN
    method = pb.STOP_METHOD_FENCED if maybe_frozen else pb.STOP_METHOD_KILLED
    return lost("SERVER_LOST", "The server was lost while the run was active", method)


def can_move(active: ActiveRun) -> bool:
    """Whether another server would have all that the run needs."""
    return not (active.stays or active.record.bound_to_worker or active.record.secret_interrupt_ids)


def hand_over(active: ActiveRun, between_steps: bool) -> None:
    """The server is about to stop the run's code, since it is shutting down."""
    active.record.handed_over = between_steps
    active.loss = _SHUT_DOWN


def note_loss(session: Session, done: Done) -> bool:
    """Tells whether the attempt was cut off from outside. If not, the run ends as `done` says."""
    active, outcome = session.active, pb.Run.FromString(done.outcome)
    assert active
    if active.record.run.status != status.RUNNING or outcome.status == status.COMPLETED:
        return False
    if not active.loss and outcome.failure.code == "WORKER_LOST":
        active.loss = done
    if active.loss:
        session.store_progress(active.record)
    return active.loss is not None


# Going on


def ending(active: ActiveRun, agent: api.Agent | None, has_caller: bool, has_briefing: bool) -> Done | None:
    """How a run that has lost its process is to end. None if it goes on."""
    loss, record = active.loss, active.record
    assert loss
    refuses = record.on_crash == api.ON_CRASH_FAIL and not record.handed_over
    if record.run.status != status.RUNNING or refuses or not (agent and agent.can_continue):
        return loss
    if obstacle := _obstacle(active, has_caller, has_briefing):
        failure = pb.Run.FromString(loss.outcome).failure
        return lost(failure.code, f"{failure.message}. The run did not go on, since {obstacle}")
    return None


def _obstacle(active: ActiveRun, has_caller: bool, has_briefing: bool) -> str:
    record = active.record
    if (doubtful := _in_doubt(active)) and record.on_crash != api.ON_CRASH_CONTINUE:
        return f"its call of {doubtful[0].name[:100]!r} may or may not have had its effect"
    if record.sealed or record.bound_to_worker:
        return "it had deferred actions"
    if not has_caller:
        return "it has no caller left"
    if not has_briefing:
        return "it was given a secret, which is never stored"
    if record.crashes >= MOST_CRASHES and not record.handed_over:
        return f"it has already done so {MOST_CRASHES} times"
    return ""


def _in_doubt(active: ActiveRun) -> list[pb.ToolCall]:
    return [
        each.call for each in active.transcript.open_calls.values() if each.started and not each.call.safety
    ]


def go_on(session: Session, active: ActiveRun) -> "pb.ContinueCause.ValueType":
    record, loss = active.record, active.loss
    assert loss
    for message_id in active.transcript.open_messages:
        ended = pb.MessageEnded(message_id=message_id, incomplete=True, restarted=True)
        session.emit_active(active, pb.Event(message_ended=ended))
    for call in _in_doubt(active):
        session.emit_active(active, pb.Event(tool_result=abandoned(call.tool_call_id, True, False)))
    why = "HANDED_OVER" if record.handed_over else pb.Run.FromString(loss.outcome).failure.code
    session.emit_active(active, pb.Event(run_continued=pb.RunContinued(cause=_CAUSES[why])))
    record.crashes += not record.handed_over
    record.run.continuations += 1
    record.handed_over = False
    # The next worker reads the run from the ledger, so nothing of it is kept for that worker's cache.
    active.loss = active.grace = active.messages = None
    session.touch(record)
    return _CAUSES[why]


def timeout(record: stored.RunRecord, now: int) -> tuple[float, float]:
    """The run's timeout, and how much of it is left for the attempt that begins `now`, both in seconds."""
    seconds = record.limits.timeout.seconds + record.limits.timeout.nanos / 1e9
    spent = (now - record.run.start_time.ToNanoseconds()) / 1e9 if record.run.continuations else 0
    return seconds, max(seconds - spent, 0)


# Proceeding


def check_proceed(session: Session, agent: api.Agent) -> stored.RunRecord:
    """Gives the run to proceed with. The session has no run under way and no open interrupt."""
    head = session.head
    if head is None:
        raise Refused("NOTHING_TO_PROCEED", "The conversation is empty")
    if head.run.status == status.COMPLETED:
        raise Refused("NOTHING_TO_PROCEED", f"The latest run, {head.run.run_id!r}, has completed")
    if head.run.status == status.INPUT_REQUIRED or head.run.stop.cause == pb.STOP_CAUSE_DECLINED:
        raise Refused("NOTHING_TO_PROCEED", "The latest turn ended when its interrupts were declined")
    if not agent.can_continue:
        raise Refused(
            "CANNOT_PROCEED",
            f"The agent {agent.name!r} cannot go on with a turn. A plain or custom one needs @replayable",
        )
    return head
