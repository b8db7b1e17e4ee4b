"""The callers listed in `--auth-file`."""

import logging
import re
from pathlib import Path

import msgspec

from runcontrol_server.edges.auth.identity import Identity, checked, digest_of

log = logging.getLogger("runcontrol.auth")

_SHORTEST_TOKEN = 16


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    token: str | None = None
    token_sha256: str | None = None
    certificate: str | None = None
    tenant: str | None = None
    user_id: str | None = None
    read_only: bool = False


class _File(msgspec.Struct, forbid_unknown_fields=True):
    caller: list[_Entry] = []


def _key(entry: _Entry) -> bytes | str:
    match entry.token, entry.token_sha256, entry.certificate:
        case str(token), None, None:
            if len(token) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
                raise ValueError(f"token must be {_SHORTEST_TOKEN} or more ASCII characters, with no spaces")
            return digest_of(token)
        case None, str(digest), None:
            if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
                raise ValueError("token_sha256 must be 64 hexadecimal digits")
            return bytes.fromhex(digest)
        case None, None, str(name):
            return checked("certificate", name)
    raise ValueError("it needs exactly one of token, token_sha256 and certificate")


class AuthFile:
    def __init__(self, path: Path) -> None:
        try:
            entries = msgspec.toml.decode(path.read_text("utf-8-sig"), type=_File).caller
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        if not entries:
            log.warning("%s has no [[caller]], so it lets nobody in", path)
        self.has_tenants = any(entry.tenant for entry in entries)
        # By a token's digest or a certificate's name.
        self._callers: dict[bytes | str, Identity] = {}
        for number, entry in enumerate(entries, 1):
            try:
                self._add(entry)
            except ValueError as error:
                raise ValueError(f"caller {number}: {error}") from None

    def _add(self, entry: _Entry) -> None:
        if (key := _key(entry)) in self._callers:
            raise ValueError(f"{self._callers[key].name!r} has the same credential")
        self._callers[key] = Identity(
            checked("name", entry.name),
            "" if entry.tenant is None else checked("tenant", entry.tenant),
            "" if entry.user_id is None else checked("user_id", entry.user_id),
            entry.read_only,
        )

    def find(self, *keys: bytes | str) -> Identity | None:
        """By a token's digest, or by the first of a certificate's names that is listed."""
        return next((self._callers[key] for key in keys if key in self._callers), None)
