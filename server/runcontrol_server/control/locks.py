"""The lock that makes a session's commands take turns."""

import asyncio
from collections.abc import Callable


class SessionLock(asyncio.Lock):
    """It also counts the commands and runs that need the session, which leaves memory after the last."""

    def __init__(self, on_unneeded: Callable[[], object]) -> None:
        super().__init__()
        self._on_unneeded = on_unneeded
        self._users = 0

    def add_user(self) -> None:
        self._users += 1

    def remove_user(self) -> None:
        self._users -= 1
        if not self._users:
            self._on_unneeded()
