"""Brings a session's folder and the ledger in step, and takes snapshots of what a run does there.

Any of it can be cut off. So the memo changes only once the ledger has what it tells of, and nothing that the
ledger lacks is overwritten unless a run wrote it.
"""

import os
import random
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from msgspec.structs import replace
from pathspec import GitIgnoreSpec

from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import FolderRules
from runcontrol_server.contract.storage import PutBlob
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.processes import Process
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.contents import Pack, Pieces, read_entry
from runcontrol_server.workspace.entries import (
    LEFTOVER,
    Change,
    Edits,
    Entries,
    Entry,
    alike,
    differences,
    edited,
    is_folder,
    is_persons,
    parents,
    present,
    shown,
)
from runcontrol_server.workspace.home import FILES, Home, Intents, Memo
from runcontrol_server.workspace.merging import Merge
from runcontrol_server.workspace.restoring import Restoration
from runcontrol_server.workspace.scanning import Scan, Signatures
from runcontrol_server.workspace.snapshots import Reader, Snapshot

_NOT_READ = b"?"


class OverLimit(Exception):
    """Its message is for the run's caller."""


@cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    return GitIgnoreSpec.from_lines(patterns).match_file


class Folder:
    """Call `plan`, then `settle`, then `take` any number of times. `remember` ends each of the last two."""

    def __init__(
        self, home: Home, rules: FolderRules, reader: Reader, send: Callable[[PutBlob], None]
    ) -> None:
        self.snapshot = Snapshot()
        # What persons and leftover processes have changed since this disk was last in step.
        self.outside: Entries = {}
        # What the moves change, and the paths at which they leave a person's change as it is.
        self.moved: list[Change] = []
        self.kept: list[Change] = []
        self.on_folder: Callable[[int], None] = lambda folder: None
        self._home = home
        self._rules = rules
        self._reader = reader
        self._send = send
        self._memo = Memo()
        self._signatures: Signatures = {}
        self._scan = self._new_scan({}, {})
        self._found: Entries = {}
        self._wanted: Entries = {}

    @contextmanager
    def root(self) -> Iterator[int]:
        """A run may have removed its folder, or put a link in its place."""
        if not self._home.has_files():
            disk.remove(FILES, self._home.descriptor)
            os.mkdir(FILES, dir_fd=self._home.descriptor)
        with disk.folder(FILES, self._home.descriptor, to_change=True) as root:
            yield root

    def _new_scan(self, known: Entries, trusted: Signatures) -> Scan:
        return Scan(known, trusted, _matcher(tuple(self._rules.ignore)), self._home.now(), self.on_folder)

    def fill_if_absent(self) -> None:
        """Even a session that has a snapshot begins with the template, for the dependencies that it has."""
        if self._home.has_files():
            return
        with self._home.new_files(self._rules.template) as root:
            scan = self._new_scan({}, {})
            scan.walk(root)
            self._check_limits(scan)
            entries = edited({}, self._read_suspects(root, scan, None))
            self._home.store_memo(Memo(Snapshot(pages=[entries]), scan.trustworthy()))

    # Deciding

    async def plan(self, workspace: stored.Workspace, visit: str = "", look: bool = True) -> None:
        """`visit` names an attempt whose writes are to be kept. Without `look`, the disk is left out."""
        if look:
            self._memo = self._home.memo()
            if self._memo.snapshot.root:
                self._reader.remember(self._memo.snapshot)
        self.snapshot = await self._reader.load(workspace.snapshot)
        merge = Merge(self.snapshot.entries)
        if look:
            self._look(merge, visit, is_rewind=workspace.rewinding)
        if self.outside:
            merge.mend()
            merge.kept.clear()
        before = dict(merge.entries)
        for move in workspace.moves:
            source, target = await self._reader.load(move.source), await self._reader.load(move.target)
            merge.move(source.changes_to(target), source.entries)
        if workspace.moves:
            merge.mend()
            self.moved = _visible(differences(before, merge.entries))
            self.kept = _visible(
                Change(path, merge.entries.get(path), new) for path, new in merge.kept.items()
            )
        self._wanted = merge.entries

    def _look(self, merge: Merge, visit: str, is_rewind: bool) -> None:
        known, intents = self._memo.snapshot.entries, self._home.intents()
        last_visit, alive_until = self._home.visit()
        # With no snapshot yet, or right after a run, it is the disk that is ahead.
        disk_leads = not self.snapshot.root or bool(visit and visit == last_visit)
        edits: Edits = {}
        with self.root() as root:
            scan = self._scan = self._new_scan(known, self._memo.signatures)
            scan.walk(root)
            began = os.fstat(root)
            suspects = [*scan.suspects, *scan.missing()]
            of_run = {
                path for path in suspects if alive_until and self._changed_at(path, began) <= alive_until
            }
            # What an abandoned run wrote is about to go, so it is not read, and may be over any limit.
            doomed = set() if disk_leads else of_run
            self._check_limits(scan, doomed)
            edits = self._read_suspects(root, scan, None, doomed)
        for path, entry in edits.items():
            if path not in of_run and not _was_intended(intents, path, known.get(path), entry):
                stamp = LEFTOVER if self._is_leftovers(path, is_rewind) else random.getrandbits(62) + 1
                self.outside[path] = replace(entry or Entry(0), stamp=stamp)
        self._found = edited(known, edits)
        if disk_leads:
            for path, _, entry in _visible(differences(merge.entries, self._found)):
                merge.set(path, entry and replace(entry, places=(), stamp=0))
        for path, entry in self.outside.items():
            if disk_leads:
                merge.set(path, entry)
            else:
                merge.add_outside_change(path, known.get(path), entry)

    def _changed_at(self, path: bytes, root: os.stat_result) -> int:
        """A folder's time tells when a file left it, and when it was moved in with older files."""
        scan = self._scan
        around = [scan.suspects[parent] for parent in parents(path) if parent in scan.suspects]
        if path not in scan.suspects:
            return (around[0] if around else root).st_ctime_ns
        new = (scan.suspects[parent] for parent in parents(path) if not is_folder(scan.known.get(parent)))
        return max(status.st_ctime_ns for status in (scan.suspects[path], *new))

    def _is_leftovers(self, path: bytes, is_rewind: bool) -> bool:
        """Whether a process that holds the file has added to it. A rewind has just ended such processes."""
        status, earlier = self._scan.suspects.get(path), self._scan.known.get(path)
        if not (status and earlier and path in self._memo.held):
            return False
        inode, process = self._memo.held[path]
        return status.st_ino == inode and status.st_size >= earlier.size and (is_rewind or process.exists())

    def _read_suspects(
        self, root: int, scan: Scan, pieces: Pieces | None, unread: set[bytes] | None = None
    ) -> Edits:
        edits: Edits = dict.fromkeys(scan.missing())
        for path, status in sorted(scan.suspects.items()):
            if unread and path in unread and stat.S_ISREG(status.st_mode):
                edits[path] = Entry(status.st_mode, content=_NOT_READ)
            elif not alike(entry := read_entry(root, path, status.st_mode, pieces), scan.known.get(path)):
                edits[path] = entry
            if edits.get(path, True) is None:
                del scan.signatures[path], scan.suspects[path]
        return edits

    def _check_limits(self, scan: Scan, besides: set[bytes] | None = None) -> None:
        rules = self._rules
        counted = scan.suspects.keys() - (besides or set())
        if all(
            is_folder(scan.known.get(path)) and stat.S_ISDIR(scan.suspects[path].st_mode) for path in counted
        ):
            return
        uncounted = [status for path, status in scan.suspects.items() if path not in counted]
        size = scan.total_size() - sum(status.st_size for status in uncounted if stat.S_ISREG(status.st_mode))
        longest = max(counted, key=len)
        if len(scan.signatures) - len(uncounted) > rules.most_files:
            problem = f"has over {rules.most_files} files and folders"
        elif size > rules.most_bytes:
            largest = max(counted, key=lambda path: scan.suspects[path].st_size)
            problem = f"holds over {rules.most_bytes // limits.MIB} MiB, with {shown(largest)[:200]!r}"
        elif scan.too_deep in counted or len(longest) > limits.PATH:
            problem = f"has a path of over {disk.DEEPEST - 1} folders or {limits.PATH} bytes"
        else:
            return
        raise OverLimit(f"The session's workspace {problem}. Its last snapshot stands")

    # Acting

    async def settle(self) -> None:
        """Makes the disk as planned, and sends the ledger what it lacks of that."""
        changes = _visible(differences(self._found, self._wanted))
        self._signatures = self._scan.trustworthy()
        with self.root() as root:
            if changes:
                await self._restore(root, changes)
            pack = Pack(self._send)
            pieces, edits = Pieces(pack, self.snapshot.entries), Edits()
            for path, _, entry in differences(self.snapshot.entries, self._wanted):
                if entry and entry.size and not entry.places:
                    read = read_entry(root, path, entry.mode, pieces)
                    entry = read and replace(read, stamp=entry.stamp)
                edits[path] = entry
            pack.close()
        self.snapshot = self._edit(self.snapshot, edits)

    async def _restore(self, root: int, changes: list[Change]) -> None:
        intents = self._home.intents()
        for path, _, entry in changes:
            intents.setdefault(path, [None]).append(entry)
            self._signatures.pop(path, None)
        self._home.store_intents(intents)
        origins = {entry.stamp: path for path, entry in self.outside.items()}
        renames = {
            path: origins[entry.stamp]
            for path, _, entry in changes
            if entry and entry.mode and is_persons(entry) and origins.get(entry.stamp, path) != path
        }
        restoration = Restoration(self._home.descriptor, root, self._scan, self._reader.read)
        await restoration.make(changes, renames)
        self.kept += (change for change in self.moved if change.path in restoration.skipped)
        self.moved = [change for change in self.moved if change.path not in restoration.skipped]

    def with_outside_changes(self, snapshot: Snapshot) -> Snapshot:
        """Another snapshot, with those of the settled one's entries that have just come from outside."""
        stamps = {entry.stamp for entry in self.outside.values()}
        edits: Edits = {path: entry for path, entry in self.snapshot.entries.items() if entry.stamp in stamps}
        return self._edit(snapshot, edits)

    def _edit(self, snapshot: Snapshot, edits: Edits) -> Snapshot:
        """The pages get a blob of their own, so that a listing reads no contents."""
        pack = Pack(self._send)
        snapshot = snapshot.edit(edits, pack.put)
        pack.close()
        return snapshot

    def take(self) -> bool:
        """Sends the ledger what the run has changed since the last call, and tells whether there was any."""
        pack, entries = Pack(self._send), self.snapshot.entries
        with self.root() as root:
            scan = self._new_scan(entries, self._signatures)
            scan.walk(root)
            self._check_limits(scan)
            edits = self._read_suspects(root, scan, Pieces(pack, entries))
        pack.close()
        self.snapshot, self._signatures = self._edit(self.snapshot, edits), scan.trustworthy()
        return bool(edits)

    def remember(self, processes: Sequence[Process] | None = None) -> None:
        """Call it once the ledger has the snapshot. A run that has completed gives what it leaves running."""
        held = self._memo.held
        if processes is not None:
            held = {path: holder for path, holder in held.items() if holder[1].exists()}
            held.update(self._held_by(processes))
        memo = Memo(self.snapshot, self._signatures, held)
        earlier = self._memo
        if (memo.snapshot.root, memo.signatures, held) != (
            earlier.snapshot.root,
            earlier.signatures,
            earlier.held,
        ):
            self._home.store_memo(memo)
        self._memo = memo
        self._home.clear()

    def _held_by(self, processes: Sequence[Process]) -> Iterator[tuple[bytes, tuple[int, Process]]]:
        prefix = os.readlink(f"/proc/self/fd/{self._home.descriptor}") + f"/{FILES}/"
        for process in processes:
            for number, target in process.descriptors().items():
                link = f"/proc/{process.pid}/fd/{number}"
                with suppress(OSError):
                    if target.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                        yield os.fsencode(target.removeprefix(prefix)), (os.stat(link).st_ino, process)


def _visible(changes: Iterable[Change]) -> list[Change]:
    """Those that show on disk."""
    return [
        Change(path, present(before), present(after))
        for path, before, after in changes
        if not alike(before, after)
    ]


def _was_intended(intents: Intents, path: bytes, earlier: Entry | None, entry: Entry | None) -> bool:
    """Whether a restore that was cut off has made this change. It opens up folders while it works in them."""
    if intents and is_folder(entry):
        return any(map(is_folder, (earlier, *intents.get(path, ()))))
    return any(alike(entry, intended) for intended in intents.get(path, ()))
