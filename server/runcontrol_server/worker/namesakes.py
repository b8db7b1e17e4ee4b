"""Finds imports that one target's code means for its own module, and that get another target's.

All targets share a process, where a name means one module. Two projects that each have a `tools.py` would
otherwise both run the first one's, and nothing need fail.
"""

import ast
import pkgutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from os.path import samefile
from pathlib import Path

from runcontrol_server.telemetry.libraries import is_library


def find(files: Mapping[str, str], other_folders: Collection[Path]) -> Iterator[str]:
    """Gives a line for each such import.

    `files` are those of a target's modules, by name. Earlier targets import from `other_folders`.
    """
    by_folder = defaultdict(list)
    for name, file in files.items():
        if file.endswith(".py") and not is_library(file):
            by_folder[_import_folder(name, file)].append(Path(file))
    for folder, own_files in by_folder.items():
        hidden = _hidden_modules(folder, set(other_folders) - {folder})
        for path in own_files if hidden else ():
            # A file may be called shop.py, and mean the package of that name.
            itself = {path.stem} if path.parent.resolve() == folder else set()
            for name in sorted((_imported_names(path) - itself) & hidden.keys()):
                yield (
                    f"{path} imports {name!r}, and would get another target's {hidden.pop(name)} in place of "
                    "its own. Rename one of them, or give each target a server"
                )


def _import_folder(name: str, file: str) -> Path:
    """The entry of `sys.path` under which the file has that name."""
    path = Path(file)
    depth = name.count(".") + (path.stem == "__init__")
    return path.parents[min(depth, len(path.parents) - 1)].resolve()


def _hidden_modules(folder: Path, other_folders: Collection[Path]) -> dict[str, str]:
    """The file that is imported in place of each of the folder's modules, if one of the others has it."""
    hidden = {}
    for _, name, _ in pkgutil.iter_modules([str(folder)]):
        # A module that was not imported from a file, such as `__main__`, may have no spec.
        with suppress(ValueError, OSError):
            own, found = _file(PathFinder.find_spec(name, [str(folder)])), _file(find_spec(name))
            if own and found and _import_folder(name, found) in other_folders and not samefile(own, found):
                hidden[name] = found
    return hidden


def _file(spec: ModuleSpec | None) -> str | None:
    return spec.origin if spec and spec.has_location else None


def _imported_names(path: Path) -> set[str]:
    """The top-level names that a file imports, also inside functions that have not run yet."""
    names = set()
    with suppress(OSError, SyntaxError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}
