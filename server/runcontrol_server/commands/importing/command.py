"""Goes through ADK's stores, and says how the import is getting on."""

import gc
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

import click
from pydantic import ValidationError

from runcontrol.cli import terminal
from runcontrol_server.commands.importing import stores, target
from runcontrol_server.commands.importing.artifacts import Artifacts
from runcontrol_server.commands.importing.locations import locations
from runcontrol_server.commands.importing.sessions import DeletedHere, Importer
from runcontrol_server.commands.importing.shared import Shared
from runcontrol_server.contract import adk_ids
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.database import Conflict, LedgerFailed


class Progress:
    """One line that a terminal rewrites, or a line now and then for a log."""

    def __init__(self, sessions: int, events: int) -> None:
        self._totals = sessions, events
        self._sessions = self._events = self._events_before = 0
        self._rewrites = sys.stderr.isatty()
        self._due = 0.0

    def on_events(self, count: int) -> None:
        self._events += count
        if (now := time.monotonic()) >= self._due:
            self._due = now + (0.2 if self._rewrites else 5)
            sessions, events = self._totals
            line = f"{self._sessions:,} of {sessions:,} sessions, {self._events:,} of {events:,} events"
            click.echo(f"\r{line}" if self._rewrites else line, err=True, nl=not self._rewrites)

    def on_session(self, events: int) -> None:
        self._sessions += 1
        self._events = self._events_before = self._events_before + events
        self.on_events(0)

    def clear(self) -> None:
        if self._rewrites:
            click.echo("\r\x1b[K", err=True, nl=False)


def _cause(error: Exception) -> str:
    """One line, without the stored text that Pydantic and SQLAlchemy quote."""
    if isinstance(error, Conflict):
        return "it changed in RunControl meanwhile"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return f"ADK cannot read it: {first['msg']}" + (f", at {place}" if place else "")
    return str(getattr(error, "orig", None) or error).partition("\n")[0] or type(error).__name__


@contextmanager
def _skipping(name: str, counts: Counter[str], progress: Progress) -> Iterator[None]:
    try:
        yield
    except (StartupError, LedgerFailed, BrokenPipeError):
        raise
    except DeletedHere:
        counts["deleted"] += 1
        progress.clear()
        terminal.say(f"Left out {name}: it was deleted here. --again imports it all the same")
    # A stored pickle can raise anything.
    except Exception as error:
        counts["skipped"] += 1
        progress.clear()
        terminal.say(f"Skipped {name}: {_cause(error)}")


async def import_adk(
    uri: str, artifacts_uri: str | None, db: str, tenant: str, dry_run: bool, again: frozenset[str]
) -> Counter[str]:
    # ADK warns of an old schema, and says to migrate it.
    logging.getLogger("google_adk").setLevel(logging.ERROR)
    # Or the collector would go through all that ADK has imported, again and again.
    gc.freeze()
    async with AsyncExitStack() as stack:
        sources = []
        for location in locations(uri):
            artifacts = Artifacts(artifacts_uri, location.artifact_folders)
            store = await stack.enter_async_context(stores.opened(location.database))
            sources.append((store, artifacts, await stack.enter_async_context(store.sessions())))
        sizes, unknown = Counter[str](), set(again)
        for listed in (listed for _, _, sessions in sources for listed in sessions):
            sizes.update(sessions=1, events=len(listed.event_ids))
            unknown.discard(adk_ids.session_id(listed.app, listed.user, listed.id))
        if unknown:
            raise StartupError(f"ADK has no session {min(unknown)!r}. --again takes APP/USER/ID")
        progress = Progress(sizes["sessions"], sizes["events"])
        stack.callback(progress.clear)
        ledger = await stack.enter_async_context(target.opened(db, dry_run))
        importer = Importer(ledger, tenant, dry_run, again, progress.on_events)
        shared = Shared(ledger, tenant)
        for store, artifacts, sessions in sources:
            for listed in store.in_batches(sessions):
                name = f"session {adk_ids.session_id(listed.app, listed.user, listed.id)!r}"
                with _skipping(name, importer.counts, progress):
                    await importer.add(store, artifacts, listed)
                progress.on_session(len(listed.event_ids))
            for owner in await stack.enter_async_context(store.owners()):
                name = f"app {owner.app!r}" if owner.user is None else f"user {owner.user!r} of {owner.app!r}"
                with _skipping(f"the shared state of {name}", importer.counts, progress):
                    async for key in shared.settle(owner, artifacts, dry_run):
                        progress.clear()
                        terminal.say(f"Kept RunControl's {key!r} for {name}, since it has changed here")
        return importer.counts
