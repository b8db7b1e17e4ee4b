"""The folder around a workspace, where a disk keeps what it knows of it.

files    the workspace
memo     the snapshot that the workspace last was, and the signatures of its files
writing  what a restore is about to put there. It stays if that is cut off
visit    names the attempt that is at work there. Its time is when that was last known to be alive
ledger   names the ledger whose session this is
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from runcontrol_server.system.processes import Process
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import Entry
from runcontrol_server.workspace.scanning import Signatures, signature
from runcontrol_server.workspace.snapshots import Snapshot

FILES, LEDGER = "files", "ledger"
_MEMO, _WRITING, _VISIT, _DRAFT, _CLOCK, _COPY = "memo", "writing", "visit", "draft", "clock", "copy"

T = TypeVar("T")
Intents = dict[bytes, list[Entry | None]]


class Hold(NamedTuple):
    """Leftover processes have a file open for writing."""

    inode: int
    # Children inherit the file, and some of them end at once.
    processes: frozenset[Process]
    # A log is only written to. A database is read too, and what is put into it may be a person's.
    is_write_only: bool


Held = dict[bytes, Hold]


class Memo(Struct, array_like=True):
    snapshot: Snapshot = msgspec.field(default_factory=Snapshot)
    signatures: Signatures = {}
    held: Held = {}


class Home:
    # A session mostly returns to its worker. This is the last memo that was used, by its file's signature.
    _latest: ClassVar[dict[int, Memo]] = {}

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    @contextmanager
    def opened(cls, path: str) -> Iterator["Home"]:
        os.makedirs(path, stat.S_IRWXU, exist_ok=True)
        with disk.folder(path, None, to_change=True) as descriptor:
            yield cls(descriptor)

    def now(self) -> int:
        """By the file system's clock, which on a shared volume is another machine's."""
        with disk.creating(f"{_CLOCK}{os.getpid()}", self.descriptor) as file:
            os.unlink(f"{_CLOCK}{os.getpid()}", dir_fd=self.descriptor)
            return os.fstat(file.fileno()).st_mtime_ns

    def files_path(self) -> str:
        """As the kernel shows it in /proc."""
        return f"{os.readlink(f'/proc/self/fd/{self.descriptor}')}/{FILES}"

    def has_files(self) -> bool:
        status = disk.status(FILES, self.descriptor)
        return bool(status and stat.S_ISDIR(status.st_mode))

    @contextmanager
    def new_files(self, template: str) -> Iterator[int]:
        """A copy of the template, which becomes the workspace after the block."""
        for name in FILES, _COPY, _WRITING, _VISIT:
            disk.remove(name, self.descriptor)
        if template:
            copy = f"/proc/self/fd/{self.descriptor}/{_COPY}"
            shutil.copytree(template, copy, symlinks=True, ignore=_special_files)
            os.chmod(copy, 0o755)
        else:
            os.mkdir(_COPY, dir_fd=self.descriptor)
        with disk.folder(_COPY, self.descriptor) as root:
            yield root
        os.rename(_COPY, FILES, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def memo(self) -> Memo:
        key = self._memo_key()
        if key not in self._latest:
            self._remember(key, self._load(_MEMO, Memo) or Memo())
        return self._latest[key]

    def store_memo(self, memo: Memo) -> None:
        self._store(_MEMO, memo)
        self._remember(self._memo_key(), memo)

    def _memo_key(self) -> int:
        status = disk.status(_MEMO, self.descriptor)
        return signature(status) if status else 0

    def _remember(self, key: int, memo: Memo) -> None:
        self._latest.clear()
        self._latest[key] = memo

    def intents(self) -> Intents:
        return self._load(_WRITING, Intents) or {}

    def store_intents(self, intents: Intents) -> None:
        self._store(_WRITING, intents)

    def store_ledger(self, name: str) -> None:
        if self.ledger() != name:
            self._store(LEDGER, name)

    def ledger(self) -> str:
        return self._load(LEDGER, str) or ""

    def visit(self) -> tuple[str, int]:
        """The attempt that has not taken its files, if there is one, and when it was last alive."""
        status = disk.status(_VISIT, self.descriptor)
        return (self._load(_VISIT, str) or "", status.st_mtime_ns) if status else ("", 0)

    def begin_visit(self, name: str) -> None:
        self._store(_VISIT, name)

    def prolong_visit(self, seconds: float = 0) -> None:
        until = time.time_ns() + int(seconds * 1e9)
        with suppress(FileNotFoundError):
            os.utime(_VISIT, ns=(until, until), dir_fd=self.descriptor, follow_symlinks=False)

    def clear(self) -> None:
        """For when the workspace is as the memo says."""
        for name in _WRITING, _VISIT:
            disk.remove(name, self.descriptor)

    def empty(self) -> None:
        """The name of the ledger stays, so that a removal that is cut off is taken up again."""
        for name in set(os.listdir(self.descriptor)) - {LEDGER}:
            disk.remove(name, self.descriptor)

    def _load(self, name: str, kind: type[T]) -> T | None:
        """A power cut can leave the file empty. Without it, all that differs is kept as a person's."""
        with suppress(FileNotFoundError, msgspec.DecodeError), disk.reading(name, self.descriptor) as file:
            return msgspec.msgpack.decode(file.read(), type=kind)
        return None

    def _store(self, name: str, value: object) -> None:
        with disk.creating(_DRAFT, self.descriptor) as file:
            file.write(msgspec.msgpack.encode(value))
        os.rename(_DRAFT, name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)


def _special_files(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if disk.is_special(os.lstat(os.path.join(folder, name)).st_mode)]
