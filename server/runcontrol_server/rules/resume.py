"""Whether a resume answers the open interrupts, to the AG-UI contract."""

from collections import Counter
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import denials, jsontext
from runcontrol_server.contract.errors import Refused
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def _refuse(reason: str, interrupt_id: str, problem: str) -> Refused:
    return Refused(reason, f"The interrupt {interrupt_id!r} {problem}", interrupt_id=interrupt_id)


def first_stranger(session: Session, entries: Sequence[pb.ResumeEntry]) -> str | None:
    """The id of the first entry that answers no open interrupt."""
    for interrupt_id, times in Counter(entry.interrupt_id for entry in entries).items():
        if times > 1:
            raise _refuse("RESUME_DUPLICATE", interrupt_id, "is answered more than once")
    ids = {interrupt.id for interrupt in session.public.open_interrupts}
    return next((entry.interrupt_id for entry in entries if entry.interrupt_id not in ids), None)


def not_open(interrupt_id: str, once_open: bool) -> Refused:
    if once_open:
        return _refuse(
            "INTERRUPT_ALREADY_ANSWERED", interrupt_id, "was already answered, declined or rewound"
        )
    return _refuse("INTERRUPT_UNKNOWN", interrupt_id, "is not one of this session's")


def too_late(interrupt_id: str, closing: stored.Closing) -> Refused:
    when, by = Timestamp(), f" by {closing.requested_by!r}" if closing.requested_by else ""
    when.FromNanoseconds(closing.time)
    return Refused(
        "INTERRUPT_ALREADY_ANSWERED",
        f"The interrupt {interrupt_id!r} was already {closing.outcome}{by}",
        interrupt_id=interrupt_id,
        outcome=closing.outcome,
        requested_by=closing.requested_by,
        run_id=closing.run_id,
        time=when.ToJsonString(),
    )


def outcome_of(interrupt: pb.Interrupt, entry: pb.ResumeEntry) -> str:
    if entry.status == pb.RESUME_STATUS_CANCELLED:
        return "cancelled"
    if interrupt.reason != "tool_call":
        return "answered"
    return "denied" if denies(interrupt, entry) else "approved"


def pair(session: Session, entries: Sequence[pb.ResumeEntry]) -> list[tuple[pb.Interrupt, pb.ResumeEntry]]:
    """Each open interrupt with its entry. Only the payloads' schemas are left to check."""
    by_id = {entry.interrupt_id: entry for entry in entries}
    pairs = []
    for interrupt in pb.Session(open_interrupts=session.public.open_interrupts).open_interrupts:
        entry = by_id.get(interrupt.id)
        if entry is None:
            raise _refuse("RESUME_INCOMPLETE", interrupt.id, "is open too, and a resume must answer them all")
        if entry.status == pb.RESUME_STATUS_RESOLVED:
            if interrupt.HasField("expire_time") and interrupt.expire_time.ToNanoseconds() <= session.clock():
                raise _refuse("INTERRUPT_EXPIRED", interrupt.id, "has expired, and can only be cancelled")
            try:
                jsontext.parse(entry.payload_json or "null")
            except ValueError as error:
                raise bad_payload(interrupt.id, f"it is not JSON: {error}") from None
        pairs.append((interrupt, entry))
    return pairs


def bad_payload(interrupt_id: str, problem: str) -> Refused:
    return _refuse("RESUME_PAYLOAD_INVALID", interrupt_id, f"cannot take this payload: {problem}")


def storable(pairs: list[tuple[pb.Interrupt, pb.ResumeEntry]]) -> list[pb.ResumeEntry]:
    return [
        pb.ResumeEntry(
            interrupt_id=entry.interrupt_id, status=entry.status, payload_json=_storable(interrupt, entry)
        )
        for interrupt, entry in pairs
    ]


def _storable(interrupt: pb.Interrupt, entry: pb.ResumeEntry) -> str:
    if entry.status != pb.RESUME_STATUS_RESOLVED:
        return ""
    if interrupt.secret:
        return '{"approved":false}' if denies(interrupt, entry) else ""
    return entry.payload_json


def refusal(entry: pb.ResumeEntry) -> str:
    """What the model is told of a call that this stored entry denies or cancels."""
    return denials.explained(jsontext.loads(entry.payload_json))


def denies(interrupt: pb.Interrupt, entry: pb.ResumeEntry) -> bool:
    payload = jsontext.loads(entry.payload_json) if interrupt.reason == "tool_call" else None
    return isinstance(payload, dict) and payload.get("approved") is False
