"""The StartRun command."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused, invalid, no_run
from runcontrol_server.control.briefing import Briefing, read_briefing
from runcontrol_server.control.history import is_trusted
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import admission, continuing, fields, lifecycle, live, resume, stopping
from runcontrol_server.rules.admission import Admission
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import closing_receipt, interrupt_receipt
from runcontrol_server.rules.transcript import has_message
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry import observer

_Pairs = list[tuple[pb.Interrupt, pb.ResumeEntry]]


async def start(owner: Owner, command: stored.Command) -> stored.Reply:
    request, session, replica = command.start, owner.session, owner.replica
    admission.check_session(session.public, request)
    if record := await owner.runs.find(request.run_id):
        admission.check_retry(record, request)
        return stored.Reply(session_key=owner.address.key, run=record, joined=True)

    if request.after_sequence > session.public.last_sequence:
        # The caller is rejoining a run whose session has been deleted. It must not run again.
        raise no_run(request.run_id)
    if not request.input.resume:
        live.refuse_if_open(session)
    agent = replica.agent(session.public.agent)
    admission.check_head(session, request)
    pairs = await _check_resume(owner, request.input) if request.input.resume else []
    decision = admission.decide(session, request, replica.policy.queue_limit)
    unfinished = await _check_proceed(owner) if request.input.proceed else None
    replaced = await _replaced(owner, request.replace_run_id) if request.replace_run_id else None
    input, stored_files = request.input, list[pb.Blob]()
    if replaced and fields.regenerates(input):
        input, stored_files = await _input_of(owner, replaced)
    settings_json = request.input.settings_json or await _settings_of(
        owner, session.head if pairs or unfinished else replaced
    )
    if input.state_json:
        fields.state_fits("input.state_json", (await owner.ledger.values(owner.address))[0], input.state_json)
    supersedes = decision is Admission.SUPERSEDE
    pending = stopping.rewind_for_successor(session, command, replaced) if supersedes else stored.Pending()
    move = Move(session.head) if session.active else await owner.runs.plan_move(pending)
    queued = decision in (Admission.ENQUEUE, Admission.STEER) or bool(session.active)
    # A draining owner still queues for other replicas, which go on with the session.
    if not queued or (replica.draining and command.origin == owner.ledger.database.replica):
        replica.check_room(owner.address.tenant)

    # Nothing is refused from here on.
    if owner.line:
        await owner.line.disconnect("The open interrupts were answered")
    if supersedes:
        stopping.supersede(session, pending, replaced, move)
    elif decision is Admission.STEER:
        stopping.steer(session, command)
    # A run that resumes or proceeds is never queued, since it was checked against this head. It gets the next
    # free worker.
    queued = (
        queued
        or bool(supersedes and (session.successors or session.summary.pending))
        or not (pairs or unfinished or owner.claim_worker())
    )
    secret_ids = [interrupt.id for interrupt, _ in pairs if interrupt.secret]
    record = admission.new_record(request, replica.policy.limits, secret_ids)
    record.streaming = request.streaming or replica.default_streaming(agent)
    regenerated = replaced if fields.regenerates(request.input) else None
    record.native_json = (regenerated or command).native_json
    record.untrusted = regenerated.untrusted if regenerated else not is_trusted(replica, command.user_id)
    record.run.requested_by = command.requested_by
    record.trace.update(observer.trace_of_run(command.trace))
    accepted = pb.RunAccepted(
        text=input.text,
        resume=resume.storable(pairs),
        queued=queued,
        state_json=input.state_json,
        data_json=input.data_json,
        message_id=input.message_id,
        tools=input.tools or (unfinished.input.tools if unfinished else []),
        settings_json=settings_json,
        proceed=input.proceed,
    )
    number = session.summary.run_count + 1
    accepted.files.extend(session.change.link_blob(number, blob) for blob in stored_files)
    for file in input.files:
        accepted.files.append(session.change.add_blob(number, file.name, file.media_type, file.data))
    lifecycle.accept(session, record, accepted)
    if lifecycle.needs_caller(record) and (queued or record.disconnect_grace or owner.ledger.database.shared):
        session.change.callers.append((record.number, command.origin))
    if decision is Admission.ENQUEUE:
        session.set_queue([*session.queue, record])
    elif queued:
        session.add_successor(record)
    elif unfinished:
        owner.begin(record, accepted, unfinished.proceeding_as(accepted))
    else:
        owner.begin(record, accepted, Briefing.of(accepted, pairs, session.head))
    return stored.Reply(session_key=owner.address.key, run=record)


async def _check_resume(owner: Owner, input: pb.Input) -> _Pairs:
    if stranger := resume.first_stranger(owner.session, input.resume):
        if closing := await owner.ledger.receipt(owner.address.key, closing_receipt(stranger)):
            raise resume.too_late(stranger, stored.Closing.FromString(closing))
        receipt = await owner.ledger.receipt(owner.address.key, interrupt_receipt(stranger))
        raise resume.not_open(stranger, once_open=receipt is not None)
    pairs = resume.pair(owner.session, input.resume)
    checks = {
        interrupt.id: (interrupt.response_schema_json, entry.payload_json, interrupt.secret)
        for interrupt, entry in pairs
        if interrupt.response_schema_json and entry.status == pb.RESUME_STATUS_RESOLVED
    }
    problems = await owner.replica.check_schemas(list(checks.values())) if checks else []
    for interrupt_id, problem in zip(checks, problems, strict=True):
        if problem:
            raise resume.bad_payload(interrupt_id, problem)
    return pairs


async def _check_proceed(owner: Owner) -> Briefing:
    head = continuing.check_proceed(owner.session, owner.replica.pool.agents[owner.address.agent])
    if (await owner.ledger.accepted(owner.address.key, head)).live:
        raise Refused("CANNOT_PROCEED", "The turn was part of a live call, whose audio is not stored")
    if briefing := await read_briefing(owner.ledger, owner.address.key, head):
        return briefing
    raise Refused("CANNOT_PROCEED", "The turn was given a secret, which is never stored. Send a new message")


async def _replaced(owner: Owner, run_id: str) -> stored.RunRecord:
    """The first run of the turn that is replaced."""
    record = await owner.runs.get(run_id)
    if record.run.rewound:
        raise Refused("RUN_ALREADY_REWOUND", f"The run {run_id!r} is no longer part of the conversation")
    return record if record.run.turn_run_id == run_id else await owner.runs.get(record.run.turn_run_id)


async def _settings_of(owner: Owner, record: stored.RunRecord | None) -> str:
    return (await owner.ledger.accepted(owner.address.key, record)).settings_json if record else ""


async def _input_of(owner: Owner, record: stored.RunRecord) -> tuple[pb.Input, list[pb.Blob]]:
    """Its files come apart from it, as the blobs that they already are."""
    accepted = await owner.ledger.accepted(owner.address.key, record)
    if accepted.live:
        async for batch in owner.ledger.batches_of_run(owner.address.key, record, record.last_sequence):
            accepted.text += "".join(event.heard.text for event in batch.events().events)
        accepted.message_id = ""
    if not has_message(accepted):
        raise invalid(
            "input", f"is required, since the run {record.run.run_id!r} has no message to send again"
        )
    input = pb.Input(
        text=accepted.text,
        state_json=accepted.state_json,
        data_json=accepted.data_json,
        message_id=accepted.message_id,
        tools=accepted.tools,
    )
    return input, list(accepted.files)
