"""Finds out who is making an HTTP request."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runcontrol_server.control.caller import Caller
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.errors import error_response
from runcontrol_server.edges.http.tls import certificate_of


class Authenticate:
    """Middleware that refuses an unknown caller, and keeps a known one for `caller_of`."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            scope["runcontrol.caller"] = await self._authenticator.caller(
                dict(Headers(scope=scope)), certificate=certificate_of(scope)
            )
        except Exception as error:
            app = error_response(refusal(error))
        await app(scope, receive, send)


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["runcontrol.caller"]
    return caller
