"""Changes a folder on disk. Each file is written elsewhere and then moved in, so none is ever half there.

The exception is a file that a process is writing to, since that would go on with the one that was replaced.
"""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Awaitable, Callable

from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import Change, Entry, Place, is_folder, parents, present
from runcontrol_server.workspace.home import Held
from runcontrol_server.workspace.merging import name_beside
from runcontrol_server.workspace.scanning import Scan, signature

_SCRATCH = "scratch"
_BYTECODE = b"__pycache__"
# These hold only what a tool has derived from the files around them, so nobody misses them.
_DERIVED = _BYTECODE, b".mypy_cache", b".pytest_cache", b".ruff_cache"


class Restoration:
    """`home` is the folder around the workspace, and `scan` what was found in the workspace."""

    def __init__(
        self, home: int, root: int, scan: Scan, held: Held, read: Callable[[Place], Awaitable[bytes]]
    ) -> None:
        self._home = home
        self._root = root
        self._scan = scan
        self._held = held
        self._read = read
        # The paths that have changed since the scan, and the folders that hold something that is left alone.
        self.skipped: set[bytes] = set()

    async def make(self, changes: list[Change], renames: dict[bytes, bytes]) -> None:
        """`changes` is sorted. `renames` has the old path of each new one that is on disk already."""
        for new, old in renames.items():
            with disk.beside(self._root, old, to_change=True) as (folder, name):
                os.rename(name, new.rpartition(b"/")[2], src_dir_fd=folder, dst_dir_fd=folder)
        for path, before, after in reversed(changes):
            if before and path.endswith(b".py"):
                # Python tells whether its bytecode is stale only by the size, and the time in whole seconds.
                with disk.beside(self._root, path, to_change=True) as (folder, name):
                    self._remove_cache(path.removesuffix(name), _BYTECODE, folder)
            if before and (not present(after) or is_folder(before) != is_folder(after)):
                self._remove(path, before)
        wanted = [(path, after) for path, _, after in changes if after and after.mode and path not in renames]
        # Folders come first, and then files in the order in which their blobs have them.
        for path, entry in sorted(wanted, key=lambda pair: _order(pair[1])):
            if not is_folder(entry):
                await self._write_scratch(entry)
            self._put(path, entry)

    def _remove_cache(self, prefix: bytes, name: bytes, folder: int) -> None:
        """One that the operator does not have ignored is in the snapshots, like any folder."""
        if prefix + name not in self._scan.signatures:
            disk.remove(name, folder)

    def _remove(self, path: bytes, entry: Entry) -> None:
        with disk.beside(self._root, path, to_change=True) as (folder, name):
            if not (status := disk.status(name, folder)):
                return
            if not (is_folder(entry) and stat.S_ISDIR(status.st_mode)):
                if self._may_replace(path, status):
                    os.unlink(name, dir_fd=folder)
            elif path.count(b"/") + 1 == disk.DEEPEST:
                disk.remove(name, folder)
            else:
                self._remove_folder(path, name, folder)

    def _remove_folder(self, path: bytes, name: bytes, parent: int) -> None:
        with disk.folder(name, parent, to_change=True) as folder:
            for cache in _DERIVED:
                self._remove_cache(path + b"/", cache, folder)
            for inner in os.listdir(folder):
                if (status := disk.status(inner, folder)) and disk.is_special(status.st_mode):
                    os.unlink(inner, dir_fd=folder)
        try:
            os.rmdir(name, dir_fd=parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            self.skipped.add(path)

    async def _write_scratch(self, entry: Entry) -> None:
        if stat.S_ISLNK(entry.mode):
            disk.remove(_SCRATCH, self._home)
            os.symlink(entry.content, _SCRATCH, dir_fd=self._home)
            return
        with disk.creating(_SCRATCH, self._home) as file:
            for place in entry.places:
                file.write(await self._read(place))
            file.flush()
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))

    def _put(self, path: bytes, entry: Entry) -> None:
        with disk.beside(self._root, path, to_change=True) as (folder, name):
            status = disk.status(name, folder)
            if status and stat.S_ISDIR(status.st_mode) != is_folder(entry):
                # What is in the way was never stored, as a folder of dependencies is not.
                aside = name_beside(name, secrets.randbits(32))
                os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
                self.skipped.discard(path)
                status = None
            if is_folder(entry):
                if not status:
                    os.mkdir(name, stat.S_IRWXU, dir_fd=folder)
                disk.set_folder_mode(name, folder, entry.mode)
            elif status and stat.S_ISREG(entry.mode) and self._is_held(path, status):
                # A busy log has always grown since the scan.
                if self._held[path].is_write_only or self._may_replace(path, status):
                    self._overwrite(name, folder, entry)
            elif not status or self._may_replace(path, status):
                os.rename(_SCRATCH, name, src_dir_fd=self._home, dst_dir_fd=folder)

    def _overwrite(self, name: bytes, folder: int, entry: Entry) -> None:
        with disk.reading(_SCRATCH, self._home) as new, disk.overwriting(name, folder) as file:
            shutil.copyfileobj(new, file)
            file.truncate()
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
        disk.remove(_SCRATCH, self._home)

    def _is_held(self, path: bytes, status: os.stat_result) -> bool:
        """A file that has another name, maybe outside the folder, is never written to."""
        hold = self._held.get(path)
        is_writable = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWUSR
        return bool(hold and hold.inode == status.st_ino and status.st_nlink == 1 and is_writable)

    def _may_replace(self, path: bytes, status: os.stat_result) -> bool:
        scanned = self._scan.signatures.get(path)
        # The signature also changes when another hard link to the file is removed.
        is_as_scanned = scanned is not None and (
            scanned == signature(status) or status.st_mtime_ns < self._scan.began
        )
        if not (is_as_scanned or disk.is_special(status.st_mode)):
            self.skipped.add(path)
        return path not in self.skipped


def lasting_folders(scan: Scan) -> set[bytes]:
    """Those that no restoration can remove, since they hold something that is left alone."""
    lasting = (path for path in scan.ignored if path.rpartition(b"/")[2] not in _DERIVED)
    return {parent for path in lasting for parent in parents(path)}


def _order(entry: Entry) -> tuple[str, int]:
    return (entry.places[0].blob_id, entry.places[0].offset) if entry.places else ("", 0)
