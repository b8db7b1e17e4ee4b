"""Decides what a folder is to hold, when both runs and persons have changed it. It does no I/O."""

import stat
import zlib

from runcontrol_server.workspace.entries import (
    LEFTOVER,
    Change,
    Edits,
    Entries,
    Entry,
    alike,
    is_folder,
    is_persons,
    parents,
    present,
    repository_of,
    same,
)

# `git status` rewrites this file, so a change of it alone is not taken for a person's work.
_GIT_INDEX = b"/index"


def name_beside(path: bytes, mark: int) -> bytes:
    folder, slash, name = path.rpartition(b"/")
    return folder + slash + name[:200] + b".kept-%08x" % (mark & 0xFFFFFFFF)


class Merge:
    """It begins with the ledger's latest snapshot."""

    def __init__(self, stored: Entries) -> None:
        self.entries = dict(stored)
        # The paths that a move has left to a person, each with what it would have put there.
        self.kept: Edits = {}
        self._folders: Entries = {}

    def set(self, path: bytes, entry: Entry | None) -> None:
        if (earlier := self.entries.pop(path, None)) and is_folder(earlier):
            self._folders[path] = earlier
        if entry:
            self.entries[path] = entry

    def add_outside_change(self, path: bytes, earlier: Entry | None, entry: Entry) -> None:
        """The disk had `earlier`, which is behind the ledger if another replica has had the session since."""
        stored = self.entries.get(path)
        if alike(stored, entry):
            return
        if alike(stored, earlier) or not (stored and stored.mode):
            self.set(path, entry)
        elif not entry.mode or entry.stamp == LEFTOVER or (is_folder(stored) and is_folder(entry)):
            return
        elif is_folder(entry):
            self._put_beside(path, stored)
            self.set(path, entry)
        else:
            self._put_beside(path, entry)

    def _put_beside(self, path: bytes, entry: Entry) -> None:
        self.set(name_beside(path, entry.stamp or zlib.crc32(entry.content)), entry)

    def move(self, changes: list[Change], source: Entries) -> None:
        """Makes each of the changes, unless its path is no longer as `source` has it."""
        repositories = {repository_of(change.path) for change in changes} - {b""}
        # Half of a rewind would leave a person's commits without their objects.
        worked_in = {git for git in repositories if self._has_changed(git, source)}
        for path, before, after in changes:
            now, git = self.entries.get(path), repository_of(path)
            if git not in worked_in and (git or same(now, before) or (now and now.stamp == LEFTOVER)):
                self.set(path, after)
                self.kept.pop(path, None)
            elif not alike(now, after):
                self.kept[path] = after

    def _has_changed(self, git: bytes, source: Entries) -> bool:
        return any(
            not alike(self.entries.get(path), source.get(path))
            for path in self.entries.keys() | source.keys()
            if (path == git or path.startswith(git + b"/")) and path != git + _GIT_INDEX
        )

    def mend(self) -> None:
        """Sees to it that every path is in a folder."""
        entries = self.entries
        holders = {path.rpartition(b"/")[0] for path, entry in entries.items() if entry.mode} - {b""}
        wanting = {
            path for held in holders for path in (held, *parents(held)) if not is_folder(entries.get(path))
        }
        for path in sorted(wanting):
            if not all(is_folder(entries.get(parent)) for parent in parents(path)):
                continue
            if in_the_way := present(entries.get(path)):
                inside = [inner for inner in entries if inner.startswith(path + b"/") and entries[inner].mode]
                if not any(is_persons(entries[inner]) for inner in inside):
                    self.kept.update({inner: entries.pop(inner) for inner in inside})
                    continue
                if is_persons(in_the_way):
                    self._put_beside(path, in_the_way)
            if path in self._folders:
                self.kept[path] = in_the_way
            entries[path] = self._folders.get(path) or Entry(stat.S_IFDIR | 0o755)
