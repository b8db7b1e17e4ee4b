"""Finds ADK's stores from what `adk api_server` was given."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sqlalchemy.engine import make_url
from sqlalchemy.exc import ArgumentError

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.backends.postgres_url import MALFORMED

# They tune SQLAlchemy or asyncpg, and have no say in which data is reached.
_TUNING = ["prepared_statement_cache_size", "statement_cache_size", "command_timeout", "async_fallback"]


@dataclass
class Location:
    # A SQLite file, or a URL as libpq takes it.
    database: Path | str
    # Where `adk api_server` keeps the artifacts of this file's sessions by default.
    artifact_folders: list[Path] = field(default_factory=list)


def locations(uri: str) -> list[Location]:
    scheme, is_url, rest = uri.partition("://")
    backend = scheme.partition("+")[0].lower()
    if not is_url:
        return _at(Path(uri).expanduser())
    if backend in ("postgresql", "postgres"):
        return [Location(_for_libpq(uri))]
    path = rest.partition("?")[0].removeprefix("/").removeprefix("file:")
    if backend == "memory" or (backend == "sqlite" and path in ("", ":memory:")):
        raise StartupError("That store was in the memory of ADK's process, so there is nothing to read")
    if backend != "sqlite":
        raise StartupError(f"Sessions can be imported from SQLite and PostgreSQL, and not from {scheme}://")
    if not rest.startswith("/"):
        # ADK takes the first name for a host, and ignores it.
        path = urlsplit(uri).path[1:] or path
    # One of ADK's services decodes the path, and the other does not.
    return _at(Path(path if Path(path).exists() else unquote(path)).expanduser())


def _for_libpq(uri: str) -> str:
    try:
        url = make_url(uri).set(drivername="postgresql")
    except (ArgumentError, ValueError):
        raise StartupError(MALFORMED) from None
    if "@" in (url.host or ""):
        raise StartupError(MALFORMED)
    if mode := url.query.get("ssl"):
        url = url.update_query_dict(
            {"sslmode": {"true": "require", "false": "disable"}.get(str(mode), str(mode))}
        )
    return url.difference_update_query(["ssl", *_TUNING]).render_as_string(hide_password=False)


def _at(path: Path) -> list[Location]:
    if not path.exists():
        raise StartupError(f"There is no file or folder {path}")
    files = _default_stores(path) if path.is_dir() else [path]
    if not files:
        raise StartupError(f"There is no .adk/session.db in {path} or in the folders below it")
    return [Location(file, _default_artifacts(file.resolve())) for file in files]


def _default_stores(root: Path) -> list[Path]:
    """An agent can be in a folder of folders."""
    found = [root / "session.db"] if root.resolve().name == ".adk" else []
    for folder, names, _ in os.walk(root):
        found.append(Path(folder, ".adk", "session.db"))
        names[:] = sorted(name for name in names if not name.startswith(".") and name != "node_modules")
    return [file for file in found if file.is_file()]


def _default_artifacts(file: Path) -> list[Path]:
    """Earlier releases had one folder for all agents, which ADK still reads."""
    if file.parent.name != ".adk":
        return []
    return default_artifact_folders(file.parent.parent, file.parent.parent.parent)


def default_artifact_folders(*homes: Path) -> list[Path]:
    return [folder for home in homes if (folder := home / ".adk" / "artifacts").is_dir()]
