"""What a snapshot says of one path. A path is bytes, from the folder, with "/" between its names."""

import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from runcontrol.v1 import ledger_pb2 as pb

# The stamp of a file that a process was writing between runs, having been left running by one.
LEFTOVER = -1


class Place(Struct, frozen=True, array_like=True, gc=False):
    """Where some bytes are in the ledger."""

    blob_id: str
    offset: int
    size: int


class Entry(Struct, frozen=True, array_like=True, gc=False):
    # With the bits for its type. 0 notes that a person has deleted the path.
    mode: int
    size: int = 0
    # For a file, the digests of its pieces, one after another. For a link, its target.
    content: bytes = b""
    # Where those pieces are. Empty until they are stored.
    places: tuple[Place, ...] = ()
    # Each change that a person makes gets a new positive number, so that it never looks like a run's.
    stamp: int = 0


class Change(NamedTuple):
    path: bytes
    before: Entry | None
    after: Entry | None


Entries = dict[bytes, Entry]
# None removes the path.
Edits = dict[bytes, Entry | None]


def present(entry: Entry | None) -> Entry | None:
    return entry if entry and entry.mode else None


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_persons(entry: Entry | None) -> bool:
    return entry is not None and entry.stamp > 0


def alike(one: Entry | None, other: Entry | None) -> bool:
    """Whether they look the same on disk."""
    if one is None or other is None:
        return present(one) is present(other)
    return one.mode == other.mode and one.content == other.content


def same(one: Entry | None, other: Entry | None) -> bool:
    """Whether they are alike, and come from the same change if a person made it."""
    if one is None or other is None:
        return one is other
    return one.stamp == other.stamp and alike(one, other)


def differences(before: Mapping[bytes, Entry], after: Mapping[bytes, Entry]) -> list[Change]:
    changes = [
        Change(path, old, new)
        for path, new in after.items()
        if (old := before.get(path)) is not new and not same(old, new)
    ]
    return sorted(changes + [Change(path, before[path], None) for path in before.keys() - after.keys()])


def edited(entries: Entries, edits: Edits) -> Entries:
    result = dict(entries)
    for path, entry in edits.items():
        if entry:
            result[path] = entry
        else:
            result.pop(path, None)
    return result


def parents(path: bytes) -> Iterator[bytes]:
    """The nearest comes first, and the workspace itself is left out."""
    while path := path.rpartition(b"/")[0]:
        yield path


def repository_of(path: bytes) -> bytes:
    """The path of the .git that this is or is in, or else nothing."""
    outer, git, _ = (b"/" + path + b"/").partition(b"/.git/")
    return (outer + git)[1:-1] if git else b""


def shown(path: bytes) -> str:
    return path.decode(errors="replace")


def public_entry(path: bytes, entry: Entry | None) -> pb.FileEntry | None:
    if not (entry := present(entry)):
        return None
    public = pb.FileEntry(path=shown(path), raw_path=_raw(path), mode=stat.S_IMODE(entry.mode))
    if stat.S_ISLNK(entry.mode):
        public.kind, public.link_target = pb.FILE_KIND_LINK, shown(entry.content)
    else:
        public.kind, public.size = pb.FILE_KIND_FOLDER if is_folder(entry) else pb.FILE_KIND_FILE, entry.size
    return public


def public_change(change: Change, kept: bool = False) -> pb.FileChange:
    path = change.path
    before, after = public_entry(path, change.before), public_entry(path, change.after)
    return pb.FileChange(path=shown(path), raw_path=_raw(path), before=before, after=after, kept=kept)


def _raw(path: bytes) -> bytes:
    return b"" if shown(path).encode() == path else path
