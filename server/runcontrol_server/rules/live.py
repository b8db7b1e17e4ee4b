"""What a live call does to its session."""

from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.live import BeginExchange
from runcontrol_server.contract.reports import Done
from runcontrol_server.rules import admission, lifecycle
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def refuse_if_open(session: Session) -> None:
    if session.public.live:
        raise Refused("SESSION_BUSY", "A live call is open in this session")


def check_open(session: Session, request: api.StartRunRequest, agent: api.Agent) -> None:
    admission.check_session(session.public, request)
    if not agent.can_go_live:
        raise Refused("CANNOT_GO_LIVE", f"The agent {agent.name!r} cannot hold a live call")
    refuse_if_open(session)
    admission.decide(session, request, queue_limit=0)
    if session.queue:
        raise Refused("SESSION_BUSY", "The session has queued runs. Release or cancel them first")


def announce(session: Session, state: "pb.LiveState.ValueType", reason: str = "") -> None:
    session.public.live = state != pb.LIVE_STATE_CLOSED
    session.emit(None, pb.Event(live_changed=pb.LiveChanged(state=state, reason=reason)))
    session.touch()


def record_of_connection(session: Session) -> stored.RunRecord:
    """It is never stored. It tells a worker where the conversation stands."""
    public, head = session.public, session.head
    return stored.RunRecord(
        run=pb.Run(session_id=public.session_id, agent=public.agent, user_id=public.user_id),
        previous=head.number if head else 0,
        depth=head.depth + 1 if head else 1,
    )


def accept(
    session: Session, opening: api.StartRunRequest, defaults: api.Limits, exchange: BeginExchange
) -> tuple[stored.RunRecord, pb.RunAccepted]:
    """Accepts an exchange as a run. As a steering message does, it declines the open interrupts."""
    if session.head and session.public.open_interrupts:
        lifecycle.stop(session, session.head, pb.Stop(cause=pb.STOP_CAUSE_SUPERSEDED))
    record = admission.new_record(opening, defaults, [])
    record.run.run_id, record.streaming = uuid4().hex, api.STREAMING_TOKENS
    # The call stops it when the caller leaves, and no other process could go on with what was only heard.
    record.on_disconnect, record.on_crash = api.ON_DISCONNECT_CONTINUE, api.ON_CRASH_FAIL
    accepted = pb.RunAccepted(
        text=exchange.text, data_json=exchange.data_json, settings_json=opening.input.settings_json, live=True
    )
    # Its message has a place and an id even while nothing has been heard.
    accepted.message_id = f"u{session.summary.run_count + 1}"
    lifecycle.accept(session, record, accepted)
    return record, accepted


def barge_in(session: Session, active: ActiveRun, done: Done) -> None:
    """The exchange has ended in its worker, since the caller spoke over it."""
    if not pb.Run.FromString(done.outcome).HasField("failure"):
        why = pb.Stop(cause=pb.STOP_CAUSE_SUPERSEDED, reason="The caller spoke over the answer")
        lifecycle.stop(session, active.record, why)
