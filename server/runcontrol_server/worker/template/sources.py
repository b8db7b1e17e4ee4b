"""Keeps the served code as it was at start-up, so that an edit cannot make two workers differ."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import chain, islice
from pathlib import Path
from types import CodeType, ModuleType

from runcontrol_server.contract import limits

# Served code may lie in a huge repository. The files that it has imported come first.
_MOST_FILES = 2000
_LARGEST_FILE = limits.MIB


def remember(imported: Iterable[str], folders: Iterable[str]) -> dict[str, bytes]:
    """The text of the `imported` files, and of those in `folders` that a run may import later, by path."""
    sources = {}
    for path in islice(chain(map(Path, imported), *map(_importable, map(Path, folders))), _MOST_FILES):
        with suppress(OSError):
            if path.suffix == ".py" and path.stat().st_size <= _LARGEST_FILE:
                sources[str(path)] = path.read_bytes()
    return sources


def _importable(folder: Path) -> Iterator[Path]:
    yield from folder.glob("*.py")
    with suppress(OSError):
        for marker in folder.glob("*/__init__.py"):
            yield from _importable(marker.parent)


class _RememberedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        with suppress(OSError):
            if Path(self.path).read_bytes() == self._source and (cached := super().get_code(fullname)):
                return cached
        return self.source_to_code(self._source, self.path)


class _RememberedFinder:
    def __init__(self, sources: dict[str, bytes]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin in self._sources:
            spec.loader = _RememberedLoader(name, spec.origin, self._sources[spec.origin])
        return spec


def use(sources: dict[str, bytes]) -> None:
    """From now on, importing one of these files runs the text that is given here."""
    if sources:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _RememberedFinder(sources))
