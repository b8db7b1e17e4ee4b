"""The one check that every call passes, whichever edge it came by."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn, Self

from runcontrol_server.contract.errors import Refused, StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.control.call import Call
from runcontrol_server.control.caller import Caller
from runcontrol_server.edges.auth.auth_file import AuthFile
from runcontrol_server.edges.auth.failures import FailedSignIns
from runcontrol_server.edges.auth.files import WatchedFiles
from runcontrol_server.edges.auth.identity import Grant, Identity, Lapsed, digest_of, unauthenticated
from runcontrol_server.edges.auth.tls import Tls
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import trace_context

if TYPE_CHECKING:
    from runcontrol_server.edges.auth.jwts import JwtVerifier

_LONGEST_HEADER = 16 * 1024
_CHECK_SECONDS = 1


def _check_options(settings: Settings) -> None:
    """An option that had no effect would leave the operator thinking that the server is protected."""
    if bool(settings.tls_cert) != bool(settings.tls_key) or (settings.tls_client_ca and not settings.tls_key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    needed = settings.jwks, settings.jwt_issuer, settings.jwt_audience
    rights = settings.jwt_write_scope, settings.jwt_writer, settings.jwt_reader
    if any((*needed, *rights, settings.jwt_user_claim)) and not all(needed):
        raise StartupError("JWTs need all of --jwks, --jwt-issuer and --jwt-audience")
    if not settings.jwt_tenant_claim:
        raise StartupError("--jwt-tenant-claim cannot be empty. If JWTs name no tenant, say none")
    if settings.jwt_write_scope and settings.jwt_writer:
        raise StartupError("--jwt-writer replaces --jwt-write-scope. Give a scope as --jwt-writer scope=NAME")


def _with_certificate(grant: Grant, certificate: str) -> Grant:
    """The handshake checked the certificate's dates, but a connection can outlast them."""
    from runcontrol_server.edges.auth.certificates import expiry_of

    expiry = expiry_of(certificate)

    def lapse() -> str:
        return "The client's certificate has expired" if time.time() > expiry else grant.lapse()

    if reason := lapse():
        raise Lapsed(reason)
    return Grant(grant.identity, lapse)


class Authenticator:
    """Open it with `async with`."""

    def __init__(self, settings: Settings) -> None:
        _check_options(settings)
        self.tls: Tls | None = None
        self._auth_file: WatchedFiles[AuthFile] | None = None
        self._jwt_verifier: JwtVerifier | None = None
        if settings.tls_cert and settings.tls_key:
            self.tls = Tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        if path := settings.auth_file:
            self._auth_file = WatchedFiles(lambda: AuthFile(path), path)
        if settings.jwks:
            # PyJWT and cryptography would slow the start of every server.
            from runcontrol_server.edges.auth import jwts

            self._jwt_verifier = jwts.JwtVerifier(settings)
        self._takes_tokens = bool(self._auth_file or self._jwt_verifier)
        self.authenticates = self._takes_tokens or bool(settings.tls_client_ca)
        self.has_tenants = bool(settings.jwks and settings.jwt_tenant_claim != "none") or bool(
            self._auth_file and self._auth_file.get().has_tenants
        )
        self._trusts_network = settings.trust_network
        self._failures = FailedSignIns()
        self._lasting: dict[Call, Grant] = {}
        self._checker: asyncio.Task[NoReturn] | None = None

    async def __aenter__(self) -> Self:
        if self._jwt_verifier:
            await self._jwt_verifier.keys.start()
        if self.authenticates:
            self._checker = spawn(self._check_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._checker:
            self._checker.cancel()
        if self._jwt_verifier:
            self._jwt_verifier.keys.close()

    def check_address(self, address: Listen) -> None:
        if address.is_loopback or self._trusts_network or (self.authenticates and self.tls):
            return
        danger = (
            f"Tokens would cross the network to {address} in clear text. Add --tls-cert and --tls-key"
            if self.authenticates
            else f"Anyone who can reach {address} could run agents and read every session. "
            "Turn on TLS and authentication"
        )
        raise StartupError(
            f"{danger}. If the network is trusted, as inside a mesh, say so with --trust-network"
        )

    async def caller(
        self,
        headers: Mapping[str, str],
        call: Call,
        peer: Callable[[], str],
        *,
        lasts: bool,
        deadline: float | None = None,
        certificate: str = "",
    ) -> Caller:
        """Raises `Refused` for a caller that is not let in.

        `headers` has lower-case names, and `peer` gives the client's address. A call that `lasts` is cut off
        when its credential lapses, until you `forget` it. `deadline` is on the monotonic clock.
        `certificate` is the client's, in PEM, if the TLS handshake has verified one.
        """
        if not self.authenticates:
            return Caller(call, deadline=deadline, trace=trace_context.of(headers))
        if self._takes_tokens and "authorization" in headers:
            try:
                grant = await self._by_token(headers["authorization"])
            except Refused as error:
                if not isinstance(error, Lapsed):
                    await self._failures.count(peer())
                raise
        else:
            grant = self._by_certificate(certificate)
        if certificate:
            grant = _with_certificate(grant, certificate)
        if lasts:
            self._lasting[call] = grant
        return Caller(call, *grant.identity, deadline=deadline, trace=trace_context.of(headers))

    def forget(self, call: Call) -> None:
        self._lasting.pop(call, None)

    async def _check_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for call, grant in self._lasting.items():
                if lapse := grant.lapse():
                    call.cut_off(Lapsed(lapse))

    async def _by_token(self, header: str) -> Grant:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or len(header) > _LONGEST_HEADER:
            raise unauthenticated("The authorization header must be 'Bearer <token>', of at most 16 KiB")
        token = token.strip(" ")
        if grant := self._listed(digest_of(token)):
            return grant
        if self._jwt_verifier and token.count(".") == 2:
            return await self._jwt_verifier.grant(token)
        raise unauthenticated("The token is not known")

    def _by_certificate(self, certificate: str) -> Grant:
        if not certificate:
            raise unauthenticated("The call needs a bearer token")
        from runcontrol_server.edges.auth.certificates import names_on

        try:
            names = names_on(certificate)
        except ValueError as error:
            raise unauthenticated(f"The client's certificate cannot be used: {error}") from None
        if not self._takes_tokens:
            return Grant(Identity(names[0]))
        if grant := self._listed(*names):
            return grant
        raise unauthenticated(f"The certificate of {names[0]!r} is not listed, so the call needs a token")

    def _listed(self, *keys: bytes | str) -> Grant | None:
        if not ((file := self._auth_file) and (identity := file.get().find(*keys))):
            return None

        def lapse() -> str:
            if (now := file.get().find(*keys)) == identity:
                return ""
            return "The caller's name or rights have changed" if now else "The credential has been removed"

        return Grant(identity, lapse)
