"""Brings a session's folder and the ledger in step, and takes snapshots of what a run does there.

Any of it can be cut off. So the memo changes only once the ledger has what it tells of, and nothing that the
ledger lacks is overwritten unless a run wrote it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from msgspec.structs import replace
from pathspec import GitIgnoreSpec

from runcontrol_server.contract.reports import FolderRules
from runcontrol_server.contract.storage import PutBlob
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.processes import Process
from runcontrol_server.workspace import authors, disk
from runcontrol_server.workspace.contents import Pack, Pieces, read_entry, read_suspects
from runcontrol_server.workspace.entries import (
    Change,
    Edits,
    Entries,
    alike,
    differences,
    edited,
    is_persons,
    present,
)
from runcontrol_server.workspace.home import FILES, Home, Memo
from runcontrol_server.workspace.limits import check_limits
from runcontrol_server.workspace.merging import Merge
from runcontrol_server.workspace.restoring import Restoration, lasting_folders
from runcontrol_server.workspace.scanning import Scan, Signatures
from runcontrol_server.workspace.snapshots import Reader, Snapshot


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
        self.on_folder: Callable[[int, bytes], None] = lambda folder, prefix: None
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
            check_limits(scan, self._rules)
            entries = edited({}, read_suspects(root, scan))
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
            self._keep(lasting_folders(self._scan) - merge.entries.keys())
        self._wanted = merge.entries

    def _keep(self, paths: set[bytes]) -> None:
        self.kept += (change for change in self.moved if change.path in paths)
        self.moved = [change for change in self.moved if change.path not in paths]

    def _look(self, merge: Merge, visit: str, is_rewind: bool) -> None:
        known = self._memo.snapshot.entries
        last_visit, alive_until = self._home.visit()
        # With no snapshot yet, or right after a run, it is the disk that is ahead.
        disk_leads = not self.snapshot.root or bool(visit and visit == last_visit)
        with self.root() as root:
            scan = self._scan = self._new_scan(known, self._memo.signatures)
            scan.walk(root)
            of_run = authors.changed_until(scan, os.fstat(root), alive_until) if alive_until else set()
            # What an abandoned run wrote is about to go, so it is not read, and may be over any limit.
            doomed = set() if disk_leads else of_run
            check_limits(scan, self._rules, doomed)
            edits = read_suspects(root, scan, unread=doomed)
            # A rewind has just ended processes, which may have written until then.
            held = self._memo.held if is_rewind else authors.still_held(self._memo.held)
            others = {path: entry for path, entry in edits.items() if path not in of_run}
            self.outside = authors.stamped(root, others, scan, self._home.intents(), held)
        self._found = edited(known, edits)
        if disk_leads:
            for path, _, entry in _visible(differences(merge.entries, self._found)):
                merge.set(path, entry and replace(entry, places=(), stamp=0))
        for path, entry in self.outside.items():
            if disk_leads:
                merge.set(path, entry)
            else:
                merge.add_outside_change(path, known.get(path), entry)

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
        origins = {entry.stamp: path for path, entry in self.outside.items()}
        renames = {
            path: origins[entry.stamp]
            for path, _, entry in changes
            if entry and entry.mode and is_persons(entry) and origins.get(entry.stamp, path) != path
        }
        intents = self._home.intents()
        for path, _, entry in changes:
            self._signatures.pop(path, None)
            # The ledger lacks a person's file that is only moved aside, so after a crash it is theirs still.
            if path not in renames:
                intents.setdefault(path, [None]).append(entry)
        self._home.store_intents(intents)
        held = authors.still_held(self._memo.held)
        restoration = Restoration(self._home.descriptor, root, self._scan, held, self._reader.read)
        await restoration.make(changes, renames)
        self._keep(restoration.skipped)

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

    def take(self, touched: set[bytes] | None = None) -> bool:
        """Sends the ledger what the run has changed since the last call, and tells whether there was any.

        `touched` has all the files that may have changed, if those are known.
        """
        pack, entries = Pack(self._send), self.snapshot.entries
        with self.root() as root:
            scan = self._new_scan(entries, self._signatures)
            if touched is None or not scan.look_at(root, touched):
                scan.walk(root)
            check_limits(scan, self._rules)
            edits = read_suspects(root, scan, Pieces(pack, entries))
        pack.close()
        self.snapshot, self._signatures = self._edit(self.snapshot, edits), scan.trustworthy()
        return bool(edits)

    def remember(self, processes: Sequence[Process] | None = None) -> None:
        """Call it once the ledger has the snapshot. A run that has completed gives what it leaves running."""
        held = self._memo.held
        if processes is not None:
            held = authors.held_by(processes, held, self._home.files_path())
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


def _visible(changes: Iterable[Change]) -> list[Change]:
    """Those that show on disk."""
    return [
        Change(path, present(before), present(after))
        for path, before, after in changes
        if not alike(before, after)
    ]
