"""Which runs still have a StartRun caller, on any replica."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.routing import Router
from runcontrol_server.ledger.database import REPLICAS, Conflict, Damaged, LedgerFailed, Row
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

_RETRY_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Presence:
    """This replica's callers of one run."""

    tenant: str
    key: int
    record: stored.RunRecord
    count: int = 0
    timer: asyncio.TimerHandle | None = None


class Presences:
    """A replica keeps its row in `callers` until its grace has passed; the last one out stops the run."""

    def __init__(self, router: Router) -> None:
        self.present: dict[tuple[int, int], Presence] = {}
        # Once the server has ended the streams itself, what becomes of their runs is another's to decide.
        self.closed = False
        self._router = router
        self._ledger = router.replica.ledger
        self._announced_as = self._ledger.database.replica

    @property
    def impatient(self) -> set[tuple[int, int]]:
        """The runs, by session key and number, whose callers here would not connect again."""
        return {
            run
            for run, presence in self.present.items()
            if presence.count and not presence.record.disconnect_grace
        }

    def attach(self, tenant: str, key: int, record: stored.RunRecord) -> Presence:
        presence = self.present.setdefault((key, record.number), Presence(tenant, key, record))
        presence.count += 1
        if presence.timer:
            presence.timer.cancel()
        return presence

    async def announce(self, presence: Presence, instead_of: str = "") -> None:
        """Gives this replica a row, unless the run has ended."""
        run = presence.key, presence.record.number
        rows: dict[str, list[Row]] = {"insert_caller": [(*run, self._ledger.database.replica)]}
        if instead_of:
            rows["delete_caller"] = [(*run, instead_of)]
        await self._ledger.writer.write(Transaction(rows))

    def announce_soon(self, presence: Presence) -> None:
        async def announce() -> None:
            # A replica that has lost its lease announces all its callers again under the next one.
            with suppress(Conflict, LedgerFailed):
                await self.announce(presence)

        spawn(announce())

    def leave(self, presence: Presence, cause: "pb.StopCause.ValueType | None") -> None:
        """With no `cause`, the run has ended."""
        presence.count -= 1
        if presence.count:
            return
        if cause is None or self.closed:
            del self.present[presence.key, presence.record.number]
        else:
            grace = presence.record.disconnect_grace
            presence.timer = asyncio.get_running_loop().call_later(grace, self._expire, presence, cause)

    async def adopt_stranded(self) -> None:
        """Treats the callers of a replica that is gone as having left just now."""
        lease = self._ledger.database.replica
        if lease != self._announced_as:
            # The rows under this replica's last lease are stranded too, but their callers are still here.
            await asyncio.gather(
                *(self.announce(presence, self._announced_as) for presence in self.present.values())
            )
            self._announced_as = lease
        for tenant, key, number, replica in await self._ledger.read("stranded_callers"):
            with suppress(Damaged):
                await self._adopt(tenant, key, number, replica)

    async def _adopt(self, tenant: str, key: int, number: int, replica: str) -> None:
        if record := await self._ledger.run(key, number):
            presence = self.attach(tenant, key, record)
            try:
                await self.announce(presence, replica)
            finally:
                self.leave(presence, pb.STOP_CAUSE_DISCONNECTED)

    def _expire(self, presence: Presence, cause: "pb.StopCause.ValueType") -> None:
        del self.present[presence.key, presence.record.number]
        spawn(self._abandon(presence, cause))

    async def _abandon(self, presence: Presence, cause: "pb.StopCause.ValueType") -> None:
        """Keeps trying while the ledger fails, since nobody else knows that the caller has left."""
        run = presence.record.run
        abandon = stored.Abandon(run_id=run.run_id, cause=cause)
        command = stored.Command(tenant=presence.tenant, session_id=run.session_id, abandon=abandon)
        while not self.closed:
            try:
                with suppress(LedgerFailed):
                    if await self._is_last_out(presence):
                        await self._router.execute(command)
                    return
            except Refused as error:
                if error.reason != "LEDGER_FAILED":
                    return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _is_last_out(self, presence: Presence) -> bool:
        """The last one keeps its row, so that another replica stops the run if this one dies first."""
        database, run = self._ledger.database, (presence.key, presence.record.number)
        row = *run, database.replica
        others = database.shared and await database.fetch(REPLICAS["other_callers"], *row)
        if others and run not in self.present:
            await self._ledger.writer.write(Transaction({"delete_caller": [row]}))
            others = await database.fetch(REPLICAS["other_callers"], *row)
            if run in self.present:
                # A caller came back, and its row may have been the one deleted.
                await self.announce(presence)
        return not others and run not in self.present
