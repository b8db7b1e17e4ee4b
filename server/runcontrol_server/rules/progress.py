"""What a running agent's reports do to its session."""

from bisect import bisect_left

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits, memory, reports, storage
from runcontrol_server.rules import lifecycle, status
from runcontrol_server.rules.change import Write, is_users
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.rules.transcript import abandoned
from runcontrol_server.stored.v1 import stored_pb2 as stored

_DELTA_OVERHEAD = 48
# For the calls under way when a later one passes the limit of tool calls.
_SECONDS_TO_FINISH = 10
_MOST_TOKENS = 2**32 - 1


def apply(session: Session, active: ActiveRun, report: reports.Report) -> None:
    change, record = session.change, active.record
    before = change.size
    match report:
        case reports.Text():
            _text(session, active, report)
        case reports.Emit():
            event = pb.Event.FromString(report.event)
            if _is_news(active, event):
                session.emit_active(active, event)
        case reports.SetState():
            lifecycle.set_state(session, record, report.values)
        case storage.Record():
            change.add_record(record.number, active.record_count, report)
            active.record_count += 1
        case storage.PutBlob():
            change.put_blob(record.number, report)
        case reports.SetArtifact():
            _set_artifact(session, record, report)
        case memory.PutMemories():
            change.put_memories(record.number, report)
        case memory.RefreshMemories():
            change.refresh_memories(report)
        case reports.Spent():
            _spend(session, active, report)
        case reports.BoundToWorker():
            record.bound_to_worker = True
            session.store_progress(record)
        case reports.LeftBehind():
            record.left_call_ids.extend(report.call_ids)
            session.store_progress(record)
        case reports.Stay():
            active.stays = True
        case reports.DeferredWrite():
            active.transcript.add_effect(pb.Effect.FromString(report.effect))
    _count_output(session, active, change.size - before)


def _count_output(session: Session, active: ActiveRun, size: int) -> None:
    active.record.output_size += size
    if active.record.output_size > limits.PAGE:
        active.messages = None
    if active.record.output_size > limits.RUN_OUTPUT:
        lifecycle.fail(session, active, f"The run produced over {limits.RUN_OUTPUT // limits.MIB} MiB")


def admit(session: Session, active: ActiveRun, call: pb.ToolCall, nested: bool) -> bytes | None:
    """Empty if the tool may start, None if the run is stopping, NOT_NOW, or else the agent's mistake."""
    run, most = active.record.run, active.record.limits.max_tool_calls
    known = active.transcript.open_calls.get(call.tool_call_id)
    is_repeat = bool(known and known.repeatable)
    if call.tool_call_id in active.record.barred_call_ids:
        return f"The call {call.tool_call_id!r} was declined and may not run".encode()
    if known and known.started and not is_repeat:
        return f"The call {call.tool_call_id!r} is already running".encode()
    if active.pausing and not nested and status.may_work(run):
        if run.stop.cause == pb.STOP_CAUSE_SUPERSEDED and not known:
            # No later run will take this call up, so the conversation shows what became of it.
            session.emit_active(active, pb.Event(tool_call=call))
            session.emit_active(active, pb.Event(tool_result=abandoned(call.tool_call_id, False, False)))
        return reports.NOT_NOW
    if most and run.usage.tool_calls >= most and not is_repeat:
        # The calls that are within the limit get to finish, unless this one is part of a step under way.
        _over_budget(
            session, active, f"The run reached its limit of {most} tool calls", after_step=not nested
        )
        if status.may_work(run):
            return reports.NOT_NOW
    _count_output(session, active, call.ByteSize())
    if not status.may_work(run):
        return None
    run.usage.tool_calls += not is_repeat
    session.emit_active(active, pb.Event(tool_call=call))
    session.store_progress(active.record)
    return b""


def seal(session: Session, active: ActiveRun) -> bytes | None:
    active.record.sealed = status.may_work(active.record.run)
    session.store_progress(active.record)
    return b"" if active.record.sealed else None


