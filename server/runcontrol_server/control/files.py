"""Keeps one session's folder in step with its runs and rewinds. Workers do all the work."""

import logging
from collections.abc import Coroutine
from typing import Any

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.reports import FolderJob, FolderOrder, Start
from runcontrol_server.control.chores import Chores, OnFiles
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.workspaces import Workspaces
from runcontrol_server.rules import files
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.supervisor.retiring import Retirement

log = logging.getLogger("runcontrol.control")

_SECONDS = 300
# How long each waits for a worker.
_PATIENCE, _PREVIEW_PATIENCE = 30, 3


class SessionFiles:
    def __init__(
        self,
        workspaces: Workspaces,
        chores: Chores,
        retirement: Retirement,
        journal: Journal,
        session: Session,
    ) -> None:
        self._workspaces = workspaces
        self._chores = chores
        self._retirement = retirement
        self._journal = journal
        self._session = session

    def order(self, job: FolderJob, move: Move | None = None) -> FolderOrder:
        session = self._session
        workspace = files.workspace_of(session, move.file_moves if move else ())
        of_run = session.active.record.files.SerializeToString() if session.active else b""
        home = self._workspaces.home(self._journal.address)
        return FolderOrder(job, home, self._workspaces.rules, workspace.SerializeToString(), of_run)

    async def take(self, active: ActiveRun, job: FolderJob) -> None:
        """Stores what an attempt wrote after its last step, now that its code has stopped."""
        session, record = self._session, active.record
        failure = await self._perform(
            self.order(job), record.number, lambda report: files.apply(session, active, report)
        )
        files.end_visit(session, active, failure)

    async def rewind(self, move: Move) -> None:
        """Call `files.begin_rewind` first."""
        session, key = self._session, self._journal.address.key
        if move.undone:
            self._retirement.end_leftovers(key, [moved.number for moved in move.undone])
            await self._retirement.ended(key)
        failure = await self._perform(
            self.order(FolderJob.REWIND),
            (move.undone or move.restored)[-1].number,
            lambda report: files.note_rewound(session, report.rewound),
        )
        files.end_rewind(session, failure)

    def preview(
        self, move: Move, answer: api.CancelResponse
    ) -> Coroutine[Any, Any, api.CancelResponse | None]:
        """Adds the files to a dry run's answer. The session need not stay locked while that is awaited."""
        order, rewound = self.order(FolderJob.PREVIEW, move), answer.rewound

        async def fill_in() -> api.CancelResponse:
            failure = await self._perform(
                order, 0, lambda report: rewound.MergeFrom(report.rewound.outcome), _PREVIEW_PATIENCE
            )
            rewound.files_error = failure.message if failure else ""
            return answer

        return fill_in()

    async def _perform(
        self, order: FolderOrder, run_number: int, on_files: OnFiles, patience: float = _PATIENCE
    ) -> pb.Failure | None:
        address = self._journal.address
        start = Start.of_chore(address.key, address.tenant, address.session_id)
        start.folder = order
        failure = await self._chores.perform(start, run_number, _SECONDS, patience, on_files)
        if failure:
            log.warning("%s", failure.message, extra={"session_id": address.session_id})
        return failure
