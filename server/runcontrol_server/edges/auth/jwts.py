"""JSON Web Tokens."""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.edges.auth.identity import Identity, checked, digest_of, unauthenticated
from runcontrol_server.edges.auth.jwks import KeyFile, KeyService

_LEEWAY_SECONDS = 30
# Issuers differ in where they put permissions.
_SCOPE_CLAIMS = "scope", "scp", "roles"
_REMEMBERED = 10_000


class _Verified(NamedTuple):
    identity: Identity
    key: jwt.PyJWK
    until: float


def _keys(settings: Settings) -> KeyFile | KeyService:
    if "://" not in settings.jwks:
        return KeyFile(Path(os.path.expanduser(settings.jwks)))
    with suppress(ValueError):
        url = urlsplit(settings.jwks)
        safe = settings.trust_network or Listen(url.hostname or "", 0).is_loopback
        if url.scheme == "https" or (url.scheme == "http" and safe):
            return KeyService(settings.jwks)
    raise StartupError(
        "--jwks must be a file or an https:// URL. Whoever can alter the keys on their way can sign "
        "tokens, so http:// to another machine needs --trust-network"
    )


def _scopes(claims: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for value in map(claims.get, _SCOPE_CLAIMS):
        found += value.split(" ") if isinstance(value, str) else value if isinstance(value, list) else []
    return found


class JwtVerifier:
    def __init__(self, settings: Settings) -> None:
        self.keys = _keys(settings)
        self._settings = settings
        # Verified tokens are remembered, since checking a signature is a large share of a short run's cost.
        self._verified: OrderedDict[bytes, _Verified] = OrderedDict()

    async def identify(self, token: str) -> Identity:
        digest = digest_of(token)
        known = self._verified.get(digest)
        if known and time.time() < known.until and known.key in await self.keys.find(None):
            return known.identity
        try:
            known = self._verified[digest] = await self._verify(token)
        except (jwt.PyJWTError, ValueError) as error:
            raise unauthenticated(f"The token is not valid: {error}") from None
        if len(self._verified) > _REMEMBERED:
            self._verified.popitem(last=False)
        return known.identity

    async def _verify(self, token: str) -> _Verified:
        header = jwt.get_unverified_header(token)
        for key in await self.keys.find(header.get("kid")):
            # The key decides the algorithm. The token only has to agree.
            with suppress(jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                claims = jwt.decode(
                    token,
                    key,
                    [key.algorithm_name],
                    {"require": ["exp", "sub"]},
                    issuer=self._settings.jwt_issuer,
                    audience=self._settings.jwt_audience,
                    leeway=_LEEWAY_SECONDS,
                )
                return _Verified(self._identity(claims), key, int(claims["exp"]) + _LEEWAY_SECONDS)
        raise ValueError("none of the issuer's keys has signed it")

    def _identity(self, claims: dict[str, Any]) -> Identity:
        def claim(name: str) -> str:
            return checked(f"its claim {name!r}", claims.get(name))

        settings = self._settings
        # A claim that the operator has named is required, or a token without it would reach every user.
        user = settings.jwt_user_claim or ("user_id" if "user_id" in claims else "")
        return Identity(
            claim("sub"),
            "" if settings.jwt_tenant_claim == "none" else claim(settings.jwt_tenant_claim),
            user and claim(user),
            settings.jwt_write_scope not in _scopes(claims),
        )
