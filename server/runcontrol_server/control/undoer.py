"""Runs a rewind's undo actions in a worker, one after another."""

import logging
from functools import partial

from runcontrol_server.contract.reports import Chore, FolderJob, Start
from runcontrol_server.control.chores import Chores
from runcontrol_server.control.files import SessionFiles
from runcontrol_server.control.journal import Journal
from runcontrol_server.rules import files, undoing
from runcontrol_server.rules.session import Session

log = logging.getLogger("runcontrol.control")


class Undoer:
    def __init__(
        self, chores: Chores, files: SessionFiles | None, journal: Journal, session: Session, seconds: float
    ) -> None:
        self._chores = chores
        self._files = files
        self._journal = journal
        self._session = session
        self._seconds = seconds

    async def undo(self, due: list[undoing.Due]) -> None:
        address = self._journal.address
        for record, action in due:
            undoing.begin(self._session, record, action)
            # This also stores the outcome of the action before, so a crash repeats only the one under way.
            await self._journal.durable()
            start = Start.of_chore(address.key, address.tenant, address.session_id, record.run.run_id)
            start.chore = Chore(action.function, action.args_json)
            start.folder = self._files.order(FolderJob.UNDO) if self._files else None
            failure = await self._chores.perform(
                start, record.number, self._seconds, on_files=partial(files.note_caught_up, self._session)
            )
            undoing.finish(self._session, record, action, failure.message if failure else "")
            if failure:
                names = {"session_id": record.run.session_id, "run_id": record.run.run_id}
                log.warning("The undo action %s failed", action.function, extra=names)
