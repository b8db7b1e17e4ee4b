"""Group commit: the one writer stores whatever all sessions have ready in one transaction."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import (
    CHANNEL,
    WRITES,
    Conflict,
    Database,
    LedgerFailed,
    Row,
    Statements,
)
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.ledger")

# Past this many bytes that wait for the disk, agents are made to wait too.
_BACKLOG = 16 * limits.MIB
_NOTICES_IN_ONE = 200
# Runs and calls wait so many seconds for a database that is away or refuses writes, and then fail.
LONGEST_OUTAGE = 15.0
_RETRY_SECONDS = 0.05
# A commit that takes longer counts as failing, though it may yet go through.
_SLOWEST_COMMIT = 2.0
# The notice that some sessions need an owner.
ORPHANS = "orphans"


class Unstorable(LedgerFailed):
    """The transaction was not stored, and trying it again would not help."""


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
        self.last_commit_time = time.monotonic()
        self._database = database
        self._attempt_began = inf
        self._failing_since = inf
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

    @property
    def can_commit(self) -> bool:
        """As far as the latest attempt shows."""
        return self._failing_since == inf and time.monotonic() < self._attempt_began + _SLOWEST_COMMIT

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
                    await self._commit(group, self._database.replica)
        finally:
            self._task = None

    async def _commit(self, group: list[tuple[Source, Transaction]], lease: str) -> None:
        rows: dict[str, list[Row]] = {}
        for _, transaction in group:
            for name, parameters in transaction.rows.items():
                rows.setdefault(name, []).extend(parameters)
        if self._database.shared:
            notices = [notice for _, transaction in group for notice in transaction.notices]
            # An empty owner leaves the session to whichever replica will have it.
            if any(row[1] == "" for row in rows.get("update_session", ())):
                notices.append(ORPHANS)
            rows["notify"] = [
                (CHANNEL, " ".join([lease, *notices[start : start + _NOTICES_IN_ONE]]))
                for start in range(0, len(notices), _NOTICES_IN_ONE)
            ]
        failure: Exception | None = None
        began = time.monotonic()
        try:
            size = sum(transaction.size for _, transaction in group)
            await self._keep_trying([(name, rows[name]) for name in WRITES if rows.get(name)], size, lease)
        except Exception as error:
            if isinstance(error, Conflict | Unstorable) and len(group) > 1:
                await self._commit(group[: len(group) // 2], lease)
                await self._commit(group[len(group) // 2 :], lease)
                return
            if not isinstance(error, Conflict) and self._failing_since == inf and lease:
                log.error("The ledger could not be written: %s", error)
            failure = error
        self._durations.append(time.monotonic() - began)
        self.fastest_commit = min(self._durations)
        observer.committed(self._durations[-1], not isinstance(failure, Conflict | None))
        for source, _ in group:
            self._committing -= 1
            source.done(failure)

    async def _keep_trying(self, statements: Statements, size: int, lease: str) -> None:
        """What has happened, such as a tool's result, is worth waiting for a full disk or a fail-over.

        Once an outage has lasted too long, each transaction gets one attempt, so that callers hear at once.
        """
        while lease and lease == self._database.replica:
            self._attempt_began = time.monotonic()
            try:
                await self._database.commit(statements, size)
            except Unstorable:
                raise
            except LedgerFailed as error:
                if self._failing_since == inf:
                    log.error("The ledger could not be written, and runs wait for it: %s", error)
                    self._failing_since = self._attempt_began
                if time.monotonic() > self._failing_since + LONGEST_OUTAGE:
                    raise
            else:
                if self._failing_since < inf:
                    log.info("The ledger can be written again")
                self._failing_since, self.last_commit_time = inf, time.monotonic()
                return
            finally:
                self._attempt_began = inf
            await asyncio.sleep(_RETRY_SECONDS)
        raise LedgerFailed("this replica has lost its lease")
