"""Asks the kernel what has changed in a folder, which spares most steps their scan."""

import ctypes
import os
import struct
from contextlib import suppress

_libc = ctypes.PyDLL(None)
# All of inotify's events but those of reading: IN_ACCESS, IN_CLOSE_NOWRITE and IN_OPEN.
_CHANGES = 0xFFF & ~0x31
_IS_FOLDER = 0x40000000
# The watch, the mask, a cookie, and the length of the name that follows.
_EVENT = struct.Struct("iIII")


class Watch:
    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        # The kernel may have no watch to spare.
        self._is_whole = self._descriptor >= 0
        self._prefixes: dict[int, bytes] = {}

    def add(self, folder: int, prefix: bytes) -> None:
        """Call it before the folder is listed. It does not reach the folders inside."""
        if self._is_whole:
            watch = _libc.inotify_add_watch(self._descriptor, b"/proc/self/fd/%d" % folder, _CHANGES)
            self._prefixes[watch], self._is_whole = prefix, watch >= 0

    def take_news(self) -> set[bytes] | None:
        """The files that have been touched since the last call. None means that anything may have been."""
        paths, is_all = set(), self._is_whole
        with suppress(BlockingIOError):
            while self._is_whole and (events := os.read(self._descriptor, 1 << 16)):
                offset = 0
                while offset < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    # An event with no name is about a watched folder itself, or tells of lost events.
                    if length and not mask & _IS_FOLDER:
                        paths.add(self._prefixes[watch] + events[offset - length : offset].rstrip(b"\0"))
                    else:
                        is_all = False
        return paths if is_all else None

    def close(self) -> None:
        """It takes the kernel some milliseconds."""
        self._is_whole = False
        if self._descriptor >= 0:
            os.close(self._descriptor)
