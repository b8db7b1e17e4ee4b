"""Group commit: the one writer stores whatever all sessions have ready in one transaction."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import CHANNEL, WRITES, Conflict, Database, Row
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.ledger")

# Past this many bytes that wait for the disk, agents are made to wait too.
_BACKLOG = 16 * limits.MIB
_NOTICES_IN_ONE = 200


@dataclass(slots=True)
class Transaction:
    # Parameters by the name of their statement.
    rows: dict[str, list[Row]]
    size: int = 0
    # What the other replicas are notified of: a session's topic, or a replica that has a message to read.
    notices: list[str] = field(default_factory=list)


class Source(Protocol):
    """Something with changes to store, such as a session.

    The writer takes its transaction just before a commit, so it never has two under way.
    """

    def take(self) -> Transaction | None: ...

    def done(self, error: Exception | None) -> None: ...


@dataclass(eq=False, slots=True)
class _OneTransaction:
    transaction: Transaction
    result: asyncio.Future[None]

    def take(self) -> Transaction:
        return self.transaction

    def done(self, error: Exception | None) -> None:
        if not self.result.done():
            self.result.set_exception(error) if error else self.result.set_result(None)


class Writer:
    def __init__(self, database: Database) -> None:
        self.throttle: Callable[[bool], None] = lambda paused: None
        # The shortest of the latest commits, in seconds. It is the best measure of the disk, since the
        # longer ones also waited for the loop.
        self.fastest_commit = 0.0
        self._database = database
        self._ready: dict[Source, None] = {}
        self._committing = 0
        self._durations: deque[float] = deque(maxlen=16)
        self._backlog = 0
        self._throttled = False
        self._task: asyncio.Task[None] | None = None

    @property
    def sources(self) -> int:
        """The number of sources that are in a commit, or wait for one."""
        return len(self._ready) + self._committing

    def submit(self, source: Source, size: int = 0) -> None:
        self._ready[source] = None
        self._backlog += size
        if self._backlog > _BACKLOG and not self._throttled:
            self._throttled = True
            self.throttle(True)
        if self._task is None:
            self._task = spawn(self._drain())

    async def write(self, transaction: Transaction) -> None:
        single = _OneTransaction(transaction, asyncio.get_running_loop().create_future())
        self.submit(single)
        await single.result

    async def idle(self) -> None:
        while self._task:
            await asyncio.wait([self._task])

    async def _drain(self) -> None:
        try:
            while self._ready:
                # Lets what has already arrived, such as the end of a run behind its last tokens, join in.
                await asyncio.sleep(0)
                sources, self._ready, self._backlog = self._ready, {}, 0
                if self._throttled:
                    self._throttled = False
                    self.throttle(False)
                if group := [(source, taken) for source in sources if (taken := source.take())]:
                    self._committing = len(group)
                    await self._commit(group)
        finally:
            self._task = None

    async def _commit(self, group: list[tuple[Source, Transaction]]) -> None:
        rows: dict[str, list[Row]] = {}
        for _, transaction in group:
            for name, parameters in transaction.rows.items():
                rows.setdefault(name, []).extend(parameters)
        if self._database.shared:
            notices = [notice for _, transaction in group for notice in transaction.notices]
            rows["notify"] = [
                (CHANNEL, " ".join([self._database.replica, *notices[start : start + _NOTICES_IN_ONE]]))
                for start in range(0, len(notices), _NOTICES_IN_ONE)
            ]
        failure: Exception | None = None
        began = time.monotonic()
        try:
            size = sum(transaction.size for _, transaction in group)
            await self._database.commit([(name, rows[name]) for name in WRITES if rows.get(name)], size)
        except Conflict as error:
            if len(group) > 1:
                await self._commit(group[: len(group) // 2])
                await self._commit(group[len(group) // 2 :])
                return
            failure = error
        except Exception as error:
            log.error("The ledger could not be written: %s", error)
            failure = error
        self._durations.append(time.monotonic() - began)
        self.fastest_commit = min(self._durations)
        observer.committed(self._durations[-1], not isinstance(failure, Conflict | None))
        for source, _ in group:
            self._committing -= 1
            source.done(failure)
