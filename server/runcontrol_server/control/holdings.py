"""What this server holds of sessions outside the ledger, kept in step with their rewinds and deletions."""

from runcontrol_server.control.secrets import SecretStore
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.supervisor.retiring import Retirement

_MOST_SESSIONS = 20_000
# A session can be pruned without any notice, so each check also asks about this many more, in rotation.
_UNPROMPTED_CHECKS = 20


class Holdings:
    def __init__(self, ledger: Ledger, retirement: Retirement) -> None:
        self.secrets = SecretStore()
        self.retirement = retirement
        self._ledger = ledger
        # The sessions that have run here: each one's topic, by its key.
        self._sessions: dict[int, str] = {}
        self._changed_elsewhere: set[str] = set()
        self._unchecked: list[int] = []

    def note_run(self, address: Address) -> None:
        self._sessions.pop(address.key, None)
        self._sessions[address.key] = address.topic
        if len(self._sessions) > _MOST_SESSIONS:
            del self._sessions[next(iter(self._sessions))]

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
            suspects += (key for key, topic in self._sessions.items() if topic in self._changed_elsewhere)
            self._changed_elsewhere.clear()
        for key in suspects:
            if key in self._sessions and not await self._ledger.read("session_exists", key):
                await self.forget(key)
        for key, numbers in self.retirement.leftovers().items():
            records = {number: await self._ledger.run(key, number) for number in numbers}
            if gone := {number for number, record in records.items() if not record or record.run.rewound}:
                self.retirement.end_leftovers(key, gone)
