"""What the control plane does unasked: recovery, and following other replicas."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from math import inf
from typing import Any, NoReturn

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.replica import SessionName
from runcontrol_server.control.routing import Router
from runcontrol_server.control.streams.presence import Presences
from runcontrol_server.ledger.database import Conflict, Damaged, LedgerFailed, Row
from runcontrol_server.ledger.endings import ENDINGS
from runcontrol_server.ledger.writer import ORPHANS, Transaction
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.control")

_SWEEP_SECONDS = 1.0
_PROBE_SECONDS = 0.25
# A small row still fits into a table's old pages when the disk is full, so it would not show a recovery.
_RECOVERY_PROBE_BYTES = 256 * limits.KIB
# A ledger that has taken no write for so long is tried. On PostgreSQL the lease's renewals are writes.
_LONGEST_SILENCE, _LONGEST_SILENCE_SHARED = 5.0, 0.75


class Upkeep:
    def __init__(self, router: Router, presences: Presences) -> None:
        self._router = router
        self._replica = router.replica
        self._presences = presences
        self._ledger = router.replica.ledger
        self._tasks: list[asyncio.Task[Any]] = []
        self._sweeping_fails = False
        self._sweep_wanted = asyncio.Event()
        self._started = False
        self._renewal_time = 0.0
        self._safe_until = inf
        # Sessions whose recovery raised. Trying again would only fill the log.
        self._damaged: set[SessionName] = set()

    @property
    def healthy(self) -> bool:
        replica = self._replica
        has_lease = bool(self._ledger.database.replica) and time.monotonic() < self._safe_until
        can_commit = has_lease and self._ledger.writer.can_commit
        return can_commit and replica.pool.healthy and not (replica.draining or self._sweeping_fails)

    async def start(self) -> None:
        database, self._started = self._ledger.database, True
        self._ledger.writer.throttle = self._replica.pool.throttle
        if database.shared:
            self._tasks.append(spawn(self._router.forwarder.collect()))
        while await self._sweep() and not self._sweeping_fails:
            pass
        for work in self._sweep_forever, self._check_holdings_forever, self._probe_forever:
            self._tasks.append(spawn(work()))
        self._tasks.append(spawn(self._replica.holdings.retirement.sweep_forever()))
        self._tasks.append(spawn(self._replica.indexer.work_forever()))

    def hold_lease(self) -> None:
        """Comes before `start`, since importing the agents can take longer than a lease lasts."""
        self._tasks.append(
            spawn(self._ledger.database.watch(self._on_notice, self._on_renewed, self._on_expelled))
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _sweep_forever(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._sweep_wanted.wait()
            self._sweep_wanted.clear()
            await self._sweep()

    async def _check_holdings_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(LedgerFailed):
                await self._replica.holdings.check()

    async def _probe_forever(self) -> NoReturn:
        """Keeps health true while there are no calls, as there are none to a server that is not ready."""
        writer = self._ledger.writer
        longest = _LONGEST_SILENCE_SHARED if self._ledger.database.shared else _LONGEST_SILENCE
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            silence = time.monotonic() - max(writer.last_commit_time, self._renewal_time)
            if silence > longest or not writer.can_commit:
                me = self._ledger.database.replica
                # The bytes are random, since PostgreSQL would compress others.
                data = b"" if writer.can_commit else os.urandom(_RECOVERY_PROBE_BYTES)
                rows: dict[str, list[Row]] = {
                    "insert_mail": [("probe", me, "", data)],
                    "delete_mail": [(me, "probe")],
                }
                with suppress(Conflict, LedgerFailed):
                    await writer.write(Transaction(rows))

    async def _sweep(self) -> bool:
        """Recovers sessions that have lost their owner. Tells whether there were any."""
        replica = self._replica
        if replica.draining:
            return False
        try:
            orphans = {(tenant, session_id) for tenant, session_id in await self._ledger.read("orphans")}
            # A damaged session can be deleted, and a new one can take its id.
            self._damaged &= orphans
            names = (orphans | replica.unrecovered) - self._damaged
            recovered = await asyncio.gather(*map(self._recover, names))
            await self._presences.adopt_stranded()
        except (Conflict, LedgerFailed) as error:
            # A conflict is a session that was deleted under its adoption.
            self._sweeping_fails = isinstance(error, LedgerFailed)
            return False
        self._sweeping_fails = bool(names) and not any(recovered)
        return any(recovered)

    async def _recover(self, name: SessionName) -> bool:
        self._replica.unrecovered.discard(name)
        try:
            await self._router.execute(
                stored.Command(tenant=name[0], session_id=name[1], recover=stored.Recover())
            )
        except Damaged as error:
            log.error("A session cannot be recovered: %s", error, extra={"session_id": name[1]})
            self._damaged.add(name)
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                self._replica.unrecovered.add(name)
                return False
        except Exception:
            log.exception("A session cannot be recovered", extra={"session_id": name[1]})
            self._damaged.add(name)
        return True

    def _on_notice(self, notice: str) -> None:
        feed, lease = self._replica.feed, self._ledger.database.replica
        sender, *words = notice.split(" ")
        if not notice or lease in words:
            self._router.forwarder.arrived.set()
        if not notice or ORPHANS in words:
            self._sweep_wanted.set()
        if not notice or ENDINGS in words:
            self._ledger.endings.added.set()
        if not notice:
            feed.nudge(None)
        elif sender != lease:
            for topic in words:
                feed.nudge(topic)
                self._replica.holdings.note_change_elsewhere(topic)

    def _on_renewed(self, safe_until: float) -> None:
        self._renewal_time, self._safe_until = time.monotonic(), safe_until
        self._replica.pool.forks.set_deadline(safe_until)

    def _on_expelled(self) -> None:
        """Another replica may be going on with the runs already, so they get no time to clean up."""
        if self._started:
            self._replica.pool.forks.end_all()
        for owner in list(self._router.owners.values()):
            owner.journal.fail(LedgerFailed("this replica has lost its lease"))
