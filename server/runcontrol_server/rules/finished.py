"""Stores a run that happened elsewhere, or that needs no agent, as an ended run. No worker takes part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext, limits, reports, storage
from runcontrol_server.contract.errors import invalid
from runcontrol_server.rules import lifecycle, progress
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.rules.transcript import has_message
from runcontrol_server.stored.v1 import stored_pb2 as stored


def add(session: Session, given: stored.FinishedRun) -> stored.RunRecord:
    """Makes it the session's head. Its id must be new to the session, which must be idle."""
    for _ in add_in_steps(session, given):
        pass
    assert session.head
    return session.head


def add_in_steps(session: Session, given: stored.FinishedRun, is_imported: bool = False) -> Iterator[None]:
    """`add`, with a pause wherever the change can be taken. Only the first step can be refused."""
    assert not (session.public.active_run_id or session.summary.pending)
    _check(session, given)
    with clock_at(session, given.time):
        record = stored.RunRecord(run=pb.Run(run_id=given.run.run_id, labels=given.run.labels), given=True)
        blobs = _Blobs(session)
        active = _start(session, record, given, blobs)
        for item in given.items:
            yield
            writes = session.change.writes
            known = len(writes)
            _apply(session, active, item, blobs)
            if is_imported and item.HasField("state"):
                writes[known:] = [replace(write, imported_time=session.clock()) for write in writes[known:]]
        _end(session, active, given)
    yield


@contextmanager
def clock_at(session: Session, time: int) -> Iterator[None]:
    clock = session.clock
    _set_time(session, time)
    try:
        yield
    finally:
        session.clock = clock


