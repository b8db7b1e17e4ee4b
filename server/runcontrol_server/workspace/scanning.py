"""Finds the paths in a folder that may differ from a snapshot, without reading any file."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import Entries, present, repository_of

_ENCODING = sys.getfilesystemencoding()

Signatures = dict[bytes, int]


def signature(status: os.stat_result) -> int:
    """No program can set the time of the last change, so this differs after any that comes later."""
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode))


@dataclass
class Scan:
    """`known` is a snapshot's entries, and `trusted` the signatures at which the disk had just those."""

    known: Entries
    trusted: Signatures
    is_ignored: Callable[[str], bool]
    # The file system's time before the scan. It moves in ticks, so a later change can have this time too.
    began: int
    on_folder: Callable[[int, bytes], None] = lambda folder, prefix: None
    # Of every path that was found.
    signatures: Signatures = field(default_factory=dict)
    # The files and links that are not known to be as they were, and all the folders.
    suspects: dict[bytes, os.stat_result] = field(default_factory=dict)
    ignored: list[bytes] = field(default_factory=list)
    too_deep: bytes = b""

    def walk(self, folder: int, prefix: bytes = b"", depth: int = 1) -> None:
        self.on_folder(folder, prefix)
        trusted, signatures, inner = self.trusted.get, self.signatures, []
        with os.scandir(folder) as items:
            for item in items:
                path = prefix + item.name.encode(_ENCODING, "surrogateescape")
                try:
                    status = item.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if (signed := signature(status)) == trusted(path):
                    signatures[path] = signed
                elif self._counts(path, status.st_mode):
                    signatures[path], self.suspects[path] = signed, status
                    if stat.S_ISDIR(status.st_mode):
                        inner.append((item.name, path))
                elif not disk.is_special(status.st_mode):
                    self.ignored.append(path)
        for name, path in inner:
            if depth == disk.DEEPEST:
                self.too_deep = path
                continue
            # A process that is still at work may have removed it, or put something else in its place.
            with suppress(FileNotFoundError, NotADirectoryError), disk.folder(name, folder) as opened:
                self.walk(opened, path + b"/", depth + 1)

    def look_at(self, root: int, paths: set[bytes]) -> bool:
        """In place of `walk`, when only these files have been touched. False if it takes a walk after all."""
        try:
            found = {path: disk.status_at(root, path) for path in paths}
        except OSError:
            return False
        # A write through one hard link changes the others too.
        if any(status and (status.st_nlink > 1 or stat.S_ISDIR(status.st_mode)) for status in found.values()):
            return False
        trusted = self.trusted.get
        self.signatures = {
            path: trusted(path, 0) for path, entry in self.known.items() if entry.mode and path not in paths
        }
        for path, status in found.items():
            if status and self._counts(path, status.st_mode):
                self.signatures[path], self.suspects[path] = signature(status), status
        return True

    def _counts(self, path: bytes, mode: int) -> bool:
        if disk.is_special(mode):
            return False
        # As in git, a pattern does not reach what is tracked already. In .git it could match a branch.
        if present(self.known.get(path)) or repository_of(path):
            return True
        return not self.is_ignored(os.fsdecode(path) + ("/" if stat.S_ISDIR(mode) else ""))

    def missing(self) -> list[bytes]:
        return [path for path in self.known.keys() - self.signatures.keys() if self.known[path].mode]

    def trustworthy(self) -> Signatures:
        """The signatures that a later scan may go by, once the suspects have been read."""
        signatures = dict(self.signatures)
        for path, status in self.suspects.items():
            if status.st_ctime_ns >= self.began or stat.S_ISDIR(status.st_mode):
                del signatures[path]
        return signatures
