"""The StartRun command."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, no_run
from runcontrol_server.control import stopping
from runcontrol_server.control.driver import Answers
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import admission, fields, lifecycle, resume
from runcontrol_server.rules.admission import Admission
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import interrupt_receipt
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry import observer

_Pairs = list[tuple[pb.Interrupt, pb.ResumeEntry]]


async def start(owner: Owner, command: stored.Command) -> stored.Reply:
    request, session, sessions = command.start, owner.session, owner.sessions
    admission.check_session(session.public, request)
    if record := await owner.find(request.run_id):
        admission.check_retry(record, request)
        return stored.Reply(session_key=owner.address.key, run=record, joined=True)

    if request.after_sequence > session.public.last_sequence:
        # The caller is rejoining a run whose session has been deleted. It must not run again.
        raise no_run(request.run_id)
    sessions.agent(session.public.agent)
    admission.check_head(session, request)
    pairs = await _check_resume(owner, request.input) if request.input.resume else []
    decision = admission.decide(session, request, sessions.policy.queue_limit)
    replaced = await _replaced(owner, request.replace_run_id) if request.replace_run_id else None
    input = await _input_of(owner, replaced) if replaced and not request.input.ByteSize() else request.input
    if input.state_json:
        fields.state_fits("input.state_json", (await owner.ledger.values(owner.address))[0], input.state_json)
    pending = _undoing(owner, command, replaced) if decision is Admission.SUPERSEDE else stored.Pending()
    move = Move(session.head) if session.active else await owner.plan(pending)
    queued = decision is Admission.ENQUEUE or bool(session.active)
    # A draining owner still queues for other replicas, which go on with the session.
    if not queued or (sessions.draining and command.origin == owner.ledger.database.replica):
        sessions.check_room()

    # Nothing is refused from here on.
    if decision is Admission.SUPERSEDE:
        _supersede(owner, command, replaced, pending, move)
    record = admission.new_record(request, sessions.policy.limits, [it.id for it, _ in pairs if it.secret])
    record.trace.update(observer.trace_of_run(command.trace))
    accepted = pb.RunAccepted(
        text=input.text,
        resume=resume.storable(pairs),
        queued=queued,
        state_json=input.state_json,
        data_json=input.data_json,
        message_id=input.message_id,
        tools=input.tools,
    )
    for file in input.files:
        number = session.summary.run_count + 1
        accepted.files.append(session.change.add_blob(number, file.name, file.media_type, file.data))
    lifecycle.accept(session, record, accepted)
    if lifecycle.needs_caller(record) and (queued or owner.ledger.database.shared):
        session.change.callers.append((record.number, command.origin))
    if decision is Admission.ENQUEUE:
        session.set_queue([*session.queue, record])
    elif queued:
        session.set_queue([record, *session.queue])
        session.summary.successor = True
    else:
        owner.begin(record, accepted, _answers(owner, pairs))
    return stored.Reply(session_key=owner.address.key, run=record)


async def _check_resume(owner: Owner, input: pb.Input) -> _Pairs:
    if stranger := resume.first_stranger(owner.session, input.resume):
        receipt = await owner.ledger.receipt(owner.address.key, interrupt_receipt(stranger))
        raise resume.not_open(stranger, once_open=receipt is not None)
    pairs = resume.pair(owner.session, input.resume)
    checked = [it for it in pairs if it[0].response_schema_json and it[1].status == pb.RESUME_STATUS_RESOLVED]
    if checked:
        checks = [(it.response_schema_json, entry.payload_json, it.secret) for it, entry in checked]
        for (interrupt, _), problem in zip(
            checked, await owner.sessions.pool.forks.check_schemas(checks), strict=True
        ):
            if problem:
                raise resume.bad_payload(interrupt.id, problem)
    return pairs


def _answers(owner: Owner, pairs: _Pairs) -> Answers:
    contexts = owner.session.head.contexts if pairs and owner.session.head else []
    return [
        (interrupt.SerializeToString(), context, entry.SerializeToString())
        for (interrupt, entry), context in zip(pairs, contexts, strict=True)
    ]


async def _replaced(owner: Owner, run_id: str) -> stored.RunRecord:
    """The first run of the turn that is replaced."""
    record = await owner.get(run_id)
    if record.run.rewound:
        raise Refused("RUN_ALREADY_REWOUND", f"The run {run_id!r} is no longer part of the conversation")
    return record if record.run.turn_run_id == run_id else await owner.get(record.run.turn_run_id)


async def _input_of(owner: Owner, record: stored.RunRecord) -> pb.Input:
    it = await owner.ledger.accepted(owner.address.key, record)
    input = pb.Input(
        text=it.text,
        state_json=it.state_json,
        data_json=it.data_json,
        message_id=it.message_id,
        tools=it.tools,
    )
    for blob in it.files:
        data = b"".join([part async for part in owner.ledger.blob(owner.address, blob.blob_id)])
        input.files.add(name=blob.name, media_type=blob.media_type, data=data)
    return input


def _undoing(owner: Owner, command: stored.Command, replaced: stored.RunRecord | None) -> stored.Pending:
    pending = stored.Pending(requested_by=command.requested_by)
    if replaced and replaced.depth:
        pending.before_run_id = replaced.run.run_id
    elif not replaced and command.start.on_busy == api.ON_BUSY_REWIND and owner.session.head:
        pending.before_run_id = owner.session.head.run.turn_run_id
    return pending


def _supersede(
    owner: Owner,
    command: stored.Command,
    replaced: stored.RunRecord | None,
    pending: stored.Pending,
    move: Move,
) -> None:
    session = owner.session
    why = pb.Stop(
        cause=pb.STOP_CAUSE_SUPERSEDED, requested_by=command.requested_by, rewind=bool(pending.before_run_id)
    )
    stopping.drop_successor(owner, why)
    if replaced and not replaced.depth:
        owner.stop(replaced, why)
    # A turn that is rewound keeps its interrupts, in case it is restored.
    if session.head and (session.active or not why.rewind):
        owner.stop(session.head, why)
    if why.rewind and session.active:
        owner.defer(pending)
    elif why.rewind:
        owner.answer(pending, None, move)
