"""What certificates say: a client's names and expiry, and whether the server's own can be used."""

import logging
import time
from contextlib import suppress
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import PublicKeyAlgorithmOID

from runcontrol_server.edges.auth.identity import checked

log = logging.getLogger("runcontrol.auth")

_KINDS = {
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
    PublicKeyAlgorithmOID.DSA: "DSA",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
}
_FOR_ALL_CLIENTS = "RSA", "secp256r1", "secp384r1"
_FOR_SOME_CLIENTS = "Ed25519", "secp521r1"
_ADVICE = "Use an RSA key of 2048 bits or more, or an EC key on P-256 or P-384"


def _kind_of_key(certificate: x509.Certificate) -> str:
    with suppress(UnsupportedAlgorithm, ValueError):
        if isinstance(key := certificate.public_key(), ec.EllipticCurvePublicKey):
            return key.curve.name
    return _KINDS.get(certificate.public_key_algorithm_oid, "unknown")


def check_server_certificate(chain: bytes) -> None:
    """Raises ValueError if gRPC cannot serve with it, and logs why clients would refuse it."""
    try:
        certificate = x509.load_pem_x509_certificates(chain)[0]
    except (ValueError, x509.InvalidVersion):
        raise ValueError("--tls-cert is not a PEM certificate or a chain of them") from None
    if (kind := _kind_of_key(certificate)) in _FOR_SOME_CLIENTS:
        log.warning("Python's gRPC clients cannot connect to a server whose key is %s. %s", kind, _ADVICE)
    elif kind not in _FOR_ALL_CLIENTS:
        raise ValueError(f"gRPC cannot use the certificate's kind of key ({kind}). {_ADVICE}")
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start.timestamp() <= time.time() <= end.timestamp():
        log.warning("Clients will refuse --tls-cert, which is valid only from %s to %s", start, end)


@lru_cache(maxsize=1024)
def expiry_of(pem: str) -> float:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc.timestamp()


@lru_cache(maxsize=1024)
def names_on(pem: str) -> tuple[str, ...]:
    """Its URIs, such as a SPIFFE id, then its DNS names, then its common name."""
    certificate = x509.load_pem_x509_certificate(pem.encode())
    found: list[str | bytes] = []
    with suppress(x509.ExtensionNotFound):
        others = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        found += others.get_values_for_type(x509.UniformResourceIdentifier)
        found += others.get_values_for_type(x509.DNSName)
    found += [name.value for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    if not found:
        raise ValueError("it has no URI, DNS name or common name")
    return tuple(checked("each name on it", name) for name in found)
