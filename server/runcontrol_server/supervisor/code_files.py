"""Which files `--reload` watches, and whether they have changed."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import targets
from runcontrol_server.worker.template.inputs import Inputs

# The current folder may be a whole home. Folders nearer to the agents come first.
MOST_FOLDERS = 5000
_CODE = "[!.#]*.py", "[!.#]*.yaml", "[!.#]*.yml", "langgraph.json", ".env"
_SETTINGS = "*.env", ".env.*", "*.yaml", "*.yml"
_NOT_CODE = "__pycache__", "node_modules", "site-packages"
# These files mark a virtual environment and a cache.
_MARKS = "pyvenv.cfg", "CACHEDIR.TAG"


def _matches(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(os.path.basename(path), pattern) for pattern in patterns)


def _stamp(path: str) -> tuple[int, int, int] | None:
    """An editor that saves by renaming changes the inode, if nothing else."""
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


@dataclass
class Snapshot:
    folders: set[str] = field(default_factory=set)
    # By path.
    stamps: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    def changed_since(self, earlier: "Snapshot") -> list[str]:
        return sorted({path for path, _ in self.stamps.items() ^ earlier.stamps.items()})


class CodeFiles:
    """Python, YAML and settings in the agents' folders, and any other file there that their import reads."""

    def __init__(self, arguments: list[str], workspaces: Path | None) -> None:
        self._workspaces = str(workspaces)
        self._roots: dict[str, None] = {}
        self._read: set[str] = set()
        self._written: set[str] = set()
        for target in targets.parse_all(arguments):
            if isinstance(found := target.found, targets.Folder):
                self._roots[str(found.path)] = None
            elif isinstance(found, targets.Attribute):
                is_file = found.source.endswith(".py")
                self._roots[
                    str(Path(found.source).expanduser().resolve().parent if is_file else Path.cwd())
                ] = None
        # A folder of agents may get another.
        folders = (Path(argument).expanduser() for argument in arguments)
        self._roots.update((str(folder.resolve()), None) for folder in folders if folder.is_dir())

    def learn(self, inputs: Inputs) -> None:
        self._roots.update(dict.fromkeys(sorted(map(os.fsdecode, inputs.folders), key=len, reverse=True)))
        self._read, self._written = set(map(os.fsdecode, inputs.read)), set(map(os.fsdecode, inputs.written))

    def is_code(self, path: str) -> bool:
        """For a path in a folder that is watched."""
        return path not in self._written and (path in self._read or _matches(path, _CODE))

    def snapshot(self) -> Snapshot:
        found = Snapshot()
        # A .env may be above the agent's folder.
        settings = [path for path in self._read if _matches(path, _SETTINGS) and self.is_code(path)]
        for path in *self._walk(found.folders), *settings:
            if stamp := _stamp(path):
                found.stamps[path] = stamp
                # The file that a link leads to changes in its own folder.
                found.folders.add(os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path))
        return found

    def has_edits(self, since: Snapshot) -> bool:
        """Quicker than a snapshot, since it does not look for new files."""
        return any(_stamp(path) != stamp and self.is_code(path) for path, stamp in list(since.stamps.items()))

    def _walk(self, folders: set[str]) -> Iterator[str]:
        waiting = deque(self._roots)
        while waiting and len(folders) < MOST_FOLDERS:
            if (folder := waiting.popleft()) in folders or folder == self._workspaces or is_library(folder):
                continue
            with suppress(OSError):
                entries = list(os.scandir(folder))
                if folder not in self._roots and any(entry.name in _MARKS for entry in entries):
                    continue
                folders.add(folder)
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        if self.is_code(entry.path):
                            yield entry.path
                    elif not entry.name.startswith(".") and entry.name not in _NOT_CODE:
                        waiting.append(entry.path)
