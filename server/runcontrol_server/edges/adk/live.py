"""ADK's /run_live WebSocket, on the LiveRun RPC."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Final

import msgspec
from pydantic import ValidationError
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.settings import Settings
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.call import Call
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk import runs
from runcontrol_server.edges.adk.endpoint import options_of
from runcontrol_server.edges.adk.live_events import LiveEvents
from runcontrol_server.edges.adk.live_requests import INVALID, POLICY, Close, Query, frames_of
from runcontrol_server.edges.adk.replies import Problem, Reply, problem_of
from runcontrol_server.edges.adk.request import Request
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.connection import connection_of

# The largest message. Its frame is in base64.
LARGEST_MESSAGE: Final = limits.LIVE_FRAME * 3 // 2

# A browser cannot set a header, so it offers two subprotocols: this one, and then its token.
_BEARER: Final = "bearer"
_NO_SESSION, _FAILED, _RESTARTING, _TRY_LATER = 1002, 1011, 1012, 1013
_CLOSE_CODES: Final = {
    "SESSION_NOT_FOUND": _NO_SESSION,
    "SHUTTING_DOWN": _RESTARTING,
    "SESSION_BUSY": _TRY_LATER,
    "FRAMES_LIMITED": POLICY,
    "INVALID_ARGUMENT": INVALID,
    "UNAUTHENTICATED": POLICY,
    "PERMISSION_DENIED": POLICY,
    "FAILED_PRECONDITION": POLICY,
    "RESOURCE_EXHAUSTED": _TRY_LATER,
    "UNAVAILABLE": _TRY_LATER,
}
_LONGEST_REASON: Final = 123
# The seconds that an agent has to end, once its caller has left between two exchanges.
_TIME_TO_END: Final = 2
# What waits unsent in each of the two buffers. Beyond them, a slow reader loses old audio.
_UNSENT: Final = 16 * limits.KIB


class LiveEndpoint:
    """It gets every WebSocket, since the other routes and their middleware know only plain HTTP."""

    def __init__(
        self, service: Service, authenticator: Authenticator, budgets: Budgets, settings: Settings
    ) -> None:
        self._service = service
        self._authenticator = authenticator
        self._budgets = budgets
        self._options = options_of(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        websocket, call = WebSocket(scope, receive, send), Call(self._budgets)
        try:
            with suppress(WebSocketDisconnect):
                await self._serve(websocket, call, send)
        finally:
            self._authenticator.forget(call)
            call.close()

    async def _serve(self, websocket: WebSocket, call: Call, send: Send) -> None:
        try:
            with call:
                request, query = await self._admit(websocket, call, send)
        except Exception as error:
            problem = problem_of(error)
            await websocket.send_denial_response(JSONResponse({"detail": problem.detail}, problem.status))
            return
        await websocket.accept(_BEARER if _BEARER in websocket.scope["subprotocols"] else None)
        transport = connection_of(websocket.scope).transport
        transport.set_write_buffer_limits(_UNSENT)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
        close = Close(1000, "")
        try:
            with call:
                await self._relay(websocket, request, query)
        except (WebSocketDisconnect, TimeoutError):
            return
        except Exception as error:
            close = _close_for(error)
        if websocket.client_state is WebSocketState.CONNECTED:
            await websocket.close(close.code, close.reason.encode()[:_LONGEST_REASON].decode(errors="ignore"))

    async def _admit(self, websocket: WebSocket, call: Call, send: Send) -> tuple[Request, Query]:
        scope, headers = websocket.scope, dict(websocket.headers)
        connection, offered = connection_of(scope), scope["subprotocols"]
        if len(offered) == 2 and offered[0] == _BEARER:
            headers.setdefault("authorization", f"Bearer {offered[1]}")
        caller = scope["runcontrol.caller"] = await self._authenticator.caller(
            headers, call, connection.peer, certificate=connection.certificate, lasts=True
        )
        # ADK answers each of these with 403.
        if scope["path"] != "/run_live":
            raise Problem(403, "Only /run_live is a WebSocket")
        try:
            query = Query.of(websocket.query_params)
        except ValidationError as error:
            problem = error.errors()[0]
            raise Problem(403, f"The query parameter {problem['loc'][0]}: {problem['msg']}") from None
        caller.must_write()
        caller.user(query.user_id)
        request = Request(
            self._service, caller, self._options, Reply(scope, send), websocket.query_params, b""
        )
        request.app = query.app_name or await request.default_app()
        request.user, request.session = query.user_id, query.session_id
        if not request.app:
            raise Problem(403, "app_name query parameter is required when ADK_DEFAULT_APP_NAME is not set")
        return request, query

    async def _relay(self, websocket: WebSocket, request: Request, query: Query) -> None:
        settings_json = query.settings_json()
        session = await runs.session_to_run_in(request)
        opening = api.LiveOpen(
            session_id=session.session_id,
            agent=request.app,
            user_id=request.user,
            settings_json=settings_json,
        )
        events = LiveEvents(request.app, speaks="TEXT" not in query.modalities)
        async with asyncio.timeout(None) as leaving:
            requests = _requests(opening, websocket, events, leaving)
            responses = self._service.live_run(requests, request.caller, vetted=frozenset({"live"}))
            async with aclosing(responses):
                async for response in responses:
                    for event in events.of(live.LiveRunResponse.FromString(response)):
                        if leaving.when() is None:
                            await websocket.send_text(msgspec.json.encode(event).decode())


async def _requests(
    opening: api.LiveOpen, websocket: WebSocket, events: LiveEvents, leaving: asyncio.Timeout
) -> AsyncIterator[api.LiveRunRequest]:
    yield api.LiveRunRequest(open=opening)
    while (message := await websocket.receive())["type"] == "websocket.receive":
        if message.get("text") is None:
            raise Close(_FAILED, "A live request must be a text message")
        for frame in frames_of(message["text"]):
            yield api.LiveRunRequest(frame=frame)
    if events.in_exchange:
        raise WebSocketDisconnect
    # Most calls end this way. An agent that ends by itself can still store what its last callbacks write.
    leaving.reschedule(asyncio.get_running_loop().time() + _TIME_TO_END)
    for frame in frames_of('{"close": true}'):
        yield api.LiveRunRequest(frame=frame)


def _close_for(error: Exception) -> Close:
    if isinstance(error, Close):
        return error
    if isinstance(error, Problem):
        is_missing = str(error.detail).startswith("Session not found")
        return Close(_NO_SESSION, "Session not found") if is_missing else Close(POLICY, str(error.detail))
    refused = refusal(error)
    return Close(_CLOSE_CODES.get(refused.reason) or _CLOSE_CODES.get(refused.code, _FAILED), refused.message)
