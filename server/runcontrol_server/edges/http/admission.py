"""Lets an HTTP request in: finds out who is calling, and only then reads the body, within the budget."""

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import too_large
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.call import Call
from runcontrol_server.control.caller import Caller
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.connection import connection_of
from runcontrol_server.edges.http.errors import error_response


async def _body(receive: Receive, call: Call, length: int) -> bytes:
    """`length` is 0 if the request does not give it. Such a body needs room only once it proves large."""
    chunks, size, next_check, more = [], 0, 0, True
    while more:
        if max(size, length) > limits.HTTP_REQUEST:
            raise too_large("body", limits.HTTP_REQUEST)
        if max(size, length) > limits.SMALL and size >= next_check:
            call.pace.rest()
            await call.request.hold(length or limits.HTTP_REQUEST)
            next_check = size + limits.HTTP_PIECE
            call.pace.expect(limits.HTTP_PIECE, call.end_for_slowness)
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message["body"])
        size, more = size + len(chunks[-1]), message["more_body"]
    call.pace.rest()
    if size > limits.HTTP_REQUEST:
        raise too_large("body", limits.HTTP_REQUEST)
    await call.request.hold(size)
    return b"".join(chunks)


class Admit:
    """Middleware. The application gets the whole body from its first `receive`, and the `caller_of`."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, budgets: Budgets) -> None:
        self._app = app
        self._authenticator = authenticator
        self._budgets = budgets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, connection, headers = Call(self._budgets), connection_of(scope), dict(Headers(scope=scope))
        unread: list[bytes] = []

        async def receive_whole() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def send_paced(message: Message) -> None:
            await connection.sent(call)
            await send(message)

        app = self._app
        try:
            try:
                with call:
                    scope["runcontrol.caller"] = await self._authenticator.caller(
                        headers, call, connection.peer, certificate=connection.certificate, lasts=True
                    )
                    unread.append(await _body(receive, call, int(headers.get("content-length", 0))))
            except ClientDisconnect:
                return
            except Exception as error:
                refused = refusal(error)
                app = response = error_response(refused, 413 if refused.reason == "INVALID_FIELD" else 0)
                if connection.certificate and refused.code == "UNAUTHENTICATED":
                    # Only a new connection can bring a new certificate.
                    response.headers["connection"] = "close"
            await app(scope, receive_whole, send_paced)
            call.request.release()
            await connection.sent(call)
        finally:
            self._authenticator.forget(call)
            call.close()


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope["runcontrol.caller"]
    return caller
