"""The names and the expiry of a client's certificate."""

from contextlib import suppress
from functools import lru_cache

from cryptography import x509

from runcontrol_server.edges.auth.identity import checked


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
