"""Reads what it takes to move a session's head."""

import asyncio
from typing import NamedTuple

from runcontrol_server.contract import limits
from runcontrol_server.ledger import history, tables
from runcontrol_server.ledger.database import Conflict
from runcontrol_server.ledger.ledger import RUNS_AT_ONCE, Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import REWOUND, STATE, RunColumns
from runcontrol_server.rules import titles
from runcontrol_server.rules.rewind import Move, MovedRun
from runcontrol_server.stored.v1 import stored_pb2 as stored

_TRUNCATED = stored.Effects(truncated=True).SerializeToString()


class _MovedFacts(NamedTuple):
    has_artifacts: bool
    has_effects: bool


async def plan_move(ledger: Ledger, address: Address, head: stored.RunRecord | None, depth: int) -> Move:
    """What it takes to make `head` the head of a conversation that is now `depth` runs long."""
    key, kept, restored, undone = address.key, head.depth if head else 0, [], []
    if head and head.run.rewound:
        async for ancestor in ledger.ancestors(key, head.number, head.depth):
            if ancestor.columns.place != REWOUND:
                break
            restored.append(ancestor.columns)
        kept -= len(restored)
    if depth > kept:
        if not (found := await ledger.read("run_at_depth", key, depth)):
            raise Conflict("another replica has rewound the session")
        undone = [ancestor.columns async for ancestor in ledger.ancestors(key, found[0][0], depth, kept + 1)]
    facts = await _facts_of_moved(ledger, key, [*undone, *restored])
    move = Move(head, restored=[MovedRun(run.number, run.run_id, b"") for run in reversed(restored)])
    if kept < titles.OPENING_RUNS:
        move.drawn_title = await history.drawn_title(ledger, key, head)
    # A rewind lists only so many effects, so the rest are not read.
    room = limits.PAGE
    for run in reversed(undone):
        effects = b""
        if facts[run.number].has_effects:
            effects = await _effects(ledger, run) if room > 0 else _TRUNCATED
            room -= len(effects)
        move.undone.append(MovedRun(run.number, run.run_id, effects))
    if any(fact.has_artifacts for fact in facts.values()):
        live = {run.number: False for run in undone} | {run.number: True for run in restored}
        move.artifacts = await ledger.artifacts(address, live.get)
    return move


async def _facts_of_moved(ledger: Ledger, key: int, runs: list[RunColumns]) -> dict[int, _MovedFacts]:
    facts = {}
    for start in range(0, len(runs), RUNS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        numbers = [run.number for run in runs[start : start + RUNS_AT_ONCE]]
        for number, is_whole, *row in await ledger.read_listed("moved_runs", numbers, key, STATE):
            # A write that the move could not find would stay as it was.
            if is_whole:
                facts[number] = _MovedFacts(*row)
    if len(facts) < len(runs):
        raise await ledger.absence(key, tables.WRITES.noun)
    return facts


async def _effects(ledger: Ledger, run: RunColumns) -> bytes:
    for checksum, effects in await ledger.read("effects_of_run", run.session, run.number):
        if tables.are_sound_effects(run.session, run.number, checksum, effects):
            return bytes(effects)
    raise await ledger.absence(run.session, f"the effects of run {run.run_id!r}")
