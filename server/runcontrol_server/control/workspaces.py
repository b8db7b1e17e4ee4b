"""Where this server keeps its sessions' folders, and the removal of those whose sessions are gone."""

import asyncio
import hashlib
import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.reports import FolderRules
from runcontrol_server.contract.settings import Settings
from runcontrol_server.ledger.database import LedgerFailed
from runcontrol_server.ledger.ledger import Ledger, is_postgres
from runcontrol_server.ledger.rows import Address
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.home import Home

log = logging.getLogger("runcontrol.control")

_SWEEP_SECONDS = 1.0
_CHECKED_AT_ONCE = 256
_HOME = re.compile(r"[\w@-]+\.([0-9]{1,19})", re.ASCII)


_DEPENDENCIES_AND_CACHES = (
    "node_modules/", ".venv/", "venv/", "__pycache__/", ".cache/", ".mypy_cache/", ".pytest_cache/",
    ".ruff_cache/", ".tox/", ".nox/", ".gradle/", ".next/", ".turbo/", ".parcel-cache/", ".terraform/",
)  # fmt: skip


def rules_of(settings: Settings) -> FolderRules | None:
    """Checks the options, and makes the folder. None for a server without workspaces."""
    folder, template = settings.workspaces, settings.workspace_template
    if not folder:
        if template or settings.workspace_ignore:
            raise StartupError("--workspace-template and --workspace-ignore need --workspaces")
        return None
    if settings.isolation == "shared":
        raise StartupError(
            "--workspaces cannot come with --isolation shared, since a worker has only one current folder"
        )
    if template and folder.is_relative_to(template):
        raise StartupError(
            "--workspaces is inside --workspace-template, so each session would copy the others"
        )
    from pathspec import GitIgnoreSpec

    ignore = [*_DEPENDENCIES_AND_CACHES, *settings.workspace_ignore]
    try:
        GitIgnoreSpec.from_lines(ignore)
    except (ValueError, re.error) as error:
        raise StartupError(f"--workspace-ignore: {error}") from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"--workspaces: cannot write in {folder}: {error.strerror}") from None
    return FolderRules(
        str(template or ""), ignore, settings.max_workspace_files, settings.max_workspace_size * limits.MIB
    )


def _name_of(ledger: str) -> str:
    """It has no password in it. Two containers can have SQLite files at one path, so the inode counts."""
    if is_postgres(ledger):
        url = urlsplit(ledger)
        options = [option for option in parse_qsl(url.query) if "password" not in option[0]]
        place = f"{url.netloc.rpartition('@')[2]}{url.path} {options}"
    else:
        path = Path(ledger).expanduser().resolve()
        place = f"{path} {path.stat().st_ino}"
    return hashlib.sha256(os.fsencode(place)).hexdigest()


def _readable(name: str) -> str:
    return re.sub(r"[^\w-]|^-", "_", name, flags=re.ASCII)[:64]


class Workspaces:
    def __init__(self, settings: Settings, rules: FolderRules, ledger: Ledger) -> None:
        assert settings.workspaces
        self.rules = replace(rules, ledger=_name_of(settings.db))
        self._folder = settings.workspaces
        self._ledger = ledger

    def home(self, address: Address) -> str:
        """The names are there for people. It is the key that tells one session from all others."""
        tenant = f"{_readable(address.tenant)}@" if address.tenant else ""
        return str(self._folder / f"{tenant}{_readable(address.session_id)}.{address.key}")

    async def remove(self, address: Address) -> None:
        await asyncio.to_thread(_remove, self.home(address))

    async def sweep_forever(self) -> NoReturn:
        """Finds the sessions that another replica has deleted, or `runcontrol ledger prune`."""
        while True:
            homes = await asyncio.to_thread(self._homes)
            for start in range(0, len(homes) or 1, _CHECKED_AT_ONCE):
                with suppress(LedgerFailed):
                    await self._sweep(dict(homes[start : start + _CHECKED_AT_ONCE]))
                await asyncio.sleep(_SWEEP_SECONDS)

    def _homes(self) -> list[tuple[int, str]]:
        with suppress(OSError):
            names = filter(None, map(_HOME.fullmatch, os.listdir(self._folder)))
            return [(int(name[1]), name[0]) for name in names if int(name[1]) < 2**63]
        return []

    async def _sweep(self, homes: dict[int, str]) -> None:
        if homes:
            existing = {key for (key,) in await self._ledger.read_listed("existing_sessions", homes)}
            for key in homes.keys() - existing:
                await asyncio.to_thread(self._remove_if_ours, str(self._folder / homes[key]))

    def _remove_if_ours(self, path: str) -> None:
        """A server that is started on the wrong ledger must not take every session for deleted."""
        with suppress(OSError), disk.folder(path, None) as descriptor:
            if Home(descriptor).ledger() == self.rules.ledger:
                _remove(path)


def _remove(path: str) -> None:
    try:
        with suppress(FileNotFoundError, NotADirectoryError), disk.folder(path, None, to_change=True) as home:
            Home(home).empty()
        disk.remove(path, None)
    except OSError as error:
        log.warning("The folder of a deleted session could not be removed: %s", error.strerror)