def _is_news(active: ActiveRun, event: pb.Event) -> bool:
    if event.HasField("tool_result"):
        # A call that a shutdown cuts off stays open, so that it counts as in doubt.
        if active.handing_over and event.tool_result.outcome == pb.TOOL_OUTCOME_UNKNOWN and active.loss:
            return False
        return event.tool_result.tool_call_id in active.transcript.open_calls
    if event.HasField("message_ended"):
        return event.message_ended.message_id in active.transcript.open_messages
    return True


def _text(session: Session, active: ActiveRun, report: reports.Text) -> None:
    message_id, pieces, text = report.message_id, report.pieces, "".join(report.pieces)
    size = len(text.encode()) + _DELTA_OVERHEAD * len(pieces)
    if size > limits.PAGE and len(pieces) > 1:
        for half in pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]:
            _text(session, active, reports.Text(message_id, report.author, report.reasoning, half))
        return
    events = session.segment(active.record, size).body.events
    first, add, sequence = len(events), events.add, session.public.last_sequence
    for piece in pieces:
        event = add()
        event.sequence = sequence = sequence + 1
        delta = event.text_delta
        delta.message_id = message_id
        delta.text = piece
        if report.reasoning:
            delta.reasoning = True
    session.public.last_sequence = sequence
    if active.transcript.text(message_id, report.author, report.reasoning, text):
        events[first].text_delta.author = report.author


def _set_artifact(session: Session, record: stored.RunRecord, report: reports.SetArtifact) -> None:
    blob = stored.Artifact.FromString(report.artifact).blob if report.artifact else None
    session.change.writes.append(
        Write(record.number, True, report.name, report.artifact, blob.blob_id if blob else "")
    )
    if blob:
        session.emit(record, pb.Event(artifact_saved=blob))
    if not is_users(session.public.user_id, report.name):
        listed = session.public.artifacts
        index = bisect_left(listed, report.name, key=lambda artifact: artifact.name)
        if index < len(listed) and listed[index].name == report.name:
            del listed[index]
        if blob:
            listed.insert(index, blob)
    session.touch()


def set_artifacts(session: Session, blobs: list[pb.Blob]) -> None:
    copy = pb.Session(artifacts=sorted(blobs, key=lambda blob: blob.name))
    del session.public.artifacts[:]
    session.public.artifacts.extend(copy.artifacts)


def _spend(session: Session, active: ActiveRun, spent: reports.Spent) -> None:
    usage, most = active.record.run.usage, active.record.limits
    unpriced = spent.cost_usd is None or active.record.unpriced
    usage.input_tokens = min(usage.input_tokens + spent.input_tokens, _MOST_TOKENS)
    usage.output_tokens = min(usage.output_tokens + spent.output_tokens, _MOST_TOKENS)
    active.record.unpriced = unpriced
    if unpriced:
        usage.ClearField("cost_usd")
    else:
        usage.cost_usd += spent.cost_usd or 0
    session.emit(active.record, pb.Event(usage=usage))
    session.store_progress(active.record)
    if not spent.known and (most.max_tokens or most.max_cost_usd):
        limit = "token" if most.max_tokens else "cost"
        lifecycle.fail(
            session, active, f"The run has a {limit} limit, but the model {spent.model!r} reported no usage"
        )
    elif most.max_cost_usd and unpriced:
        problem = f"The run has a cost limit, but the price of the model {spent.model!r} is unknown"
        lifecycle.fail(session, active, f"{problem}. Give it to the server with --price")
    elif most.max_cost_usd and usage.cost_usd >= most.max_cost_usd:
        _over_budget(session, active, f"The run reached its cost limit of ${most.max_cost_usd:g}")
    elif most.max_tokens and usage.input_tokens + usage.output_tokens >= most.max_tokens:
        _over_budget(session, active, f"The run reached its limit of {most.max_tokens} tokens")


def _over_budget(session: Session, active: ActiveRun, reason: str, after_step: bool = False) -> None:
    why = pb.Stop(cause=pb.STOP_CAUSE_BUDGET, reason=reason, after_step=after_step)
    lifecycle.stop(session, active.record, why, _SECONDS_TO_FINISH if after_step else 0)
