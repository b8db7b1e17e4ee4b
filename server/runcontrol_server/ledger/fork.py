"""Copies a conversation into a new session that shares no rows with it."""

import time

from msgspec.structs import replace

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import no_session
from runcontrol_server.ledger import rows
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address, Batch
from runcontrol_server.rules import progress
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


async def fork(ledger: Ledger, source: Address, head: stored.RunRecord | None, target: Address) -> pb.Session:
    """Runs keep their ids and numbers. Their events are numbered anew, so the new ledger has no gaps."""
    session = Session.new(target.session_id, target.agent, target.user_id, time.time_ns)
    session.touch()
    if head:
        session.summary.head = head.number
        session.public.head_run_id = head.run.run_id
    numbers = await ledger.lineage(source.key, head.number, 1, head.depth) if head else []
    session.summary.run_count = max(numbers, default=0)
    batches: list[Batch] = []
    for number in numbers:
        for _, record, effects in await ledger.read_runs("records_of_runs", [number], source.key):
            run = stored.RunRecord.FromString(record)
            batches += await _copy_run(ledger, source, target, session, run, effects)
    copied = set(numbers)
    progress.set_artifacts(session, await ledger.artifacts(source, lambda run, _: run in copied))
    transaction = rows.transaction_of(target, session.summary, None, True, session.take_change(), batches)
    transaction.size += limits.REQUEST
    # Run 0 holds the initial state.
    copies = [(source.key, number, target.key) for number in (0, *numbers)]
    scoped = [(*copy, source.scopes[0], target.scopes[0]) for copy in copies]
    transaction.rows |= {
        "copy_messages": [*copies],
        "copy_records": [*copies],
        "copy_writes": [*scoped],
        "copy_blobs": [*scoped],
    }
    await ledger.writer.write(transaction)
    if not await ledger.read("session_exists", source.key):
        # It was deleted during the copy, which may have found only a part of it.
        await ledger.writer.write(rows.deletion_of(target, session.public.last_sequence))
        raise no_session(source.session_id)
    return session.public


async def _copy_run(
    ledger: Ledger,
    source: Address,
    target: Address,
    session: Session,
    record: stored.RunRecord,
    effects: bytes,
) -> list[Batch]:
    public, run = session.public, record.run
    first, is_head = public.last_sequence + 1, record.number == session.summary.head
    run.session_id = public.session_id
    copies = []
    async for batch in ledger.batches_of_run(source.key, record, record.last_sequence):
        start, data = public.last_sequence + 1, batch.data
        public.last_sequence += batch.last + 1 - batch.first
        if batch.final and is_head and not record.declined_sequence:
            session.open_interrupts(list(run.interrupts))
        if batch.final or start != batch.first:
            body = batch.events()
            for sequence, event in enumerate(body.events, start):
                event.sequence = sequence
            if batch.final:
                body.events[-1].run_ended.CopyFrom(run)
            data = body.SerializeToString()
        copies.append(replace(batch, session=target.key, first=start, last=public.last_sequence, data=data))
    record.first_sequence, record.last_sequence = first, public.last_sequence
    record.declined_sequence = record.declined_sequence and public.last_sequence
    session.change.accepted.append(record)
    session.change.endings.append(Ending(record, stored.Effects.FromString(effects)))
    session.touch(record)
    return copies
