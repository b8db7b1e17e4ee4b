"""What a verified JWT's claims say about its holder."""

import json
from collections.abc import Iterable
from typing import Any

from runcontrol_server.contract.settings import Settings
from runcontrol_server.edges.auth.identity import Identity, checked

# Issuers differ in where they put scopes. Each of these is a list, or one text with spaces between them.
_SCOPE_CLAIMS = "scope", "scp", "roles"
_WRITE_SCOPE = "runcontrol:write"


def _find(claims: object, name: str) -> Any:
    """Dots lead into nested claims. A claim's own name can have dots too, as `kubernetes.io` has."""
    if not isinstance(claims, dict):
        return None
    if name in claims:
        # Some issuers let a user enter any address, and only mark it.
        return None if name == "email" and claims.get("email_verified") in (False, "false") else claims[name]
    nested = (_find(claims[key], name[len(key) + 1 :]) for key in claims if name.startswith(f"{key}."))
    return next((value for value in nested if value is not None), None)


def _as_text(value: object) -> object:
    """An option is text, but claims such as Firebase's `admin: true` and numeric group ids are not."""
    return json.dumps(value) if isinstance(value, int) else value


def _matches(claims: dict[str, Any], rules: Iterable[tuple[str, str]]) -> bool:
    for name, wanted in rules:
        value = _find(claims, name)
        if isinstance(value, str) and name in _SCOPE_CLAIMS:
            value = value.split(" ")
        if (value and wanted == "*") or wanted in map(
            _as_text, value if isinstance(value, list) else [value]
        ):
            return True
    return False


def identity_of(claims: dict[str, Any], settings: Settings) -> Identity:
    """Raises ValueError for a token that is not let in."""

    def text(name: str) -> str:
        return checked(f"its claim {name!r}", _find(claims, name))

    scope = settings.jwt_write_scope or _WRITE_SCOPE
    writes = _matches(claims, settings.jwt_writer or [(name, scope) for name in _SCOPE_CLAIMS])
    # Google and Kubernetes give anyone a token for any audience, so those who are not listed get nothing.
    if (settings.jwt_writer or settings.jwt_reader) and not (writes or _matches(claims, settings.jwt_reader)):
        raise ValueError("its holder is neither a writer nor a reader of this server")
    user = settings.jwt_user_claim or "sub"
    if user == "none":
        # A service can still be given a token that is narrowed to one user.
        user = "user_id" if "user_id" in claims else ""
    return Identity(
        text("sub"),
        "" if settings.jwt_tenant_claim == "none" else text(settings.jwt_tenant_claim),
        user and text(user),
        not writes,
    )
