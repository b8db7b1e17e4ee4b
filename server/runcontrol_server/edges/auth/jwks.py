"""An issuer's public keys, from a URL or a file."""

import asyncio
import json
import logging
import time
from http.client import HTTPException
from math import inf
from pathlib import Path
from typing import Any, NoReturn

import jwt
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.edges.auth.files import WatchedFiles
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.auth")

# A key's id with its public bytes, which stay the same from one fetch to the next.
KeyName = tuple[str | None, bytes]
Keys = dict[KeyName, jwt.PyJWK]

_REFRESH_SECONDS = 60
# Anyone can name an unknown key, and must not be able to flood the issuer by it.
_COOLDOWN_SECONDS = 5
_MOST_WAITING = 500
_TIMEOUT_SECONDS = 5


def _signing_keys(document: Any) -> Keys:
    """Leaves out shared secrets: whoever can read the set could sign with one."""
    listed = document.get("keys") if isinstance(document, dict) else None
    if not listed and isinstance(document, dict) and "jwks_uri" in document:
        raise ValueError(f"it describes the issuer. The keys are at its jwks_uri, {document['jwks_uri']!r}")
    if not isinstance(listed, list):
        raise ValueError('it is not a JSON object with a list of "keys"')
    if not listed:
        # This is how the last key is withdrawn.
        return {}
    public = [
        key
        for key in listed
        if isinstance(key, dict)
        and key.get("kty") in ("RSA", "EC", "OKP")
        and key.get("use", "sig") == "sig"
        and "d" not in key
        and isinstance(key.get("kid", ""), str)
    ]
    try:
        keys = jwt.PyJWKSet(public).keys
    except jwt.PyJWTError:
        raise ValueError("it has no public key for signatures") from None
    return {
        (key.key_id, key.key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)): key
        for key in keys
    }


def _check_at_start(keys: Keys) -> None:
    if not keys:
        raise StartupError("Cannot use the keys at --jwks: the list is empty")


def _named(keys: Keys, key_id: str | None) -> Keys:
    return {name: key for name, key in keys.items() if key_id in (None, key.key_id)}


class KeyFile:
    def __init__(self, path: Path) -> None:
        self._keys = WatchedFiles(lambda: _signing_keys(json.loads(path.read_bytes())), path)

    async def start(self) -> None:
        _check_at_start(self._keys.get())

    def close(self) -> None:
        """Nothing runs in the background."""

    def has(self, name: KeyName) -> bool:
        return name in self._keys.get()

    async def find(self, key_id: str | None) -> Keys:
        return _named(self._keys.get(), key_id)


class KeyService:
    """A call waits for the issuer only if it names a key that is not known."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_TIMEOUT_SECONDS)
        self._keys: Keys = {}
        self._last_lookup = -inf
        self._waiting = 0
        self._refresher: asyncio.Task[NoReturn] | None = None
        self._lookup: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            self._keys = await self._fetch()
        except ValueError as error:
            raise StartupError(f"Cannot use the keys at --jwks: {error}") from None
        _check_at_start(self._keys)
        self._refresher = spawn(self._refresh_forever())

    def close(self) -> None:
        if self._refresher:
            self._refresher.cancel()
        if self._lookup:
            self._lookup.cancel()

    def has(self, name: KeyName) -> bool:
        return name in self._keys

    async def find(self, key_id: str | None) -> Keys:
        if (found := _named(self._keys, key_id)) or self._waiting >= _MOST_WAITING:
            return found
        if not self._lookup or self._lookup.done():
            self._lookup = spawn(self._look_up())
        self._waiting += 1
        try:
            await asyncio.shield(self._lookup)
        finally:
            self._waiting -= 1
        return _named(self._keys, key_id)

    async def _look_up(self) -> None:
        """Calls wait out the cooldown. Refusing them would let a stranger's misses shut out a new key."""
        await asyncio.sleep(max(self._last_lookup + _COOLDOWN_SECONDS - time.monotonic(), 0))
        self._last_lookup = time.monotonic()
        await self._refresh()

    async def _fetch(self) -> Keys:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return _signing_keys(await asyncio.to_thread(self._client.fetch_data))
        except TimeoutError:
            raise ValueError(f"there was no answer in {_TIMEOUT_SECONDS} s") from None
        except json.JSONDecodeError:
            raise ValueError("the answer is not JSON") from None
        except (jwt.PyJWTError, OSError, HTTPException) as error:
            raise ValueError(str(error.__cause__ or error)) from None

    async def _refresh(self) -> None:
        try:
            self._keys = await self._fetch()
        except ValueError as error:
            log.error("Cannot use the keys at --jwks, so the last good ones hold: %s", error)

    async def _refresh_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await self._refresh()
