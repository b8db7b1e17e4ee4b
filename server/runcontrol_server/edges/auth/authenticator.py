"""The one check that every call passes, whichever edge it came by."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.control.caller import Caller
from runcontrol_server.edges.auth.auth_file import AuthFile
from runcontrol_server.edges.auth.files import WatchedFiles
from runcontrol_server.edges.auth.identity import Identity, unauthenticated
from runcontrol_server.edges.auth.tls import Tls
from runcontrol_server.telemetry import trace_context

if TYPE_CHECKING:
    from runcontrol_server.edges.auth.jwts import JwtVerifier

_LONGEST_HEADER = 16 * 1024
_ANONYMOUS = Identity()


def _check_options(settings: Settings) -> None:
    """An option that had no effect would leave the operator thinking that the server is protected."""
    if bool(settings.tls_cert) != bool(settings.tls_key) or (settings.tls_client_ca and not settings.tls_key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    needed = settings.jwks, settings.jwt_issuer, settings.jwt_audience
    if (any(needed) or settings.jwt_user_claim) and not all(needed):
        raise StartupError("JWTs need all of --jwks, --jwt-issuer and --jwt-audience")
    if not (settings.jwt_tenant_claim and settings.jwt_write_scope):
        raise StartupError("--jwt-tenant-claim and --jwt-write-scope cannot be empty")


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
        self._trusts_network = settings.trust_network

    async def __aenter__(self) -> Self:
        if self._jwt_verifier:
            await self._jwt_verifier.keys.start()
        return self

    async def __aexit__(self, *_: object) -> None:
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
        self, headers: Mapping[str, str], *, deadline: float | None = None, certificate: str = ""
    ) -> Caller:
        """Raises `Refused` for a caller that is not let in.

        `headers` has lower-case names. `deadline` is on the monotonic clock. `certificate` is the client's,
        in PEM, if the TLS handshake has verified one.
        """
        identity = _ANONYMOUS
        if self._takes_tokens and "authorization" in headers:
            identity = await self._by_token(headers["authorization"])
        elif self.authenticates:
            identity = self._by_certificate(certificate)
        return Caller(*identity, deadline=deadline, trace=trace_context.of(headers))

    async def _by_token(self, header: str) -> Identity:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer" or len(header) > _LONGEST_HEADER:
            raise unauthenticated("The authorization header must be 'Bearer <token>', of at most 16 KiB")
        token = token.strip(" ")
        if self._auth_file and (identity := self._auth_file.get().by_token(token)):
            return identity
        if self._jwt_verifier and token.count(".") == 2:
            return await self._jwt_verifier.identify(token)
        raise unauthenticated("The token is not known")

    def _by_certificate(self, certificate: str) -> Identity:
        if not certificate:
            raise unauthenticated("The call needs a bearer token")
        from runcontrol_server.edges.auth.certificates import names_on

        try:
            names = names_on(certificate)
        except ValueError as error:
            raise unauthenticated(f"The client's certificate cannot be used: {error}") from None
        if not self._takes_tokens:
            return Identity(names[0])
        if self._auth_file and (identity := self._auth_file.get().by_certificate(names)):
            return identity
        raise unauthenticated(f"The certificate of {names[0]!r} is not listed, so the call needs a token")
