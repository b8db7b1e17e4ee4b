"""Reaches files by descriptors and one name at a time, so that no link is ever followed."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO
from uuid import uuid4

# No scan goes deeper, since each level takes a descriptor and a frame of the stack.
DEEPEST = 200

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TO_LIST = stat.S_IRUSR | stat.S_IXUSR

Name = str | bytes


@contextmanager
def _opened(name: Name, parent: int | None, flags: int, rights: int) -> Iterator[int]:
    """An owner who lacks `rights` has them for as long as the block lasts."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(name, flags, dir_fd=parent)
            stack.callback(os.close, descriptor)
            mode = os.fstat(descriptor).st_mode
            if flags & os.O_DIRECTORY and mode & rights != rights:
                os.fchmod(descriptor, stat.S_IMODE(mode) | rights)
                stack.callback(os.fchmod, descriptor, stat.S_IMODE(mode))
        except PermissionError:
            handle = os.open(name, flags | os.O_PATH, dir_fd=parent)
            stack.callback(os.close, handle)
            mode, path = stat.S_IMODE(os.fstat(handle).st_mode), f"/proc/self/fd/{handle}"
            os.chmod(path, mode | rights)
            stack.callback(os.chmod, path, mode)
            descriptor = os.open(path, flags & ~os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
        yield descriptor


@contextmanager
def folder(name: Name, parent: int | None, to_change: bool = False) -> Iterator[int]:
    with _opened(name, parent, _READ | os.O_DIRECTORY, stat.S_IRWXU if to_change else _TO_LIST) as opened:
        yield opened


@contextmanager
def beside(root: int, path: bytes, to_change: bool = False) -> Iterator[tuple[int, bytes]]:
    """The folder that holds `path`, and the name that it has there."""
    *folders, name = path.split(b"/")
    with ExitStack() as stack:
        for depth, part in enumerate(folders, 1):
            root = stack.enter_context(folder(part, root, to_change and depth == len(folders)))
        yield root, name


@contextmanager
def reading(name: Name, parent: int) -> Iterator[BinaryIO]:
    with _opened(name, parent, _READ, stat.S_IRUSR) as opened, open(opened, "rb", closefd=False) as file:
        yield file


def overwriting(name: Name, parent: int) -> BinaryIO:
    return open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "wb")


def creating(name: Name, parent: int) -> BinaryIO:
    """A new file, in the place of any that had the name."""
    remove(name, parent)
    return open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb")


def status(name: Name, parent: int | None) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=parent, follow_symlinks=False)
    except FileNotFoundError:
        return None


def status_at(root: int, path: bytes) -> os.stat_result | None:
    with beside(root, path) as (parent, name):
        return status(name, parent)


def is_special(mode: int) -> bool:
    """A socket, a FIFO or a device. It has no content, and no snapshot has it."""
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))


def set_folder_mode(name: Name, parent: int, mode: int) -> None:
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode))
    finally:
        os.close(handle)


def remove(name: Name, parent: int | None) -> None:
    """Removes whatever has the name. The folders in it are moved up as it goes, so any depth will do."""
    with suppress(FileNotFoundError):
        if _unlink_unless_folder(name, parent):
            return
        with folder(name, parent, to_change=True) as top:
            while names := os.listdir(top):
                for inner in names:
                    if not _unlink_unless_folder(inner, top):
                        _dissolve(inner, top)
        os.rmdir(name, dir_fd=parent)


def _unlink_unless_folder(name: Name, parent: int | None) -> bool:
    try:
        os.unlink(name, dir_fd=parent)
    except IsADirectoryError:
        return False
    return True


def _dissolve(name: str, top: int) -> None:
    with folder(name, top, to_change=True) as opened:
        for inner in os.listdir(opened):
            if not _unlink_unless_folder(inner, opened):
                set_folder_mode(inner, opened, stat.S_IRWXU)
                os.rename(inner, uuid4().hex, src_dir_fd=opened, dst_dir_fd=top)
    os.rmdir(name, dir_fd=top)
