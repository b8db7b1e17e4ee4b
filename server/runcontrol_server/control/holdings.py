"""What this server holds of sessions outside the ledger, kept in step with their rewinds and deletions."""

import time

from runcontrol_server.control.secrets import SecretStore
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.retiring import Retirement

_MOST_SESSIONS = 20_000
# A session can be pruned without any notice, so each check also asks about this many more, in rotation.
_UNPROMPTED_CHECKS = 20


class Holdings:
    def __init__(self, ledger: Ledger, retirement: Retirement, idle_seconds: float) -> None:
        self.secrets = SecretStore()
        self.retirement = retirement
        self._ledger = ledger
        self._idle_seconds = idle_seconds
        # The sessions that have run here, by key.
        self._sessions: dict[int, Address] = {}
        self._changed_elsewhere: set[str] = set()
        self._unchecked: list[int] = []

    def note_run(self, address: Address, record: stored.RunRecord) -> None:
        self.secrets.inherit(address, record)
        self._sessions.pop(address.key, None)
        self._sessions[address.key] = address
        if len(self._sessions) > _MOST_SESSIONS:
            oldest = next(iter(self._sessions))
            address = self._sessions.pop(oldest)
            if oldest in self.retirement.leftovers():
                self._sessions[oldest] = address

    def note_change_elsewhere(self, topic: str) -> None:
        self._changed_elsewhere.add(topic)

    async def forget(self, session_key: int) -> None:
        """For a session that is deleted. Returns when nothing of it is running."""
        self._sessions.pop(session_key, None)
        self.secrets.forget(session_key)
        self.retirement.forget(session_key)
        await self.retirement.ended(session_key)

    async def check(self) -> None:
        """Catches up with what other replicas, and the `ledger` commands, have done."""
        self._unchecked = self._unchecked or list(self._sessions)
        suspects = self._unchecked[-_UNPROMPTED_CHECKS:]
        del self._unchecked[-_UNPROMPTED_CHECKS:]
        if self._changed_elsewhere:
            suspects += (
                key for key, address in self._sessions.items() if address.topic in self._changed_elsewhere
            )
            self._changed_elsewhere.clear()
        for key in suspects:
            if key in self._sessions and not await self._ledger.read("session_exists", key):
                await self.forget(key)
        for key, numbers in self.retirement.leftovers().items():
            if await self._is_idle(key):
                self.retirement.end_leftovers(key)
                continue
            records = {number: await self._ledger.run(key, number) for number in numbers}
            if gone := {number for number, record in records.items() if not record or record.run.rewound}:
                self.retirement.end_leftovers(key, gone)

    async def _is_idle(self, session_key: int) -> bool:
        """The ledger knows of the session's runs on every replica."""
        address = self._sessions.get(session_key)
        found = address and await self._ledger.session(address.tenant, address.session_id)
        if not found:
            return True
        session = found.summary.session
        return (
            not session.active_run_id
            and time.time() - session.update_time.ToMilliseconds() / 1000 > self._idle_seconds
        )
