"""Reads back what a server that is gone had in memory of a session."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.rules import continuing, lifecycle, live
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


async def load(ledger: Ledger, key: int, session: Session) -> None:
    """Gives the session its active run, and stops the queued runs whose callers went with the server."""
    if session.head and session.public.active_run_id:
        session.active = await _active_run(ledger, key, session, session.head)
    if session.public.live:
        live.announce(session, pb.LIVE_STATE_CLOSED, "The server was lost")
    for pending in list(session.summary.pending):
        # Another replica may have answered the same request. A second receipt could never be stored.
        if pending.receipt and await ledger.receipt(key, pending.receipt) is not None:
            session.summary.pending.remove(pending)
    for record in session.queue:
        if not await has_caller(ledger, key, record):
            lifecycle.stop(session, record, pb.Stop(cause=pb.STOP_CAUSE_DISCONNECTED))


async def has_caller(ledger: Ledger, key: int, record: stored.RunRecord) -> bool:
    """It also holds for a run that needs none, and for one whose caller may yet come back."""
    if not lifecycle.needs_caller(record) or record.disconnect_grace:
        return True
    return bool(await ledger.read("has_callers", key, record.number))


async def _active_run(ledger: Ledger, key: int, session: Session, record: stored.RunRecord) -> ActiveRun:
    positions, record_count = await ledger.stored_so_far(key, record.number)

    def store_if_new(position: int, message: pb.Message) -> None:
        if position not in positions:
            session.change.add_message(record, position, message.SerializeToString())
            session.draw_title(record, message)

    transcript = await ledger.transcript(key, record, session.public.last_sequence, store_if_new)
    loss = continuing.server_lost(record, maybe_frozen=ledger.database.shared)
    return ActiveRun(record, transcript, messages=None, record_count=record_count, loss=loss)
