"""JSON Web Tokens."""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jwt

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.edges.auth.claims import identity_of
from runcontrol_server.edges.auth.identity import Grant, Lapsed, digest_of, unauthenticated
from runcontrol_server.edges.auth.jwks import KeyFile, KeyName, KeyService

_LEEWAY_SECONDS = 30
_REMEMBERED = 10_000
_EXPIRED = "The token has expired"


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


class JwtVerifier:
    def __init__(self, settings: Settings) -> None:
        self.keys = _keys(settings)
        self._settings = settings
        # Verified tokens are remembered, since checking a signature is a large share of a short run's cost.
        self._verified: OrderedDict[bytes, Grant] = OrderedDict()

    async def grant(self, token: str) -> Grant:
        digest = digest_of(token)
        if known := self._verified.get(digest):
            if lapse := known.lapse():
                raise Lapsed(lapse)
            return known
        try:
            known = self._verified[digest] = await self._verify(token)
        except jwt.ExpiredSignatureError:
            raise Lapsed(_EXPIRED) from None
        except (jwt.PyJWTError, ValueError) as error:
            raise unauthenticated(f"The token is not valid: {error}") from None
        if len(self._verified) > _REMEMBERED:
            self._verified.popitem(last=False)
        return known

    async def _verify(self, token: str) -> Grant:
        header, settings = jwt.get_unverified_header(token), self._settings
        for name, key in (await self.keys.find(header.get("kid"))).items():
            # The key decides the algorithm. The token only has to agree.
            with suppress(jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                claims = self._claims(token, key)
                until = int(claims["exp"]) + _LEEWAY_SECONDS
                return Grant(identity_of(claims, settings), partial(self._lapse, name, until))
        raise ValueError("none of the issuer's keys has signed it")

    def _claims(self, token: str, key: jwt.PyJWK) -> dict[str, Any]:
        audience = self._settings.jwt_audience
        claims = jwt.decode(
            token,
            key,
            [key.algorithm_name],
            {"require": ["exp", "sub"], "verify_aud": False},
            issuer=self._settings.jwt_issuer,
            leeway=_LEEWAY_SECONDS,
        )
        # Cognito's access tokens have no audience, and name the application that they are for instead.
        given = claims.get("aud", claims.get("client_id"))
        if audience not in (given if isinstance(given, list) else [given]):
            raise ValueError('its "aud" is not the audience of this server')
        return claims

    def _lapse(self, key: KeyName, until: float) -> str:
        if time.time() >= until:
            return _EXPIRED
        return "" if self.keys.has(key) else "The key that signed the token has been withdrawn"
