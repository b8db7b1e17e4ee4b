"""A run's or a chore's stay in its session's folder."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.failures import failure_of
from runcontrol_server.agent.host import Asking, Host
from runcontrol_server.agent.values import AgentError, LimitExceeded
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Admit, Done, Emit, FolderJob, FolderOrder, Report, SetFiles
from runcontrol_server.contract.storage import AwaitStored, PutBlob, ReadBlob, Record
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.processes import Process, read
from runcontrol_server.worker.activity import Surroundings
from runcontrol_server.worker.resources import Resources
from runcontrol_server.worker.threads import OwnThread
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import public_change
from runcontrol_server.workspace.folder import Folder
from runcontrol_server.workspace.home import FILES, Home
from runcontrol_server.workspace.limits import OverLimit
from runcontrol_server.workspace.snapshots import Reader
from runcontrol_server.workspace.watching import Watch

_BEAT_SECONDS = 0.05
_PARTS_IN_FLIGHT = 4
_LISTED_CHANGES = 256 * limits.KIB


class _Whereabouts:
    """The worker's current folder. It is made before the worker first leaves the server's."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._own_folder = os.open(".", os.O_PATH)
        self._own_helpers = surroundings.helpers()
        self._own_ceilings = os.environ.get("GIT_CEILING_DIRECTORIES", "")
        self._is_tied = False
        self._open_files: set[str] = set()
        self.worker = surroundings.worker
        sys.path[:] = map(os.path.abspath, sys.path)

    def enter(self, root: int, path: str) -> None:
        os.fchdir(root)
        # A program that no shell starts, such as make, believes this variable.
        os.environ["PWD"] = path
        # Without a repository in the folder, git would work on one around it, such as the operator's.
        os.environ["GIT_CEILING_DIRECTORIES"] = f"{os.path.dirname(path)}:{self._own_ceilings}"

    def leave(self, path: str, done: Done, left_inside: bool) -> None:
        """A helper, a thread, a task or an open file that a run has left goes on using the run's folder."""
        files = {target for target in self.worker.descriptors().values() if target.startswith(f"{path}/")}
        done.left_a_file_open, self._open_files = not files <= self._open_files, files
        self._is_tied |= left_inside or bool(files) or not self._surroundings.helpers() <= self._own_helpers
        done.ties_worker = self._is_tied
        if not self._is_tied:
            os.fchdir(self._own_folder)


_whereabouts_of = cache(_Whereabouts)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OverLimit as error:
        raise LimitExceeded(str(error)) from None
    except OSError as error:
        raise AgentError(
            f"The session's workspace cannot be used: {error.strerror or 'see the log'}"
        ) from error


