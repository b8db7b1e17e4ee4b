"""Brings one session of the ledger up to date with ADK's."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import closing

from runcontrol_server.adapters.adk.import_turns import Turn
from runcontrol_server.commands.importing.appending import Appender, saves_after
from runcontrol_server.commands.importing.artifacts import Artifact, Artifacts
from runcontrol_server.commands.importing.cursors import Cursor, last_cursor
from runcontrol_server.commands.importing.reading import Reading
from runcontrol_server.commands.importing.services import Listed
from runcontrol_server.commands.importing.stores import Store
from runcontrol_server.commands.importing.tombstones import mark_imported, was_imported
from runcontrol_server.contract import adk_ids
from runcontrol_server.ledger import backfill, rows
from runcontrol_server.ledger.ledger import Ledger, StoredSession
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import fields

_GONE_ON = (
    "it has gone on both in ADK and in RunControl. To take ADK's, keep this one with `runcontrol fork`, "
    "delete it, and name it with --again"
)


class DeletedHere(Exception):
    """The session was imported before, and has since been deleted or pruned."""


class Importer:
    def __init__(
        self,
        ledger: Ledger,
        tenant: str,
        dry_run: bool,
        again: Collection[str],
        on_events: Callable[[int], None],
    ) -> None:
        self.counts = Counter[str]()
        self._ledger = ledger
        self._tenant = tenant
        self._dry_run = dry_run
        self._again = again
        self._on_events = on_events

    async def add(self, store: Store, artifacts: Artifacts, listed: Listed) -> None:
        """It raises ValueError or Refused, or whatever ADK does, for a session that is to be skipped."""
        session_id = adk_ids.session_id(listed.app, listed.user, listed.id)
        for name, text in (
            ("its app's name", listed.app),
            ("its user's id", listed.user),
            ("its id", session_id),
        ):
            fields.required(name, text)
        found = await self._ledger.session(self._tenant, session_id)
        cursor = await self._cursor(found, listed) if found else Cursor()
        if found and not self._dry_run:
            # An import can be stopped between a session's creation and its mark.
            await mark_imported(self._ledger, self._tenant, session_id)
        elif (
            not found
            and session_id not in self._again
            and await was_imported(self._ledger, self._tenant, session_id)
        ):
            raise DeletedHere
        files = await artifacts.of(listed.app, listed.user, listed.id)
        if found and cursor.event_count == len(listed.event_ids) and not saves_after(cursor, files):
            self.counts["unchanged"] += 1
            return
        with closing(Reading()) as reading:
            await reading.read(store, listed, cursor.event_count, self._on_events)
            if found and await self._has_gone_on(found, cursor, next(iter(reading.turns), None)):
                raise ValueError(_GONE_ON)
            if not self._dry_run:
                address = Address(rows.new_key(), self._tenant, session_id, listed.app, listed.user)
                await self._store(found, address, cursor, reading, files)
            self.counts.update(
                {"updated" if found else "new": 1},
                events=len(listed.event_ids) - cursor.event_count,
                runs=len(reading.turns),
            )

    async def _cursor(self, found: StoredSession, listed: Listed) -> Cursor:
        cursor = await last_cursor(self._ledger, found)
        if cursor is None:
            raise ValueError("the ledger has a session of that name which was not imported")
        if (count := cursor.event_count) and listed.event_ids[count - 1 : count] != [cursor.last_event_id]:
            raise ValueError(
                "its events in ADK no longer begin with those that were imported. "
                "To take ADK's, delete it here and name it with --again"
            )
        return cursor

    async def _has_gone_on(self, found: StoredSession, cursor: Cursor, first: Turn | None) -> bool:
        if found.summary.run_count != cursor.run:
            return True
        if found.summary.head != cursor.run:
            # An import can be stopped between a rewind and the run that follows it.
            return not (first and first.rewind_before_run_id)
        head = await self._ledger.run(found.address.key, cursor.run)
        return bool(head and head.declined_sequence)

    async def _store(
        self,
        found: StoredSession | None,
        address: Address,
        cursor: Cursor,
        reading: Reading,
        files: dict[str, Artifact],
    ) -> None:
        if found:
            address, session = found.address, await backfill.appending(self._ledger, found)
        else:
            # It is stored before its runs. A server would erase a hidden one, since this is no replica.
            async with backfill.creating(self._ledger, address) as session:
                session.set_initial_state(reading.initial_state)
                session.session.public.create_time.FromNanoseconds(reading.create_time)
                session.session.public.update_time.FromNanoseconds(reading.create_time)
                session.session.change.receipts.append(cursor.receipt())
            await mark_imported(self._ledger, self._tenant, address.session_id)
        await Appender(self._ledger, address, session, cursor, files).add_all(reading)
