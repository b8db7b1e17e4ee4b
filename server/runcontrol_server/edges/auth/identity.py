"""What a credential says about its holder."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused


class Identity(NamedTuple):
    name: str = ""
    tenant: str = ""
    user_id: str = ""
    read_only: bool = False


class Grant(NamedTuple):
    """A credential that was let in."""

    identity: Identity
    # Says why the credential no longer holds, or gives "" while it does.
    lapse: Callable[[], str] = str


class Lapsed(Refused):
    """The credential is genuine but no longer holds, so it is no guess."""

    def __init__(self, message: str) -> None:
        super().__init__("UNAUTHENTICATED", message)


def checked(what: str, value: object) -> str:
    """An empty tenant or user would widen what the caller reaches, so none is taken."""
    if not (isinstance(value, str) and value and value.isprintable() and len(value.encode()) <= limits.ID):
        raise ValueError(f"{what} must be printable text of 1 to {limits.ID} bytes")
    return value


def digest_of(token: str) -> bytes:
    """Tokens are looked up by this, so that the time of a look-up says nothing of them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def unauthenticated(message: str) -> Refused:
    return Refused("UNAUTHENTICATED", message)
