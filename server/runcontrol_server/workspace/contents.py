"""Reads files in pieces, and packs the pieces that the ledger lacks into a blob."""

import errno
import hashlib
import os
import stat
import sys
from collections.abc import Callable, Set
from functools import cached_property
from uuid import uuid4

from runcontrol_server.contract.storage import PART, PutBlob
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import Edits, Entries, Entry, Place, alike
from runcontrol_server.workspace.scanning import Scan

_DIGEST = 32
_NOT_READ = b"?"
# What a path gives when a process that is still at work has put something else in its place.
_REPLACED = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO, errno.EISDIR


class Pack:
    """A blob that is sent as it grows. It is whole once it is closed."""

    def __init__(self, send: Callable[[PutBlob], None]) -> None:
        self._send = send
        self._id = uuid4().hex
        self._part = 0
        self._unsent = bytearray()

    def put(self, data: bytes) -> Place:
        place = Place(self._id, self._part * PART + len(self._unsent), len(data))
        self._unsent += data
        while len(self._unsent) >= PART:
            self._send_part()
        return place

    def close(self) -> None:
        if self._part or self._unsent:
            self._send_part()

    def _send_part(self) -> None:
        self._send(PutBlob(self._id, self._part, bytes(self._unsent[:PART])))
        del self._unsent[:PART]
        self._part += 1


class Pieces:
    """Stores each piece once, so a file that is moved, copied or added to costs only what is new in it."""

    def __init__(self, pack: Pack, stored: Entries) -> None:
        self._pack = pack
        self._stored = stored

    @cached_property
    def _places(self) -> dict[bytes, Place]:
        return {
            entry.content[number * _DIGEST : (number + 1) * _DIGEST]: place
            for entry in self._stored.values()
            for number, place in enumerate(entry.places)
        }

    def store(self, digest: bytes, piece: bytes) -> Place:
        if digest not in self._places:
            self._places[digest] = self._pack.put(piece)
        return self._places[digest]


def read_suspects(
    root: int, scan: Scan, pieces: Pieces | None = None, unread: Set[bytes] = frozenset()
) -> Edits:
    """How the folder differs from the entries that the scan knew. The `unread` files count as changed."""
    edits: Edits = dict.fromkeys(scan.missing())
    for path, status in sorted(scan.suspects.items()):
        if path in unread and stat.S_ISREG(status.st_mode):
            entry: Entry | None = Entry(status.st_mode, content=_NOT_READ)
        elif not (entry := read_entry(root, path, status.st_mode, pieces)):
            del scan.signatures[path], scan.suspects[path]
        if not alike(entry, scan.known.get(path)):
            edits[path] = entry
    return edits


def read_entry(
    root: int, path: bytes, mode: int, pieces: Pieces | None = None, most: int = sys.maxsize
) -> Entry | None:
    """`mode` is what a scan has found at the path. None if that is gone. Only `most` bytes are read."""
    if stat.S_ISDIR(mode):
        return Entry(mode)
    try:
        with disk.beside(root, path) as (folder, name):
            if stat.S_ISLNK(mode):
                return Entry(mode, content=os.readlink(name, dir_fd=folder))
            digests, places, size = [], [], 0
            with disk.reading(name, folder) as file:
                # A file that keeps growing is read only as far as it went.
                end = min(os.fstat(file.fileno()).st_size, most)
                while size < end and (piece := file.read(min(PART, end - size))):
                    size += len(piece)
                    digests.append(hashlib.sha256(piece).digest())
                    if pieces:
                        places.append(pieces.store(digests[-1], piece))
            return Entry(mode, size, b"".join(digests), tuple(places))
    except OSError as error:
        if error.errno in _REPLACED:
            return None
        raise
