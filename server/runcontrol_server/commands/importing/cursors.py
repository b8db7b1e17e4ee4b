"""How far a session has been imported. Each imported run has a receipt that says so, stored in its commit."""

import msgspec

from runcontrol_server.ledger.ledger import Ledger, StoredSession


class Cursor(msgspec.Struct, array_like=True):
    # 0 is the session's creation.
    run: int = 0
    event_count: int = 0
    last_event_id: str = ""
    # When the latest of the imported artifacts was saved, in nanoseconds.
    artifacts_time: int = 0

    def receipt(self) -> tuple[str, bytes]:
        return _name(self.run), msgspec.msgpack.encode(self)


def _name(run: int) -> str:
    return f"import-adk:{run}"


async def cursor_at(ledger: Ledger, key: int, run: int) -> Cursor | None:
    """None unless that run was imported."""
    data = await ledger.receipt(key, _name(run))
    return None if data is None else msgspec.msgpack.decode(data, type=Cursor)


async def last_cursor(ledger: Ledger, found: StoredSession) -> Cursor | None:
    """The imported runs come before all others."""
    key, low, high = found.address.key, 0, found.summary.run_count
    last = await cursor_at(ledger, key, high)
    while low < high and not (last and last.run == high):
        middle = (low + high) // 2
        if cursor := await cursor_at(ledger, key, middle):
            last, low = cursor, middle + 1
        else:
            high = middle
    return last
