"""Imports a user's code."""

import importlib
import importlib.util
import sys
import zlib
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from runcontrol_server.agent.values import AgentError


def import_source(source: str) -> ModuleType:
    """`source` is a module's name, or the path of a .py file."""
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    # A file in a package is imported by its full name, so that its relative imports work.
    root, name = path.parent, path.stem
    while (root / "__init__.py").is_file():
        root, name = root.parent, f"{root.name}.{name}"
    # The current folder comes last, so that its files hide neither a library nor those beside the agent.
    here = str(Path.cwd())
    if sys.path[-1] == here:
        sys.path.pop()
    sys.path += [str(root), here]
    if root != path.parent:
        _check_package(root / name.partition(".")[0])
    # So is a file whose name is free, since a spawned process or a file beside it imports it by that name.
    if root != path.parent or _imports_as(name, path):
        return importlib.import_module(name.removesuffix(".__init__"))
    # The file may be called agents.py, and still import the package of that name.
    name = f"runcontrol_target_{path.stem}_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _check_package(folder: Path) -> None:
    """If its name means another package, the file of the same path in that one would be served."""
    spec = importlib.util.find_spec(folder.name)
    if spec and spec.origin and Path(spec.origin).resolve().parent != folder:
        raise AgentError(
            f"the package {folder} cannot be imported, since {folder.name!r} already means {spec.origin}. "
            "Rename it, give it a server of its own, or name it as module:attribute from a folder above it"
        )


def _imports_as(name: str, path: Path) -> bool:
    """Whether `name` means this file, even for a later source that is looked for in the current folder."""
    if "." in name or name == "__main__":
        return False
    specs = importlib.util.find_spec(name), PathFinder.find_spec(name, [str(Path.cwd()), str(path.parent)])
    return all(spec and spec.origin and Path(spec.origin).resolve() == path for spec in specs)
