"""What the control plane does unasked: recovery, following other replicas, and draining."""

import asyncio
import logging
import time
from typing import Any, NoReturn

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.callers import Callers
from runcontrol_server.control.sessions import Name, Sessions
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn
from runcontrol_server.worker import wire

log = logging.getLogger("runcontrol.control")

_SWEEP_SECONDS = 1.0


class Upkeep:
    def __init__(self, sessions: Sessions, callers: Callers) -> None:
        self._sessions = sessions
        self._callers = callers
        self._ledger = sessions.ledger
        self._tasks: list[asyncio.Task[Any]] = []
        self._sweeping_fails = False
        # Sessions whose recovery raised. Trying again would only fill the log.
        self._damaged: set[Name] = set()

    @property
    def healthy(self) -> bool:
        sessions = self._sessions
        has_lease = bool(self._ledger.database.replica)
        return sessions.pool.healthy and has_lease and not (sessions.draining or self._sweeping_fails)

    async def start(self) -> None:
        database = self._ledger.database
        self._ledger.writer.throttle = self._sessions.pool.throttle
        if database.shared:
            self._tasks.append(spawn(self._sessions.mail.collect()))
        while await self._sweep() and not self._sweeping_fails:
            pass
        self._tasks.append(spawn(self._sweep_forever()))

    def hold_lease(self) -> None:
        """Comes before `start`, since importing the agents can take longer than a lease lasts."""
        self._tasks.append(spawn(self._ledger.database.watch(self._on_notice, self._on_expelled)))

    async def drain(self, seconds: float, hurry: asyncio.Event) -> None:
        """Lets runs finish for `seconds`, or until `hurry`, and stops the rest. Then ends every stream."""
        sessions, deadline = self._sessions, time.monotonic() + seconds
        sessions.draining = True
        # A caller here may be following a run on another replica, which its leaving would stop.
        while sessions.running or (self._ledger.database.shared and self._callers.connected):
            if time.monotonic() >= deadline or hurry.is_set():
                break
            await asyncio.sleep(0.02)
        for owner in list(sessions.running):
            if active := owner.session.active:
                owner.stop(active.record, pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN))
                owner.journal.submit()
        deadline = time.monotonic() + wire.SHIELD + wire.KILL + 1
        while sessions.running and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await self._ledger.writer.idle()
        self._callers.closed = True
        for subscription in sessions.feed.of(None):
            subscription.fail(0, Refused("SHUTTING_DOWN", "The server is shutting down"))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _sweep_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._sweep()

    async def _sweep(self) -> bool:
        """Recovers sessions that have lost their owner. Tells whether there were any."""
        sessions = self._sessions
        if sessions.draining:
            return False
        try:
            orphans = {(tenant, session_id) for tenant, session_id in await self._ledger.read("orphans")}
            names = (orphans | sessions.unrecovered) - self._damaged
            recovered = await asyncio.gather(*map(self._recover, names))
            await self._callers.adopt_stranded()
        except (Conflict, LedgerFailed) as error:
            # A conflict is a session that was deleted under its adoption.
            self._sweeping_fails = isinstance(error, LedgerFailed)
            return False
        self._sweeping_fails = bool(names) and not any(recovered)
        return any(recovered)

    async def _recover(self, name: Name) -> bool:
        self._sessions.unrecovered.discard(name)
        try:
            await self._sessions.execute(
                stored.Command(tenant=name[0], session_id=name[1], recover=stored.Recover())
            )
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                self._sessions.unrecovered.add(name)
                return False
        except Exception:
            log.exception("A session cannot be recovered", extra={"session_id": name[1]})
            self._damaged.add(name)
        return True

    def _on_notice(self, notice: str) -> None:
        sessions, replica = self._sessions, self._ledger.database.replica
        sender, *words = notice.split(" ")
        if not notice or replica in words:
            sessions.mail.arrived.set()
        if not notice:
            sessions.feed.nudge(None)
        elif sender != replica:
            for topic in words:
                sessions.feed.nudge(topic)

    def _on_expelled(self) -> None:
        for seat in list(self._sessions.seats.values()):
            if seat.owner:
                seat.owner.journal.fail(LedgerFailed("this replica has lost its lease"))
