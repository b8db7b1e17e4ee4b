"""Keeps the sessions' documents up to date, apart from the commits that turns wait for.

A commit that changes a session's summary marks its row as unindexed, and does nothing more. So whatever
makes a session, be it a fork, an import or an upgrade, has it indexed, and a crash loses no work.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

from google.protobuf.message import DecodeError

from runcontrol_server.contract.errors import Refused
from runcontrol_server.ledger import history, tables
from runcontrol_server.ledger.database import SEARCH, Conflict, LedgerFailed, Row
from runcontrol_server.ledger.ledger import Ancestor, DamagedSession, Ledger, session_of
from runcontrol_server.ledger.lists import fitting
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.search.documents import Document, Revision
from runcontrol_server.ledger.tables import LOWEST, MESSAGES, REWOUND, RunColumns
from runcontrol_server.rules import titles
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.ledger")

_SESSIONS_AT_ONCE = 64
_RUNS_OF_EACH = 128
# Turns that follow each other within this time are indexed together.
_REST_SECONDS = 0.5
# A search indexes so many batches itself, before it gives up on being complete.
_BATCHES_FOR_A_SEARCH = 4
_DOCUMENT_COLUMNS = 11


class Indexer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = asyncio.Lock()

    async def work_forever(self) -> NoReturn:
        is_failing = False
        while True:
            began, is_done = time.monotonic(), True
            try:
                is_done = await self._index("unindexed")
            except (Conflict, LedgerFailed) as error:
                if not is_failing:
                    log.warning("Sessions cannot be indexed for now: %s", error)
                is_failing = True
            else:
                is_failing = False
            # A backlog gets at most half of the time.
            await asyncio.sleep(_REST_SECONDS if is_done else min(time.monotonic() - began, _REST_SECONDS))

    async def catch_up(self, tenant: str, user_id: str) -> bool:
        """Indexes what has changed lately in the sessions of a search. Tells whether that was all."""
        for _ in range(_BATCHES_FOR_A_SEARCH):
            # A caller who leaves must not cut a transaction off.
            if await asyncio.shield(spawn(self._index("unindexed_of_tenant", tenant, user_id))):
                return True
        return False

    async def refresh(self, keys: list[int]) -> None:
        await asyncio.shield(spawn(self._index_singly(keys)))

    async def _index_singly(self, keys: list[int]) -> None:
        async with self._lock:
            for key in keys:
                await self._index_sessions([key])

    async def _index(self, query: str, *parameters: str) -> bool:
        """Indexes one batch, and tells whether it left nothing."""
        async with self._lock:
            found = await self._ledger.database.fetch(SEARCH[query], *parameters, _SESSIONS_AT_ONCE + 1)
            taken = fitting([size for _, size in found], _SESSIONS_AT_ONCE)
            is_whole = not found or await self._index_sessions([key for key, _ in found[:taken]])
            return is_whole and taken == len(found)

    async def _index_sessions(self, keys: list[int]) -> bool:
        ledger, documents, facts = self._ledger, {}, {}
        for place, *row in await self._read("to_index", [(key, 0) for key in keys]):
            old, session = row[:_DOCUMENT_COLUMNS], row[_DOCUMENT_COLUMNS:]
            try:
                stored = session_of(session)
                address, title = stored.address, titles.own(stored.summary.session)
            except DamagedSession as error:
                address, title = error.address, ""
            except DecodeError:
                address, title = Address(*session[8:13]), ""
            document = documents[address.key] = Document(address, old if old[0] is not None else None)
            facts[address.key] = title, session[14]
            if place == REWOUND:
                await _drop_rewound(ledger, document)
        unfinished = await self.extend(documents)
        revisions: list[Revision] = [
            documents[key].revision(*facts[key], key not in unfinished) for key in sorted(documents)
        ]
        if revisions:
            await ledger.word_index.store(revisions)
        return not unfinished

    async def extend(self, documents: dict[int, Document]) -> set[int]:
        """Adds each conversation's next runs. Gives the keys of those that may have more."""
        wanted = [(key, document.depth) for key, document in documents.items()]
        runs: list[Ancestor] = []
        chains = defaultdict[int, list[int]](list)
        for row in await self._read("next_runs", wanted, _RUNS_OF_EACH):
            run = RunColumns(*row)
            chain = chains[run.session]
            # After a rewind between two reads the runs do not link up. It has marked the session again.
            if tables.is_sound_run(row) and run.previous == (chain or [documents[run.session].run])[-1]:
                chain.append(run.number)
                runs.append(Ancestor(run, run.size))
        for group in history.groups(runs):
            await self._add_runs(documents, group)
        return {key for key, chain in chains.items() if len(chain) == _RUNS_OF_EACH}

    async def _add_runs(self, documents: dict[int, Document], group: list[Ancestor]) -> None:
        runs = [ancestor.columns for ancestor in group]
        if group[0].size > history.PAGE:
            await self._add_large_run(documents[runs[0].session], runs[0])
            return
        messages = defaultdict[tuple[int, int], list[Row]](list)
        for row in await self._read("messages_of_runs", [(run.session, run.number) for run in runs]):
            messages[row[0], row[1]].append(row)
        for run in runs:
            document = documents[run.session]
            for row in messages[run.session, run.number]:
                await document.add(row)
            document.end_line(run)
            # Turns go on meanwhile.
            await asyncio.sleep(0)

    async def _add_large_run(self, document: Document, run: RunColumns) -> None:
        after = LOWEST
        try:
            while page := await history.page_of_run(self._ledger, run.session, MESSAGES, run.number, after):
                for row in page:
                    await document.add(row)
                after = page[-1][2]
        except Refused:
            # It is damaged or deleted. That must not hold up the other sessions.
            pass
        document.end_line(run)

    async def _read(self, name: str, pairs: list[tuple[int, int]], *parameters: int) -> Sequence[Row]:
        """For a query with a table of pairs. That is padded to a power of two, so few statements exist."""
        if not pairs:
            return []
        count = 1 << (len(pairs) - 1).bit_length()
        numbers = [number for pair in pairs for number in pair] + [0] * 2 * (count - len(pairs))
        marks = range(len(parameters) + 1, len(parameters) + 2 * count, 2)
        values = ", ".join(f"(CAST(${mark} AS BIGINT), CAST(${mark + 1} AS BIGINT))" for mark in marks)
        return await self._ledger.database.fetch(SEARCH[name].format(pairs=values), *parameters, *numbers)


async def _drop_rewound(ledger: Ledger, document: Document) -> None:
    run = depth = 0
    try:
        async for ancestor in ledger.ancestors(document.address.key, document.run, document.depth):
            if ancestor.columns.place != REWOUND:
                run, depth = ancestor.columns.number, ancestor.columns.depth
                break
    except Refused:
        # It is damaged or deleted, so its document starts afresh.
        pass
    document.go_back_to(run, depth)
