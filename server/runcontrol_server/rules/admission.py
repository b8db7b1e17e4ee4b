"""What a StartRun request does to a session."""

import hashlib
from collections.abc import Collection
from enum import Enum, auto

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


class Admission(Enum):
    START = auto()
    ENQUEUE = auto()
    # Stops what the session is doing, and then starts.
    SUPERSEDE = auto()
    # Starts once the active run has finished its step.
    STEER = auto()


def fingerprint(request: api.StartRunRequest, secret_ids: Collection[str]) -> bytes:
    """It leaves secrets out, since a short one can be guessed from its hash."""
    input = request.input
    if secret_ids:
        input = pb.Input.FromString(input.SerializeToString())
        for entry in input.resume:
            if entry.interrupt_id in secret_ids:
                entry.payload_json = ""
    digest = hashlib.sha256(input.SerializeToString(deterministic=True))
    digest.update(f"\0{request.replace_run_id}".encode())
    return digest.digest()[:16]


def check_session(session: pb.Session, request: api.StartRunRequest) -> None:
    if request.agent and request.agent != session.agent:
        raise Refused("AGENT_MISMATCH", f"The session belongs to the agent {session.agent!r}")
    if request.user_id and request.user_id != session.user_id:
        raise invalid("user_id", "is not the session's user")


def check_retry(record: stored.RunRecord, request: api.StartRunRequest) -> None:
    if record.fingerprint != fingerprint(request, record.secret_interrupt_ids):
        raise Refused("RUN_ID_REUSED", f"The run {request.run_id!r} was started with another input")


def check_head(session: Session, request: api.StartRunRequest | api.RewindRequest) -> None:
    head = session.public.head_run_id
    if request.HasField("expected_head_run_id") and request.expected_head_run_id != head:
        raise Refused("HEAD_MOVED", f"The session's head is {head!r}", head_run_id=head)


def decide(session: Session, request: api.StartRunRequest, queue_limit: int) -> Admission:
    public = session.public
    if request.replace_run_id:
        return Admission.SUPERSEDE
    if request.input.resume or not (session.run_under_way or public.open_interrupts):
        return Admission.START
    # There is no telling what a run that waited could proceed with.
    on_busy = api.ON_BUSY_REJECT if request.input.proceed else request.on_busy
    if on_busy == api.ON_BUSY_STEER and session.run_under_way:
        if session.successors:
            _check_queue(session, queue_limit)
        return Admission.STEER
    if on_busy in (api.ON_BUSY_CANCEL, api.ON_BUSY_REWIND, api.ON_BUSY_STEER):
        return Admission.SUPERSEDE
    if on_busy == api.ON_BUSY_ENQUEUE:
        _check_queue(session, queue_limit)
        return Admission.ENQUEUE
    if run_id := session.run_under_way:
        raise busy(run_id)
    raise Refused(
        "RESUME_REQUIRED", "The session waits for input: answer its open interrupts, or cancel them"
    )


def busy(run_id: str) -> Refused:
    return Refused("SESSION_BUSY", f"The run {run_id!r} is active in this session", run_id=run_id)


def _check_queue(session: Session, limit: int) -> None:
    if len(session.queue) >= limit:
        raise Refused("QUEUE_FULL", f"The session already has {len(session.queue)} queued runs")


def new_record(request: api.StartRunRequest, defaults: api.Limits, secret_ids: list[str]) -> stored.RunRecord:
    grace = request.disconnect_grace
    record = stored.RunRecord(
        fingerprint=fingerprint(request, secret_ids),
        secret_interrupt_ids=secret_ids,
        limits=defaults,
        on_disconnect=request.on_disconnect,
        on_crash=request.on_crash,
        keep_effects=request.keep_effects,
        disconnect_grace=grace.seconds + grace.nanos / 1e9,
    )
    if request.limits.HasField("timeout"):
        record.limits.ClearField("timeout")
    record.limits.MergeFrom(request.limits)
    record.run.run_id = request.run_id
    if request.labels:
        record.run.labels.update(request.labels)
    return record
