"""Reads what the rules need to know of a session's runs, from memory where it is newer than the ledger."""

import asyncio
from collections.abc import Iterable

from runcontrol_server.contract.errors import no_run
from runcontrol_server.control.journal import Journal
from runcontrol_server.ledger import moves
from runcontrol_server.ledger.database import Conflict
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.rules import files, undoing
from runcontrol_server.rules.rewind import Move, MovedRun
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


class RunTree:
    def __init__(self, ledger: Ledger, journal: Journal, session: Session, has_folder: bool) -> None:
        self._has_folder = has_folder
        self._ledger = ledger
        self._journal = journal
        self._session = session

    async def find(self, run_id: str) -> stored.RunRecord | None:
        if record := self._session.find(run_id):
            return record
        record = None if self._journal.new else await self._ledger.run(self._journal.address.key, run_id)
        if record and self._session.is_behind(record):
            raise Conflict("another replica has changed the session")
        return record

    async def get(self, run_id: str) -> stored.RunRecord:
        if record := await self.find(run_id):
            return record
        raise no_run(run_id)

    async def plan_move(self, pending: stored.Pending) -> Move:
        head, target = self._session.head, pending.WhichOneof("target")
        if target is None:
            return Move(head)
        record: stored.RunRecord | None = await self.get(getattr(pending, target))
        if record and target == "undo_run_id":
            return Move(head, undoable=await self._with_undo([record.number]))
        if record and target == "before_run_id":
            if record.run.rewound:
                return Move(head)
            record = (
                await self._ledger.run(self._journal.address.key, record.previous)
                if record.previous
                else None
            )
        if record is head:
            return Move(head)
        move = await moves.plan_move(self._ledger, self._journal.address, record, head.depth if head else 0)
        move.undoable = await self._with_undo(moved.number for moved in move.undone)
        restored = (await self._with_undo(moved.number for moved in move.restored)).values()
        move.unrestorable = next((each.run.run_id for each in restored if undoing.has_undone(each)), "")
        if files.current(self._session.summary, head):
            move.has_folder = self._has_folder and bool(move)
            move.file_moves = files.moves_between(
                await self._files(move.undone), await self._files(move.restored)
            )
        return move

    async def _files(self, runs: list[MovedRun]) -> list[stored.RunFiles]:
        taken = []
        for moved in runs:
            if record := await self._record(moved.number):
                taken.append(stored.RunFiles(before=record.files.before, after=record.files.after))
            # SQLite's short reads never yield.
            await asyncio.sleep(0)
        return taken

    async def _record(self, number: int) -> stored.RunRecord | None:
        head = self._session.head
        return (
            head
            if head and head.number == number
            else await self._ledger.run(self._journal.address.key, number)
        )

    async def _with_undo(self, numbers: Iterable[int]) -> dict[int, stored.RunRecord]:
        """The records of those of these runs that have undo actions."""
        wanted = set(self._session.summary.runs_with_undo)
        return {
            number: record
            for number in numbers
            if number in wanted and (record := await self._record(number))
        }
