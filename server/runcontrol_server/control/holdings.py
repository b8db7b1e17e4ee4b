"""What this server holds of sessions outside the ledger, kept in step with their rewinds and deletions."""

import time
from functools import partial

from runcontrol_server.control.journal import Journal
from runcontrol_server.control.secrets import SecretStore
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.retiring import Retirement

_MOST_SESSIONS = 20_000
# The notice of a deletion can be missed, so each check also asks about this many sessions, in rotation.
_UNPROMPTED_CHECKS = 256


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
        # On SQLite, nothing else tells of a session that was pruned.
        ledger.eraser.on_found = self._let_go

    def note_run(self, journal: Journal, record: stored.RunRecord) -> None:
        self.secrets.inherit(journal.address, record)
        # Until a new session is stored, `check` would take it for a deleted one.
        journal.after_commit(partial(self._note_session, journal.address))

    def _note_session(self, address: Address) -> None:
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
        self._let_go(session_key)
        self._ledger.eraser.wake()
        await self.retirement.ended(session_key)

    def _let_go(self, session_key: int) -> None:
        self._sessions.pop(session_key, None)
        self.secrets.forget(session_key)
        self.retirement.forget(session_key)

    async def check(self) -> None:
        """Catches up with what other replicas, and the `ledger` commands, have done."""
        self._ledger.eraser.wake()
        self._unchecked = self._unchecked or list(self._sessions)
        suspects = self._unchecked[-_UNPROMPTED_CHECKS:]
        del self._unchecked[-_UNPROMPTED_CHECKS:]
        if self._changed_elsewhere:
            suspects += (
                key for key, address in self._sessions.items() if address.topic in self._changed_elsewhere
            )
            self._changed_elsewhere.clear()
        for start in range(0, len(suspects), _UNPROMPTED_CHECKS):
            keys = suspects[start : start + _UNPROMPTED_CHECKS]
            existing = {key for (key,) in await self._ledger.read_listed("existing_sessions", keys)}
            for key in self._sessions.keys() & set(keys) - existing:
                self._let_go(key)
        for key, numbers in self.retirement.leftovers().items():
            try:
                await self._check_leftovers(key, numbers)
            except Damaged:
                # No later turn can use them.
                self.retirement.end_leftovers(key)

    async def _check_leftovers(self, key: int, numbers: set[int]) -> None:
        if await self._is_idle(key):
            self.retirement.end_leftovers(key)
            return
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
