"""Asks the kernel whether anything in a folder has changed, which spares most steps their scan."""

import ctypes
import os
from contextlib import suppress

_libc = ctypes.PyDLL(None)
# All of inotify's events but those of reading: IN_ACCESS, IN_CLOSE_NOWRITE and IN_OPEN.
_CHANGES = 0xFFF & ~0x31


class Watch:
    """Where the kernel has no watch to spare, it always says that something may have changed."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_whole = self._descriptor >= 0

    def add(self, folder: int) -> None:
        """Call it before the folder is listed. It does not reach the folders inside."""
        if self._is_whole:
            path = b"/proc/self/fd/%d" % folder
            self._is_whole = _libc.inotify_add_watch(self._descriptor, path, _CHANGES) >= 0

    def take_news(self) -> bool:
        """Whether anything may have changed since the last call."""
        has_news = not self._is_whole
        with suppress(BlockingIOError):
            while self._is_whole and os.read(self._descriptor, 1 << 16):
                has_news = True
        return has_news

    def close(self) -> None:
        """It takes the kernel some milliseconds."""
        self._is_whole = False
        if self._descriptor >= 0:
            os.close(self._descriptor)
