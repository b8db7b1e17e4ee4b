"""Accepting, starting, stopping and ending runs. Every way of stopping comes through `stop`."""

from collections.abc import Iterable, Sequence

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import CLIENT_TOOL, Done
from runcontrol_server.rules import status
from runcontrol_server.rules.change import Ending, Write
from runcontrol_server.rules.resume import denies, outcome_of, refusal
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.rules.transcript import abandoned, closed, has_message
from runcontrol_server.stored.v1 import stored_pb2 as stored


def accept(session: Session, record: stored.RunRecord, accepted: pb.RunAccepted) -> None:
    public, run = session.public, record.run
    record.number = session.summary.run_count = session.summary.run_count + 1
    run.session_id, run.agent, run.user_id = public.session_id, public.agent, public.user_id
    run.status = status.QUEUED
    run.proceeds = accepted.proceed
    if session.head and (accepted.resume or accepted.proceed or record.keeps_waiting):
        run.turn_run_id = session.head.run.turn_run_id
    else:
        run.turn_run_id = run.run_id
    if has_message(accepted):
        accepted.message_id = accepted.message_id or f"u{record.number}"
    session.stamp(run.create_time)
    session.emit(record, pb.Event(run_accepted=accepted))
    record.first_sequence = public.last_sequence
    session.change.accepted.append(record)
    session.touch(record)


def start(session: Session, record: stored.RunRecord, accepted: pb.RunAccepted) -> ActiveRun:
    public, run, head = session.public, record.run, session.head
    if record in session.queue:
        session.set_queue([other for other in session.queue if other is not record])
        session.hold_queue(public.queue_held)
    record.depth = 1
    if head:
        record.previous, record.depth, run.previous_run_id = head.number, head.depth + 1, head.run.run_id
        record.inherited_calls.extend(head.waiting_calls)
    if head and head.files.after:
        record.files.before = record.files.after = head.files.after
    if head and accepted.proceed:
        record.origin = origin_of(head)
        record.barred_call_ids.extend(head.barred_call_ids)
    record.releases_queue = public.queue_held
    status.advance(run, status.RUNNING)
    session.stamp(run.start_time)
    session.head, session.summary.head = record, record.number
    public.head_run_id = public.active_run_id = run.run_id
    session.touch(record)
    active = session.activate(record)
    active.transcript.begin(accepted)
    session.emit(record, pb.Event(run_started=pb.RunStarted(previous_run_id=run.previous_run_id)))
    if values := jsontext.split(accepted.state_json):
        set_state(session, record, dict(values))
    if accepted.resume:
        _consume(session, active, accepted.resume)
    record.opening_count = active.transcript.message_count
    return active


def origin_of(record: stored.RunRecord) -> int:
    """The number of the run whose message or answers this one works on."""
    return record.origin or record.number


def end_if_declined(session: Session, active: ActiveRun, accepted: pb.RunAccepted) -> bool:
    """A resume that cancels every interrupt gives the agent nothing to go on with."""
    if not accepted.resume or any(entry.status != pb.RESUME_STATUS_CANCELLED for entry in accepted.resume):
        return False
    end_unstarted(session, active, pb.STOP_CAUSE_DECLINED)
    return True


def end_unstarted(session: Session, active: ActiveRun, cause: "pb.StopCause.ValueType") -> None:
    stop(session, active.record, pb.Stop(cause=cause))
    end(session, active, Done(method=pb.STOP_METHOD_NOT_STARTED))


def _consume(session: Session, active: ActiveRun, resume: Iterable[pb.ResumeEntry]) -> None:
    """Closes the open interrupts, and the calls that their answers settle."""
    entries = {entry.interrupt_id: entry for entry in resume}
    for interrupt in session.public.open_interrupts:
        entry, call_id = entries[interrupt.id], interrupt.tool_call.tool_call_id
        if call_id not in active.transcript.open_calls:
            continue
        if entry.status == pb.RESUME_STATUS_CANCELLED or denies(interrupt, entry):
            active.record.barred_call_ids.append(call_id)
            result = closed(call_id, pb.TOOL_OUTCOME_NOT_RUN, refusal(entry))
        elif interrupt.reason == CLIENT_TOOL:
            active.transcript.open_calls[call_id].started = True
            result = result_of(
                session, active, call_id, pb.TOOL_OUTCOME_SUCCEEDED, entry.payload_json or "null"
            )
        else:
            continue
        session.emit_active(active, pb.Event(tool_result=result))
    run = active.record.run
    session.close_interrupts(lambda asked: outcome_of(asked, entries[asked.id]), run.requested_by, run.run_id)


