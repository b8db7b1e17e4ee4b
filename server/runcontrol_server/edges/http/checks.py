"""What every request must pass. It keeps another site's page from driving the server."""

import ipaddress
import re
from collections.abc import Collection
from typing import Final

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.edges.http.errors import error_response

# A page can send none of these to another origin without a CORS preflight.
_CONTENT_TYPES: Final = (
    "application/json",
    "application/proto",
    "application/connect+json",
    "application/connect+proto",
)
_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]+)?")


class RequestChecks:
    """Checks Host, Origin and Content-Type."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app = app
        self._hosts = {"localhost", *hosts}
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_allowed(host):
            message = f"This server does not answer to the host {host!r}. Allow it with --allow-host"
            return error_response(Refused("PERMISSION_DENIED", message))
        # The scheme is not compared, since a proxy may have ended TLS.
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            message = f"Pages from {origin!r} may not call this server. Allow them with --allow-origin"
            return error_response(Refused("PERMISSION_DENIED", message))
        if (
            scope.get("method") == "POST"
            and content_type_of(scope) not in _CONTENT_TYPES
            and not _needs_no_type(scope, headers)
        ):
            return error_response(invalid("Content-Type", "must be application/json"), 415)
        return None

    def _is_allowed(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        # DNS rebinding needs a name, so a bare address is safe.
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._hosts or "*" in self._hosts
        return True


def _needs_no_type(scope: Scope, headers: Headers) -> bool:
    """ADK's callers make a session with an empty POST. A page that sends one is known by its Origin."""
    is_empty = headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers
    return is_empty and scope["path"].startswith(("/apps/", "/users/"))


def content_type_of(scope: Scope) -> str:
    return Headers(scope=scope).get("content-type", "").partition(";")[0].strip().lower()
