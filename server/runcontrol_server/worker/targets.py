"""What `runcontrol serve` is asked to serve. Nothing here imports an agent or an adapter."""

import re
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from runcontrol_server.contract.errors import StartupError

_NAMED = re.compile(r"([\w.-]+)=(.+)")


@dataclass(frozen=True)
class Attribute:
    name: str
    # A module's name, or the path of a .py file.
    source: str
    attribute: str


@dataclass(frozen=True)
class Folder:
    name: str
    path: Path
    loader: EntryPoint


@dataclass(frozen=True)
class Unusable:
    """A target that names nothing. It is reported together with the agents that fail to load."""

    problem: str


@dataclass(frozen=True)
class Target:
    """One thing to load. A folder of agents gives one for each."""

    # How messages name it.
    label: str
    found: Attribute | Folder | Unusable


def parse_all(arguments: list[str]) -> list[Target]:
    found: list[Target] = []
    for argument in arguments:
        label = f"TARGET {argument!r}"
        try:
            parts = _parse(argument)
        except StartupError as error:
            found.append(Target(label, Unusable(str(error))))
            continue
        for part in parts:
            inside = f", in {part.path.name}" if isinstance(part, Folder) and len(parts) > 1 else ""
            found.append(Target(label + inside, part))
    return found


def _parse(target: str) -> list[Attribute | Folder]:
    named = None if Path(target).exists() else _NAMED.fullmatch(target)
    name, where = named.groups() if named else ("", target)
    path = Path(where).expanduser()
    loaders = {entry.name: entry for entry in entry_points(group="runcontrol.folders")}
    if path.is_file() and path.name in loaders and path.suffix != ".py":
        return [Folder(name, path.resolve().parent, loaders[path.name])]
    if path.is_dir():
        return [*_folders(target, name, path.resolve(), loaders)]
    source, _, attribute = where.rpartition(":")
    if not source or not all(part.isidentifier() for part in attribute.split(".")):
        raise StartupError(f"TARGET {target!r} is not a folder, module:attribute or file.py:attribute")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise StartupError(f"TARGET {target!r}: there is no file {source}")
    return [Attribute(name or attribute.rpartition(".")[2], source, attribute)]


def _folders(target: str, name: str, path: Path, loaders: dict[str, EntryPoint]) -> list[Folder]:
    def marked(folders: list[Path], markers: list[str]) -> list[Folder]:
        found = (
            (folder, next((marker for marker in markers if (folder / marker).is_file()), None))
            for folder in folders
        )
        return [Folder(name, folder, loaders[marker]) for folder, marker in found if marker]

    # A configuration file says more than Python source does, and any package has an __init__.py.
    markers = sorted(loaders, key=lambda marker: (marker == "__init__.py", marker.endswith(".py")))
    certain = [marker for marker in markers if marker != "__init__.py"]
    children = sorted(
        child for child in path.iterdir() if child.is_dir() and not child.name.startswith((".", "__"))
    )
    folders = marked([path], certain) or marked(children, certain) or marked([path], markers)
    folders = folders or marked(children, markers)
    if not folders:
        raise StartupError(f"TARGET {target!r}: neither it nor a folder in it has {' or '.join(certain)}")
    if name and len(folders) > 1:
        raise StartupError(f"TARGET {target!r} holds several agents, so it cannot be given one name")
    return folders
