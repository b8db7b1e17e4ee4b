"""One set of TLS files for both edges. A new connection gets what the files hold now."""

import ssl
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from runcontrol_server.edges.auth.files import WatchedFiles


class _Loaded(NamedTuple):
    context: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration


def _no_passphrase() -> NoReturn:
    raise ValueError("the key is encrypted, and must not be")


def _read(path: Path) -> bytes:
    """Python's `ssl` skips a byte order mark, and gRPC does not."""
    return path.read_bytes().replace(BOM_UTF8, b"")


def _load(cert: Path, key: Path, client_ca: Path | None) -> _Loaded:
    """Python's `ssl` says what is wrong with the files. gRPC would only fail to listen."""
    pair, roots = (_read(key), _read(cert)), _read(client_ca) if client_ca else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, _no_passphrase)
    except ssl.SSLError as error:
        mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        raise ValueError(
            "the key is not the certificate's" if mismatch else "they are not a PEM certificate and its key"
        ) from None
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
