"""Serves the console's files."""

from pathlib import Path
from typing import Final

from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_POLICY: Final = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS: Final = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    # After an upgrade, cached modules must not mix with new ones.
    "cache-control": "no-cache",
}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def console_routes() -> list[BaseRoute]:
    # Some installers fill a package with links into their cache.
    files = _Files(directory=Path(__file__).parent / "static", html=True, follow_symlink=True)
    # The page names its files relative to the root, so it would be empty at any other address.
    elsewhere = {"/console": "./", "/console/": "../", "/console/index.html": "../"}
    redirects = [Route(path, RedirectResponse(root)) for path, root in elsewhere.items()]
    return [Route("/", files), *redirects, Mount("/console", files)]
