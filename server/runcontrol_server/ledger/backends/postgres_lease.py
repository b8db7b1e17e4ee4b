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

from runcontrol_server.ledger.backends.postgres_connections import ERRORS, Connector, cause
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


class Lease:
    def __init__(self, connector: Connector) -> None:
        # It is empty from the loss of one lease until the next is taken.
        self.replica = ""
        # The number of the latest commit that the database has acknowledged under this lease.
        self.committed = 0
        self._connector = connector
        # When the latest renewal that succeeded was sent.
        self._renewed = 0.0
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
        """Whatever has held this replica up may have held the others up too.

        So it expels nobody until its own renewals have gone through, without a break, for a lease's length.
        """
        unbroken_since = last = time.monotonic()
        while True:
            async with asyncio.timeout(_SLOWEST_RENEWAL):
                await self._renew(connection)
                if self.replica:
                    on_renewed(self._renewed + _SECONDS - _MARGIN)
                if (now := time.monotonic()) - last > _SLOWEST_RENEWAL:
                    unbroken_since = now
                last = now
                if now - unbroken_since > _SECONDS:
                    await connection.execute(REPLICAS["unlock"])
                    await connection.execute(REPLICAS["expel"], None, CHANNEL, f"{self.replica} {ORPHANS}")
            await asyncio.sleep(_RENEW_EVERY)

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
                await connection.execute(
                    REPLICAS["expel"], self.replica, CHANNEL, f"{self.replica} {ORPHANS}"
                )