def result_of(
    session: Session, active: ActiveRun, call_id: str, outcome: "pb.ToolOutcome.ValueType", text: str
) -> pb.ToolResult:
    result, data = pb.ToolResult(tool_call_id=call_id, outcome=outcome), text.encode()
    if len(data) > limits.INLINE_RESULT:
        result.result_blob.CopyFrom(
            session.change.add_blob(active.record.number, "", "application/json", data)
        )
    else:
        result.result_json = text
    return result


def set_state(session: Session, record: stored.RunRecord, values: dict[str, str | None]) -> None:
    changed = pb.StateChanged(
        set_json=jsontext.join({key: text for key, text in values.items() if text is not None}),
        removed_keys=[key for key, text in values.items() if text is None],
    )
    session.emit(record, pb.Event(state_changed=changed))
    session.change.writes += [
        Write(record.number, False, key, None if text is None else text.encode())
        for key, text in values.items()
    ]


def stop(session: Session, record: stored.RunRecord, why: pb.Stop, grace: float = 0) -> bool:
    """Stops a run that is queued, active or waiting for input, and tells whether it was.

    An active run goes on until its code has stopped and `end` is called.
    """
    run = record.run
    if run.status == status.QUEUED:
        run.stop.CopyFrom(why)
        run.stop.method, run.stop.rewind, run.stop.after_step = pb.STOP_METHOD_NOT_STARTED, False, False
        status.advance(run, status.CANCELLED)
        session.set_queue([other for other in session.queue if other is not record])
        _close(session, record, stored.Effects())
        session.hold_queue(session.public.queue_held)
    elif run.status == status.RUNNING:
        status.advance(run, status.STOPPING)
        run.stop.CopyFrom(why)
        session.emit(record, pb.Event(run_stopping=why))
        session.touch(record)
    elif run.status == status.STOPPING:
        if (why.rewind and not run.stop.rewind) or (run.stop.after_step and not why.after_step):
            run.stop.rewind |= why.rewind
            run.stop.after_step &= why.after_step
            session.emit(record, pb.Event(run_stopping=run.stop))
            session.touch(record)
    elif record is session.head and session.public.open_interrupts:
        ids = [interrupt.id for interrupt in session.public.open_interrupts]
        declined = pb.InterruptsDeclined(run_id=run.run_id, interrupt_ids=ids, stop=why)
        session.emit(None, pb.Event(interrupts_declined=declined))
        session.close_interrupts(lambda _: "declined", why.requested_by)
        record.declined_sequence, record.declined_cause = session.public.last_sequence, why.cause
        session.touch(record)
    else:
        return False
    if (active := session.active) and active.record is record:
        if not why.after_step:
            active.grace = _shortest(active.grace, grace)
        elif grace:
            active.step_grace = _shortest(active.step_grace, grace)
    return True


def _shortest(earlier: float | None, seconds: float) -> float:
    return seconds if earlier is None else min(earlier, seconds)


def fail(session: Session, active: ActiveRun, message: str, code: str = "LIMIT_EXCEEDED") -> None:
    """Stops a run that is to end as FAILED."""
    if status.may_work(active.record.run):
        active.record.run.failure.CopyFrom(pb.Failure(code=code, message=message))
        stop(session, active.record, pb.Stop(cause=pb.STOP_CAUSE_BUDGET, reason=message))


