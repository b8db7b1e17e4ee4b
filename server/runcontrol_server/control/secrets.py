"""The agents' secrets. They outlast any worker, and never leave the server's memory for the ledger."""

from collections import OrderedDict

from runcontrol_server.contract import limits
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules.change import is_users
from runcontrol_server.stored.v1 import stored_pb2 as stored

_MOST_BYTES = 64 * limits.MIB
_ENTRY_OVERHEAD = 500

# A session's key and a run's number, or a user's scope.
_Holder = tuple[int, int] | str


def _size(values: dict[str, str]) -> int:
    return _ENTRY_OVERHEAD + sum(map(len, (*values, *values.values())))


class SecretStore:
    """Each run has its own copy of the session's, so a rewind needs no work. The least used go first."""

    def __init__(self) -> None:
        self._held: OrderedDict[_Holder, dict[str, str]] = OrderedDict()
        self._size = 0

    def inherit(self, address: Address, record: stored.RunRecord) -> None:
        """Call it even for a run that never reaches a worker, since the next one inherits from that."""
        # A run that goes on after a crash keeps what it has set so far.
        if (address.key, record.number) not in self._held:
            self._put((address.key, record.number), self._held.get((address.key, record.previous), {}))

    def of_run(self, address: Address, run_number: int) -> dict[str, str]:
        users = self._held.get(address.scopes[1], {})
        self._put(address.scopes[1], users)
        return self._held.get((address.key, run_number), {}) | users

    def set(self, address: Address, run_number: int, name: str, value: str) -> None:
        holder = address.scopes[1] if is_users(address.user_id, name) else (address.key, run_number)
        self._put(holder, {**self._held.get(holder, {}), name: value})

    def forget(self, session_key: int) -> None:
        for holder in [holder for holder in self._held if holder[0] == session_key]:
            self._put(holder, {})

    def _put(self, holder: _Holder, values: dict[str, str]) -> None:
        if earlier := self._held.pop(holder, None):
            self._size -= _size(earlier)
        if values:
            self._held[holder] = values
            self._size += _size(values)
        while self._size > _MOST_BYTES:
            self._size -= _size(self._held.popitem(last=False)[1])