class _Blobs:
    """Stores those of the next run. One that it names twice must be linked only once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = session.summary.run_count + 1
        self._linked: set[str] = set()

    def keep(self, blob: pb.Blob | pb.File) -> pb.Blob:
        change = self._session.change
        if isinstance(blob, pb.File) or not blob.blob_id:
            return change.add_blob(self._number, blob.name, blob.media_type, blob.data)
        if blob.blob_id not in self._linked:
            self._linked.add(blob.blob_id)
            change.link_blob(self._number, blob)
        return blob


def _check(session: Session, given: stored.FinishedRun) -> None:
    answers, waiting = len(given.input.resume), len(session.public.open_interrupts)
    if answers and answers != waiting:
        raise invalid("resume", f"has {answers} answers for {waiting} open interrupts")
    assert len(given.contexts) == len(given.run.interrupts)
    sizes = [given.input.ByteSize() - sum(file.ByteSize() for file in given.input.files)]
    for item in given.items:
        sizes += [len(item.message.text.encode()), item.state.ByteSize(), item.custom.ByteSize()]
        sizes += [call.ByteSize() for call in item.message.tool_calls]
    if max(sizes) > limits.EVENT + 4 * limits.KIB:
        problem = f"has a message, call or change of state of over {limits.EVENT // limits.MIB} MiB"
        raise invalid(f"run {given.run.run_id!r}", problem)


def _set_time(session: Session, time: int) -> None:
    if time:
        session.clock = lambda: time


def _start(session: Session, record: stored.RunRecord, given: stored.FinishedRun, blobs: _Blobs) -> ActiveRun:
    input, waiting = given.input, session.public.open_interrupts
    accepted = pb.RunAccepted(
        text=input.text,
        files=[*map(blobs.keep, input.files), *map(blobs.keep, given.files)],
        resume=input.resume,
        state_json=input.state_json,
        data_json=input.data_json,
        message_id=input.message_id,
        settings_json=input.settings_json,
    )
    for entry, interrupt in zip(accepted.resume, waiting, strict=False):
        entry.interrupt_id = interrupt.id
    if session.head and waiting and not accepted.resume:
        if has_message(accepted) or given.run.interrupts or _is_cut_off(given.run):
            lifecycle.stop(session, session.head, pb.Stop(cause=pb.STOP_CAUSE_SUPERSEDED))
        else:
            record.keeps_waiting = True
            record.contexts.extend(session.head.contexts)
    lifecycle.accept(session, record, accepted)
    active = lifecycle.start(session, record, accepted)
    record.releases_queue, active.messages = False, None
    return active


def _is_cut_off(outcome: pb.Run) -> bool:
    return outcome.HasField("stop") or outcome.HasField("failure")


def _apply(session: Session, active: ActiveRun, item: stored.FinishedItem, blobs: _Blobs) -> None:
    _set_time(session, item.time)
    match item.WhichOneof("kind"):
        case "message":
            _add_message(session, active, item.message, blobs)
        case "state":
            values = {**dict.fromkeys(item.state.removed_keys), **jsontext.split(item.state.set_json)}
            progress.apply(session, active, reports.SetState(values))
        case "artifact":
            _add_artifact(session, active, item.artifact)
        case "deleted_artifact":
            progress.apply(session, active, reports.SetArtifact(item.deleted_artifact, None))
        case "record":
            for part in storage.parts(item.record):
                progress.apply(session, active, storage.Record(part, last=len(part) < storage.PART))
        case "custom":
            session.emit_active(active, pb.Event(custom=item.custom))


def change_artifacts(session: Session, active: ActiveRun, given: stored.FinishedRun) -> None:
    """Makes the changes, which are all to artifacts, a part of the active run."""
    for item in given.items:
        _apply(session, active, item, _Blobs(session))


def _add_artifact(session: Session, active: ActiveRun, given: stored.FinishedArtifact) -> None:
    file = given.file
    artifact = stored.Artifact(
        blob=session.change.add_blob(active.record.number, file.name, file.media_type, file.data, file.name),
        version=given.version,
        metadata_json=given.metadata_json,
        create_time=session.clock() / 1e9,
    )
    progress.apply(session, active, reports.SetArtifact(file.name, artifact.SerializeToString()))


def _add_message(session: Session, active: ActiveRun, message: pb.Message, blobs: _Blobs) -> None:
    record, transcript = active.record, active.transcript
    if message.text:
        message_id = message.message_id or transcript.next_id()
        is_reasoning = message.role == pb.ROLE_REASONING
        progress.apply(
            session, active, reports.Text(message_id, message.author, is_reasoning, [message.text])
        )
        ended = pb.MessageEnded(message_id=message_id, incomplete=message.incomplete)
        session.emit_active(active, pb.Event(message_ended=ended))
    for call in message.tool_calls:
        record.run.usage.tool_calls += 1
        event = pb.Event(tool_call=call)
        event.tool_call.author = call.author or message.author
        session.emit_active(active, event)
    result = message.tool_result
    if message.HasField("tool_result") and (open_call := transcript.open_calls.get(result.tool_call_id)):
        open_call.started = True
        outcome = result.outcome or pb.TOOL_OUTCOME_SUCCEEDED
        kept = lifecycle.result_of(
            session, active, result.tool_call_id, outcome, result.result_json or "null"
        )
        if result.HasField("result_blob"):
            kept.result_json = ""
            kept.result_blob.CopyFrom(blobs.keep(result.result_blob))
        session.emit_active(active, pb.Event(tool_result=kept))


def _end(session: Session, active: ActiveRun, given: stored.FinishedRun) -> None:
    record, outcome = active.record, pb.Run()
    outcome.CopyFrom(given.run)
    if outcome.HasField("usage"):
        record.run.usage.MergeFrom(outcome.usage)
        session.emit(record, pb.Event(usage=record.run.usage))
    if record.keeps_waiting:
        outcome.interrupts.extend(session.public.open_interrupts)
    if outcome.HasField("stop"):
        lifecycle.stop(session, record, outcome.stop)
    lifecycle.end(
        session, active, reports.Done(outcome.SerializeToString(), list(given.contexts), outcome.stop.method)
    )