def end(session: Session, active: ActiveRun, done: Done) -> Ending:
    record, run, transcript = active.record, active.record.run, active.transcript
    outcome = pb.Run.FromString(done.outcome)
    final = _final_status(active, outcome)
    status.advance(run, final)
    if final == status.CANCELLED:
        run.stop.method = pb.StopMethod.ValueType(done.method) or pb.STOP_METHOD_COOPERATIVE
    else:
        run.ClearField("stop")
    if final == status.FAILED and not run.HasField("failure"):
        run.failure.CopyFrom(outcome.failure)
    record.handed_over = False
    cut_off = final in (status.CANCELLED, status.FAILED)
    for message_id in transcript.open_messages:
        ended = pb.MessageEnded(message_id=message_id, incomplete=cut_off)
        session.emit_active(active, pb.Event(message_ended=ended))
    if final == status.INPUT_REQUIRED:
        _leave_calls_waiting(session, active, outcome.interrupts)
        record.contexts.extend(done.contexts)
        if not record.keeps_waiting:
            session.open_interrupts(list(outcome.interrupts))
        run.interrupts.extend(session.public.open_interrupts)
    else:
        _close_calls(session, active, outcome.interrupts)
    if not cut_off:
        run.output_json = outcome.output_json
    transcript.settle()
    session.active, session.public.active_run_id = None, ""
    ending = _close(session, record, transcript.effects())
    if final == status.COMPLETED and record.releases_queue and not session.summary.pending:
        session.hold_queue(False)
    return ending


def _leave_calls_waiting(session: Session, active: ActiveRun, interrupts: Sequence[pb.Interrupt]) -> None:
    open_calls = active.transcript.open_calls
    for interrupt in interrupts:
        if interrupt.HasField("tool_call") and interrupt.tool_call.tool_call_id not in open_calls:
            session.emit_active(active, pb.Event(tool_call=interrupt.tool_call))
    _mark_gated_calls_unstarted(active, interrupts)
    asked = {interrupt.tool_call.tool_call_id for interrupt in interrupts}
    for call_id, waiting in open_calls.items():
        active.record.waiting_calls.add(
            call=pb.ToolCall(tool_call_id=call_id, name=waiting.call.name, author=waiting.call.author),
            paused=(waiting.started or waiting.paused) and call_id not in asked,
        )


def _close_calls(session: Session, active: ActiveRun, interrupts: Sequence[pb.Interrupt]) -> None:
    _mark_gated_calls_unstarted(active, interrupts)
    declined = active.record.run.stop.cause == pb.STOP_CAUSE_DECLINED
    for call_id, call in list(active.transcript.open_calls.items()):
        result = abandoned(call_id, call.started or call.paused, declined)
        session.emit_active(active, pb.Event(tool_result=result))


def _mark_gated_calls_unstarted(active: ActiveRun, interrupts: Sequence[pb.Interrupt]) -> None:
    """A framework may begin a call and only then find that it needs approval. Its tool has not run."""
    for interrupt in interrupts:
        call = active.transcript.open_calls.get(interrupt.tool_call.tool_call_id)
        if call and interrupt.reason in ("tool_call", CLIENT_TOOL):
            call.started = False


def _final_status(active: ActiveRun, outcome: pb.Run) -> "pb.RunStatus.ValueType":
    run = active.record.run
    if run.HasField("failure"):
        return status.FAILED
    if run.status == status.STOPPING:
        may_complete = active.record.sealed or (run.stop.after_step and not outcome.interrupts)
        return status.COMPLETED if may_complete and outcome.status == status.COMPLETED else status.CANCELLED
    if outcome.HasField("failure"):
        return status.FAILED
    return status.INPUT_REQUIRED if outcome.interrupts else status.COMPLETED


def _close(session: Session, record: stored.RunRecord, effects: stored.Effects) -> Ending:
    session.stamp(record.run.end_time)
    session.emit(record, pb.Event(run_ended=record.run)).final = True
    record.last_sequence = session.public.last_sequence
    session.touch(record)
    ending = Ending(record, effects)
    session.change.endings.append(ending)
    return ending


def needs_caller(record: stored.RunRecord) -> bool:
    return record.on_disconnect != api.ON_DISCONNECT_CONTINUE
