"""Files of credentials, which are replaced while the server runs."""

import logging
import time
from collections.abc import Callable
from json import JSONDecodeError
from pathlib import Path
from typing import Generic, TypeVar

from runcontrol_server.contract.errors import StartupError

log = logging.getLogger("runcontrol.auth")

T = TypeVar("T")
_CHECK_SECONDS = 1.0


def _cause(error: ValueError | OSError) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not text in UTF-8"
    return f"it is not JSON: {error}" if isinstance(error, JSONDecodeError) else str(error)


class WatchedFiles(Generic[T]):
    """The result of `load`, which is called again when any of the files changes.

    `load` raises ValueError or OSError for a bad file. The text is logged, so it must hold no secret.
    """

    def __init__(self, load: Callable[[], T], *paths: Path) -> None:
        self._load = load
        self._paths = paths
        self._names = ", ".join(map(str, paths))
        self._checked = time.monotonic()
        self._version = self._stat()
        try:
            self._value = load()
        except (ValueError, OSError) as error:
            raise StartupError(f"Cannot use {self._names}: {_cause(error)}") from None

    def get(self) -> T:
        """The last good value."""
        if (now := time.monotonic()) > self._checked + _CHECK_SECONDS:
            self._checked = now
            if (version := self._stat()) != self._version:
                self._version = version
                try:
                    self._value = self._load()
                    log.info("Reloaded %s", self._names)
                except (ValueError, OSError) as error:
                    log.error("Cannot use %s, so the last good version holds: %s", self._names, _cause(error))
        return self._value

    def _stat(self) -> list[tuple[int, int, int]]:
        try:
            return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in map(Path.stat, self._paths)]
        except OSError:
            return []
