"""One run's way to its worker's link. It can keep reports back, so that they are stored together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runcontrol_server.agent.host import OpenMessage
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Emit, Report
from runcontrol_server.worker.link import Entry, Link

# Past this many bytes a group is sent in parts, since the server has to hold all that it stores together.
_LARGEST_GROUP = 4 * limits.MIB


class Outbox:
    def __init__(self, link: Link, ticket: int) -> None:
        self._link = link
        self._ticket = ticket
        self._lock = threading.RLock()
        self._groups = 0
        self._held: list[Entry] = []
        self._size = 0
        self._is_urgent = False

    def put(self, item: Report | OpenMessage, text: str, size: int, now: bool) -> None:
        if not self._groups:
            self._link.put(self._ticket, item, text, size, now)
            return
        with self._lock:
            self._held.append((self._ticket, item, text))
            self._size += size
            self._is_urgent |= now
            # Somebody waits for the server to act on any other urgent report.
            is_awaited = now and not isinstance(item, Emit | OpenMessage)
            if is_awaited or self._size > _LARGEST_GROUP or not self._groups:
                self._send()

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._lock:
            self._groups += 1
        try:
            yield
        finally:
            with self._lock:
                try:
                    if self._groups == 1:
                        self._send()
                finally:
                    self._groups -= 1

    def _send(self) -> None:
        held, size, self._held, self._size = self._held, self._size, [], 0
        now, self._is_urgent = self._is_urgent, False
        if held:
            self._link.put_together(held, size, now)
