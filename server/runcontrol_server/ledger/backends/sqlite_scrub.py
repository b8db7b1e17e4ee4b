"""Takes erased rows out of a SQLite ledger's files.

`secure_delete` zeroes a row where it is. Copies of it remain in the log, and in the unused middle of pages
that SQLite has moved it out of. No statement reaches those but a VACUUM, which holds up every commit, so
they are zeroed in the file. See "B-tree Pages" in https://www.sqlite.org/fileformat.html.
"""

import asyncio
import logging
import os
import sqlite3
import struct
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from runcontrol_server.contract import limits
from runcontrol_server.ledger.search import shards

log = logging.getLogger("runcontrol.ledger")

# Calls a function with the connection that writes, while no commit is under way.
BetweenCommits = Callable[[Callable[[sqlite3.Connection], Any]], Awaitable[Any]]

# The size of a b-tree page's header, by its first byte.
_HEADERS = {2: 12, 5: 12, 10: 8, 13: 8}
# Other pages begin with a page number, whose first byte could be one of those from this number on.
_MOST_PAGES = 2 << 24
_READ_AT_ONCE = 2 * limits.MIB
_WIPED_AT_ONCE = 256
# Reading the whole file takes at most a fifth of the time, however often sessions are deleted.
_REST_FOR_EACH_SECOND = 4


def _dirty_gap(page: bytes) -> range | None:
    """The part of a b-tree page between the pointers to its cells and the cells, if it is not all zeros."""
    if header := _HEADERS.get(page[0]):
        gap = range(header + 2 * int.from_bytes(page[3:5]), int.from_bytes(page[5:7]) or 2**16)
        if gap and gap.stop <= len(page) and page[gap.start : gap.stop] != bytes(len(gap)):
            # A damaged header could take cells in, and zeroing those would lose rows that can be repaired.
            cells = struct.iter_unpack(">H", page[header : gap.start])
            return gap if all(start >= gap.stop for (start,) in cells) else None
    return None


def _empty_the_log(connection: sqlite3.Connection) -> bool:
    """Tells whether it could, which takes a moment with no reader."""
    return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


class Scrubber:
    def __init__(self, path: Path, between_commits: BetweenCommits) -> None:
        self._path = path
        self._between_commits = between_commits
        self._file: int | None = None
        self._page_size = 0
        self._rests_until = 0.0

    def close(self) -> None:
        """Call it after the connections are closed: closing any descriptor of the file drops their locks."""
        if self._file is not None:
            os.close(self._file)

    async def scrub(self) -> bool:
        """Tells whether all that was erased before the call is gone. If not, call it again later."""
        if not (is_resting := time.monotonic() < self._rests_until):
            await self._drop_erased_words()
        if not await self._between_commits(_empty_the_log) or is_resting:
            return False
        if self._file is None:
            self._file = os.open(self._path, os.O_RDWR)
        header, size = os.pread(self._file, 100, 0), os.fstat(self._file).st_size
        self._page_size = int.from_bytes(header[16:18], "little") << 8
        # Automatic vacuuming, which a ledger does not have unless someone has added it, has other pages yet.
        if any(header[52:56]) or size // self._page_size >= _MOST_PAGES:
            log.warning(
                "Copies of erased rows may stay in %s until you run VACUUM on it, since it %s",
                self._path,
                "has auto_vacuum" if any(header[52:56]) else "is so large",
            )
            return True
        began, dirty = time.monotonic(), []
        for offset in range(self._page_size, size, _READ_AT_ONCE):
            dirty += await asyncio.to_thread(self._dirty_pages, self._file, offset)
        self._rests_until = time.monotonic() + _REST_FOR_EACH_SECOND * (time.monotonic() - began)
        for start in range(0, len(dirty), _WIPED_AT_ONCE):
            if not await self._between_commits(
                partial(self._wipe, self._file, dirty[start : start + _WIPED_AT_ONCE])
            ):
                return False
        return True

    async def _drop_erased_words(self) -> None:
        for first in await self._between_commits(shards.with_erased_words):
            began = time.monotonic()
            await self._between_commits(partial(shards.commit_refill, key=first))
            # Commits have waited meanwhile.
            await asyncio.sleep(_REST_FOR_EACH_SECOND * (time.monotonic() - began))

    def _dirty_pages(self, file: int, offset: int) -> list[int]:
        data, size = os.pread(file, _READ_AT_ONCE, offset), self._page_size
        starts = (start for start in range(0, len(data), size) if data[start] in _HEADERS)
        return [offset + start for start in starts if _dirty_gap(data[start : start + size])]

    def _wipe(self, file: int, offsets: list[int], connection: sqlite3.Connection) -> bool:
        if not _empty_the_log(connection):
            return False
        connection.execute("BEGIN IMMEDIATE")
        try:
            # With the write lock held and the log empty, no program can change the file.
            if (log := Path(f"{self._path}-wal")).exists() and log.stat().st_size:
                return False
            for offset in offsets:
                if (page := os.pread(file, self._page_size, offset)) and (gap := _dirty_gap(page)):
                    os.pwrite(file, bytes(len(gap)), offset + gap.start)
        finally:
            connection.rollback()
        os.fsync(file)
        # A page that stayed in the cache would bring its old bytes back with its next change.
        connection.execute("PRAGMA shrink_memory")
        return True
