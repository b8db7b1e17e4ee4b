"""A replica's lease: a row that it keeps renewing, and that another replica deletes once it has passed.

Only that deletion ends a lease. Until then a late renewal is as good as any, so an outage of the database
costs nobody their runs. A replica that cannot renew does not know which has happened, and so its workers
are paused from just before the lease passes until it has the answer.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from uuid import uuid4

from runcontrol_server.ledger.backends.postgres_connections import ERRORS, Connector, cause, using
from runcontrol_server.ledger.database import CHANNEL, REPLICAS
from runcontrol_server.ledger.writer import LONGEST_OUTAGE, ORPHANS

log = logging.getLogger("runcontrol.ledger")

_SECONDS = 4.0
_RENEW_EVERY = 0.5
# The workers are paused so many seconds before the lease passes, which allows for a busy machine.
_MARGIN = 1.0
# A renewal that takes longer shows that the connections are dead, or that the database has stalled.
_SLOWEST_RENEWAL = 2.0
_RECONNECT_SECONDS = 0.1
# So much of the time between two renewals counts against the other replicas, at most.
_LONGEST_COUNTED = 0.75


class Lease:
    def __init__(self, connector: Connector) -> None:
        # It is empty from the loss of one lease until the next is taken.
        self.replica = ""
        # The number of the latest commit that the database has acknowledged under this lease.
        self.committed = 0
        self._connector = connector
        # When the latest renewal that succeeded was sent.
        self._renewed = 0.0
        # For each other replica's latest renewal, the seconds that it has gone without another.
        self._silences: dict[tuple[str, float], float] = {}
        self._last_look = 0.0
        self._on_lost: Callable[[], None] = lambda: None

    async def take(self, connection: Any) -> None:
        replica, asked = uuid4().hex, time.monotonic()
        await connection.execute(REPLICAS["join"], replica, _SECONDS)
        self.replica, self.committed, self._renewed = replica, 0, asked

    def check(self, replica: str, stored: int | None, acknowledged: int) -> None:
        """Gives the lease up unless the database still has it, and all that was committed under it."""
        if stored is None:
            self._lose(replica, "This replica has lost its lease")
        elif stored < acknowledged:
            self._lose(replica, "The database has lost commits, as in a fail-over to a standby that lagged")

    def _lose(self, replica: str, why: str) -> None:
        if replica and replica == self.replica:
            log.error("%s. The replica is stopping its runs", why)
            self.replica = ""
            self._on_lost()

    async def keep(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_lost: Callable[[], None],
    ) -> NoReturn:
        """Renewals go over the connection that listens, so that its silent loss is noticed too."""
        self._on_lost = on_lost
        while True:
            connection, began = None, time.monotonic()
            try:
                connection = await self._connector.connect("lease")
                with using(connection):
                    async with asyncio.timeout(_SLOWEST_RENEWAL):
                        await connection.add_listener(CHANNEL, lambda *notice: on_notice(notice[3]))
                    on_notice("")
                    await self._renew_forever(connection, on_renewed)
            except ERRORS as error:
                if connection and self._renewed > began:
                    log.warning("The connection to the database was lost: %s", cause(error))
                if isinstance(error, TimeoutError) or self._renewed > began:
                    self._connector.drop_all()
            finally:
                if connection:
                    connection.terminate()
            if time.monotonic() > self._renewed + LONGEST_OUTAGE:
                self._lose(self.replica, f"The lease could not be renewed for {LONGEST_OUTAGE:g} s")
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _renew_forever(self, connection: Any, on_renewed: Callable[[float], None]) -> NoReturn:
        while True:
            async with asyncio.timeout(_SLOWEST_RENEWAL):
                await self._renew(connection)
                on_renewed(self._renewed + _SECONDS - _MARGIN)
                await self._expel_the_silent(connection)
            await asyncio.sleep(_RENEW_EVERY)

    async def _expel_the_silent(self, connection: Any) -> None:
        """It goes by this machine's clock, since the database's can jump, and is another after a fail-over.

        Whatever has kept this replica from renewing may have kept the others too, so that time is left out.
        """
        leases = map(tuple, await connection.fetch(REPLICAS["other_leases"], self.replica))
        now = time.monotonic()
        passed, self._last_look = min(now - self._last_look, _LONGEST_COUNTED), now
        self._silences = {
            lease: self._silences[lease] + passed if lease in self._silences else 0.0 for lease in leases
        }
        for lease, silence in self._silences.items():
            if silence >= _SECONDS:
                await connection.execute(REPLICAS["unlock"], *lease)
                await self._expel(connection, *lease)

    async def _expel(self, connection: Any, replica: str, expires: float | None) -> None:
        await connection.execute(REPLICAS["expel"], replica, expires, CHANNEL, f"{self.replica} {ORPHANS}")

    async def _renew(self, connection: Any) -> None:
        replica, acknowledged, asked = self.replica, self.committed, time.monotonic()
        if replica:
            self.check(replica, await connection.fetchval(REPLICAS["renew"], replica, _SECONDS), acknowledged)
            self._renewed = asked
        if not self.replica:
            await self.take(connection)

    async def give_up(self, connection: Any) -> None:
        """Lets the others take over at once. Call it when no worker is left."""
        with suppress(*ERRORS):
            async with asyncio.timeout(_SLOWEST_RENEWAL):
                await self._expel(connection, self.replica, None)
