"""`--reload`: makes a new template when the agents' files change, and retires the workers of the old one."""

import asyncio
import logging
import os
from contextlib import aclosing, suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import NoReturn

from watchfiles import awatch

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.supervisor.code_files import MOST_FOLDERS, CodeFiles, Snapshot
from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.supervisor.states import LIVE, WorkerState
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.reload")

# Changes are gathered until 50 ms pass without one, but for no longer than this, as a ledger never rests.
_GATHER_MILLISECONDS = 300


class Reloader:
    def __init__(self, pool: Pool, targets: list[str], workspaces: Path | None) -> None:
        """Make it before the pool starts, so that an edit during the first import counts."""
        self._pool = pool
        self._files = CodeFiles(targets, workspaces)
        # The files as they were when the latest import began.
        self._loaded = self._files.snapshot()
        self._reloading: asyncio.Task[None] | None = None
        pool.forks.note_inputs()

    async def watch(self) -> NoReturn:
        await self._take_in_inputs()
        log.info("Watching %d files for changes", len(self._loaded.stamps))
        if len(self._loaded.folders) >= MOST_FOLDERS:
            log.warning("Only the %d folders nearest to the agents are watched", MOST_FOLDERS)
        self._pool.catch_up_with_edits = self._catch_up
        try:
            while True:
                await self._wait_for_change()
                self._begin_reload()
                await self._await_reload()
        finally:
            if self._reloading:
                self._reloading.cancel()

    async def _catch_up(self) -> None:
        """A run that follows a save gets the code that was saved, even before the save's event has come."""
        await self._await_reload()
        if await asyncio.to_thread(self._files.has_edits, self._loaded):
            self._begin_reload()
        await self._await_reload()

    def _begin_reload(self) -> None:
        if not self._reloading or self._reloading.done():
            self._reloading = spawn(self._reload())

    async def _await_reload(self) -> None:
        if self._reloading:
            await asyncio.wait([self._reloading])

    async def _wait_for_change(self) -> None:
        """An event only prompts a look at the files, so none is missed while the watch is being renewed."""
        while True:
            try:
                if await self._watch_folders(set(self._loaded.folders)):
                    return
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    log.error("The agents' files cannot be watched: %s", error)
                await asyncio.sleep(0.2 if isinstance(error, FileNotFoundError) else 10)
                if self._differs(await asyncio.to_thread(self._files.snapshot)):
                    return

    async def _watch_folders(self, folders: set[str]) -> bool:
        """Gives True when a file has changed, and False when other folders have to be watched."""
        if not folders:
            raise FileNotFoundError
        # A recursive watch would take in virtual environments and workspaces.
        batches = awatch(
            *folders,
            recursive=False,
            watch_filter=None,
            debounce=_GATHER_MILLISECONDS,
            rust_timeout=_GATHER_MILLISECONDS,
            yield_on_timeout=True,
        )
        is_new = True
        async with aclosing(batches):
            async for events in batches:
                paths = {path for _, path in events}
                is_replaced = not paths.isdisjoint(folders)
                if is_new or is_replaced or any(map(self._may_matter, paths)):
                    is_new = False
                    if self._differs(await asyncio.to_thread(self._files.snapshot)):
                        return True
                if is_replaced or self._loaded.folders != folders:
                    break
        return False

    def _may_matter(self, path: str) -> bool:
        return self._files.is_code(path) or os.path.isdir(path)

    def _differs(self, now: Snapshot) -> bool:
        self._loaded.folders = now.folders
        return bool(self._changes(now))

    def _changes(self, now: Snapshot) -> list[str]:
        return list(filter(self._files.is_code, now.changed_since(self._loaded)))

    async def _take_in_inputs(self) -> None:
        """A file that the import has brought to light is no change. One that was edited meanwhile is."""
        known = await asyncio.to_thread(self._files.snapshot)
        self._files.learn(self._pool.forks.inputs)
        now = await asyncio.to_thread(self._files.snapshot)
        self._loaded.folders = now.folders
        self._loaded.stamps.update(
            (path, now.stamps[path]) for path in now.stamps.keys() - known.stamps.keys()
        )

    async def _reload(self) -> None:
        now = await asyncio.to_thread(self._files.snapshot)
        changed, self._loaded = self._changes(now), now
        log.info("Reloading", extra={"changed": ", ".join(changed[:5])})
        for path in changed:
            # Python would trust it after an edit that keeps the file's size, within the same second.
            if path.endswith(".py"):
                with suppress(OSError):
                    os.unlink(cache_from_source(path))
        try:
            await self._pool.forks.reload()
        except StartupError as error:
            first, _, rest = str(error).partition("\n")
            # That field keeps its lines on a terminal.
            message = "The new code does not load, so the old code goes on serving: %s"
            log.error(message, first, extra={"traceback": rest})
        else:
            self._retire_workers()
            if observer.metrics:
                observer.metrics.expect(self._pool.agents)
            log.info("Reloaded", extra={"agents": ", ".join(self._pool.agents)})
        await self._take_in_inputs()

    def _retire_workers(self) -> None:
        """Runs finish where they are. The processes that sessions have left running outlast their workers."""
        pool = self._pool
        for worker in pool.all(*LIVE):
            worker.is_outdated = True
            if worker.state in (WorkerState.IDLE, WorkerState.RESERVED):
                worker.retire()
            elif worker.state is WorkerState.BUSY and not pool.isolated:
                worker.enter(WorkerState.DRAINING)
