"""One set of TLS files for both edges. A new connection gets what the files hold now."""

import ssl
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from runcontrol_server.edges.auth.files import WatchedFiles

_CAUSES = {
    "KEY_VALUES_MISMATCH": "the key is not the certificate's. In a chain, the server's own must come first",
    "NO_CERTIFICATE_ASSIGNED": "the key is not the certificate's, nor of the same kind",
    "EE_KEY_TOO_SMALL": "the key is too short. An RSA key needs 2048 bits or more",
    "CA_KEY_TOO_SMALL": "an authority in the chain has a key that is too short",
    "CA_MD_TOO_WEAK": "a certificate is signed with a digest that is too weak, such as SHA-1",
}


class _Loaded(NamedTuple):
    context: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration


def _no_passphrase() -> NoReturn:
    raise ValueError("the key is encrypted, and must not be")


def _read(path: Path) -> bytes:
    """Python's `ssl` skips a byte order mark, and gRPC does not."""
    return path.read_bytes().replace(BOM_UTF8, b"")


def _load(cert: Path, key: Path, client_ca: Path | None) -> _Loaded:
    """It says what is wrong with the files, where gRPC would only fail to listen."""
    # cryptography would slow the start of every server.
    from runcontrol_server.edges.auth.certificates import check_server_certificate

    pair, roots = (_read(key), _read(cert)), _read(client_ca) if client_ca else None
    check_server_certificate(pair[1])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, _no_passphrase)
    except ssl.SSLError as error:
        raise ValueError(_CAUSES.get(error.reason, "--tls-key has no PEM private key")) from None
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise ValueError("--tls-client-ca has no PEM certificate") from None
        # A resumed session would skip the check against authorities that have changed since.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET
    return _Loaded(context, grpc.ssl_server_certificate_configuration([pair], roots))


class Tls:
    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self.mutual = client_ca is not None
        self._files = WatchedFiles(lambda: _load(cert, key, client_ca), *filter(None, (cert, key, client_ca)))

    def grpc_credentials(self) -> grpc.ServerCredentials:
        given = self._files.get()

        def changed() -> Any:
            nonlocal given
            last, given = given, self._files.get()
            return None if given is last else given.for_grpc

        return grpc.dynamic_ssl_server_credentials(given.for_grpc, changed, self.mutual)

    def http_context(self) -> ssl.SSLContext:
        def use_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._files.get().context

        context = self._files.get().context
        # It is called in every handshake, whether or not the client names a server.
        context.sni_callback = use_latest
        return context