class Visit:
    def __init__(self, order: FolderOrder, host: Host, resources: Resources, ticket: int) -> None:
        self._whereabouts = _whereabouts_of(resources.surroundings)
        self._order = order
        self._host = host
        self._link = resources.link
        self._ticket = ticket
        self._files = stored.RunFiles.FromString(order.files)
        self._workspace = stored.Workspace.FromString(order.workspace)
        self._path = os.path.join(os.path.realpath(order.home), FILES)
        self._reader = Reader(self._read_part)
        # Set while the run's changes are being followed.
        self._folder: Folder | None = None
        self._watch: Watch | None = None
        self._is_untouched = self._is_up_to_date = True
        self._read_only_calls: set[str] = set()
        self._new_blob_ids: set[str] = set()
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._resources = ExitStack()

    async def begin(self) -> None:
        """Does the job. After that of a run or an undo action, the folder is the current one."""
        with _explained():
            home = self._home = self._resources.enter_context(Home.opened(self._order.home))
            home.store_ledger(self._order.rules.ledger)
            folder = Folder(home, self._order.rules, self._reader, self._send_part)
            match self._order.job:
                case FolderJob.RUN:
                    await self._begin_run(folder)
                case FolderJob.UNDO:
                    folder.fill_if_absent()
                    if home.memo().snapshot.root != self._workspace.snapshot:
                        await self._catch_up(folder)
                    self._enter()
                case FolderJob.TAKE | FolderJob.TAKE_LATE if home.visit()[0] == self._files.visit:
                    if self._order.job is FolderJob.TAKE:
                        home.prolong_visit()
                    await self._bring_in_step(folder, "")
                case FolderJob.REWIND:
                    folder.fill_if_absent()
                    await folder.plan(self._workspace)
                    await folder.settle()
                    self._store(self._outcome(folder))
                    folder.remember()
                case FolderJob.PREVIEW:
                    await folder.plan(self._workspace, look=home.has_files() and not self._files.visit)
                    self._store(self._outcome(folder))

    def _enter(self) -> None:
        with disk.folder(FILES, self._home.descriptor) as root:
            self._whereabouts.enter(root, self._path)

    async def _catch_up(self, folder: Folder) -> None:
        """The moves are left for the rewind, which comes after the undo actions."""
        await folder.plan(stored.Workspace(snapshot=self._workspace.snapshot))
        await folder.settle()
        self._store(stored.FilesReport(rewound=stored.Workspace(snapshot=folder.snapshot.root)))
        folder.remember()

    async def _begin_run(self, folder: Folder) -> None:
        self._watch = Watch()
        OwnThread(partial(self._beat, Home(os.dup(self._home.descriptor)), self._watch), "visit").start()
        folder.fill_if_absent()
        folder.on_folder = self._watch.add
        await self._bring_in_step(folder, uuid4().hex)
        self._home.begin_visit(self._files.visit)
        self._home.prolong_visit(2 * _BEAT_SECONDS)
        self._enter()
        self._folder = folder

    async def _bring_in_step(self, folder: Folder, next_visit: str) -> None:
        files = self._files
        await folder.plan(self._workspace, files.visit)
        await folder.settle()
        report = stored.FilesReport()
        if not files.opened:
            if self._workspace.moves or self._workspace.snapshot != files.after:
                # A rewind's snapshot has blobs of runs that a fork of this one would be without.
                borrowed = folder.snapshot.blob_ids() - (await self._reader.load(files.after)).blob_ids()
                report.borrowed_blob_ids.extend(borrowed - self._new_blob_ids)
            files.before = folder.snapshot.root
        elif folder.outside:
            # What a person has changed between two attempts is not for a rewind of the run to take back.
            files.before = folder.with_outside_changes(await self._reader.load(files.before)).root
        files.after, files.visit, files.opened = folder.snapshot.root, next_visit, True
        report.run.CopyFrom(files)
        self._store(report)
        folder.remember()

    def _outcome(self, folder: Folder) -> stored.FilesReport:
        report, size = stored.FilesReport(), 0
        report.rewound.snapshot = folder.snapshot.root
        outcome = report.rewound.outcome
        outcome.SetInParent()
        listed = [(change, False) for change in folder.moved] + [(change, True) for change in folder.kept]
        for change, kept in sorted(listed, key=lambda pair: pair[0].path):
            public = public_change(change, kept)
            if (size := size + public.ByteSize()) > _LISTED_CHANGES:
                outcome.truncated = True
                break
            outcome.files.append(public)
        return report

    def _beat(self, home: Home, watch: Watch) -> None:
        """After a crash, the last beat tells what the run wrote from what a person has written since."""
        while not self._over.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if self._folder:
                    home.prolong_visit(2 * _BEAT_SECONDS)
        os.close(home.descriptor)
        watch.close()

    # While the run is under way

    def precede(self, report: Report) -> None:
        """A call whose result is stored never runs again, nor a step that is recorded. So files go first."""
        if type(report) is Admit:
            call = pb.ToolCall.FromString(report.call)
            if call.safety == pb.TOOL_SAFETY_READ_ONLY:
                self._read_only_calls.add(call.tool_call_id)
        elif type(report) is Emit:
            call_id = pb.Event.FromString(report.event).tool_result.tool_call_id
            if call_id and call_id not in self._read_only_calls:
                self._take_step()
        elif type(report) is Record:
            self._take_step()

    def _take_step(self) -> None:
        with self._lock, self._failing_the_run():
            if self._folder and self._watch:
                # If an exception cuts this off, the news that it has taken is lost.
                was_up_to_date, self._is_up_to_date = self._is_up_to_date, False
                news = self._watch.take_news()
                touched = news if was_up_to_date else None
                self._is_untouched &= touched == set()
                if touched != set() and self._folder.take(touched):
                    self._files.after = self._folder.snapshot.root
                    self._store(stored.FilesReport(run=self._files), wait=False)
                self._is_up_to_date = True

    def complete(self, processes: list[Process]) -> None:
        """Only for a run that has completed. After any other end, the server has the files taken anew."""
        with self._lock, self._failing_the_run():
            if folder := self._folder:
                if processes or self._may_have_changed_any():
                    folder.take()
                self._files.after, self._files.visit = folder.snapshot.root, ""
                self._store(stored.FilesReport(run=self._files))
                folder.remember([*processes, self._whereabouts.worker])

    def _may_have_changed_any(self) -> bool:
        """The kernel tells of a write to a file in memory only once that is let go."""
        is_mapped = os.fsencode(self._home.files_path()) in read("/proc/self/maps")
        return is_mapped or not (
            self._is_untouched and self._is_up_to_date and self._watch and self._watch.take_news() == set()
        )

    def end(self, done: Done, left_inside: bool) -> None:
        """Notes in `done` whether the worker is tied to the session from now on."""
        with self._lock:
            self._folder = None
            self._over.set()
            self._resources.close()
        self._whereabouts.leave(self._path, done, left_inside)

    @contextmanager
    def _failing_the_run(self) -> Iterator[None]:
        try:
            with _explained():
                yield
        except AgentError as error:
            self._folder = None
            self._store(stored.FilesReport(failure=failure_of(error)), wait=False)

    # The ledger

    async def _read_part(self, blob_id: str, part: int) -> bytes:
        data = await self._host.ask(lambda id: ReadBlob(id, blob_id, part))
        if data is None:
            raise AgentError("The ledger could not give the session's files")
        return data

    def _send_part(self, part: PutBlob) -> None:
        self._new_blob_ids.add(part.blob_id)
        if part.part and part.part % _PARTS_IN_FLIGHT == 0:
            self._ask(AwaitStored, wait=True)
        self._link.put(self._ticket, part, "", len(part.data), False)

    def _store(self, report: stored.FilesReport, wait: bool = True) -> None:
        self._ask(lambda id: SetFiles(id, report.SerializeToString()), wait)

    def _ask(self, question: Asking, wait: bool) -> None:
        """It passes what the run is keeping back to be stored together, which a question would cut in two."""
        answer: SimpleQueue[bytes | None] = SimpleQueue()
        self._link.put(self._ticket, question(self._link.expect(answer.put)), "", 0, wait)
        if wait and answer.get() is None:
            raise AgentError("The ledger could not store the session's files")
