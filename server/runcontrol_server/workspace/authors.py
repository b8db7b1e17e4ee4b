"""Tells who has changed a path since a disk was last in step: a run, a restore, a leftover or a person.

What cannot be shown to be another's is a person's, and so is kept.
"""

import os
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from runcontrol_server.system.processes import Process
from runcontrol_server.workspace.contents import read_entry
from runcontrol_server.workspace.entries import LEFTOVER, Edits, Entries, Entry, alike, is_folder, parents
from runcontrol_server.workspace.home import Held, Hold, Intents
from runcontrol_server.workspace.scanning import Scan


def changed_until(scan: Scan, root: os.stat_result, time: int) -> set[bytes]:
    """The paths that have not changed since then."""
    return {path for path in (*scan.suspects, *scan.missing()) if _changed_at(scan, root, path) <= time}


def _changed_at(scan: Scan, root: os.stat_result, path: bytes) -> int:
    """A folder's time tells when a file left it, and when it was moved in with older files."""
    around = [parent for parent in parents(path) if parent in scan.suspects]
    if path not in scan.suspects:
        return (scan.suspects[around[0]] if around else root).st_ctime_ns
    new = (parent for parent in around if not is_folder(scan.known.get(parent)))
    return max(scan.suspects[each].st_ctime_ns for each in (path, *new))


def stamped(root: int, edits: Edits, scan: Scan, intents: Intents, held: Held) -> Entries:
    """Those of the edits that no restore has made, each with its stamp."""
    return {
        path: replace(
            entry or Entry(0),
            stamp=LEFTOVER if _has_grown(root, scan, held, path) else secrets.randbits(62) + 1,
        )
        for path, entry in edits.items()
        if not _was_intended(intents, path, scan.known.get(path), entry)
    }


def _was_intended(intents: Intents, path: bytes, earlier: Entry | None, entry: Entry | None) -> bool:
    """A restore also opens up the folders that it works in, so their modes say nothing."""
    if intents and is_folder(entry):
        return any(map(is_folder, (earlier, *intents.get(path, ()))))
    return any(alike(entry, intended) for intended in intents.get(path, ()))


def _has_grown(root: int, scan: Scan, held: Held, path: bytes) -> bool:
    """Whether it is the very file that a process logs to, and begins with all that it had."""
    status, earlier, hold = scan.suspects.get(path), scan.known.get(path), held.get(path)
    return bool(
        status
        and earlier
        and hold
        and hold.is_write_only
        and status.st_ino == hold.inode
        and alike(read_entry(root, path, status.st_mode, most=earlier.size), earlier)
    )


def held_by(processes: Sequence[Process], earlier: Held, workspace: str) -> Held:
    """By these processes, and by those of earlier runs."""
    held: Held = {}
    for process in set(processes).union(*(hold.processes for hold in still_held(earlier).values())):
        for number, target in process.descriptors().items():
            link = f"/proc/{process.pid}/fd/{number}"
            with suppress(OSError):
                if target.startswith(f"{workspace}/") and (access := os.lstat(link).st_mode) & stat.S_IWUSR:
                    path = os.fsencode(target.removeprefix(f"{workspace}/"))
                    inode, others, is_write_only = held.get(path) or Hold(
                        os.stat(link).st_ino, frozenset(), True
                    )
                    held[path] = Hold(inode, others | {process}, is_write_only and not access & stat.S_IRUSR)
    return held


def still_held(held: Held) -> Held:
    alive = {
        path: hold._replace(processes=frozenset(filter(Process.exists, hold.processes)))
        for path, hold in held.items()
    }
    return {path: hold for path, hold in alive.items() if hold.processes}
