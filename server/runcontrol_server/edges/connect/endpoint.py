"""POST /runcontrol.v1.RunControl/{method}."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from connectrpc.compression.gzip import GzipCompression
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf.message import Message
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import Scope

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.common.rpcs import SERVICE, UPLOADS, Rpc, check_size, rpcs
from runcontrol_server.edges.connect.codecs import BinaryCodec, Body, JsonCodec
from runcontrol_server.edges.connect.errors import connect_error
from runcontrol_server.edges.http.admission import caller_of
from runcontrol_server.edges.http.checks import content_type_of
from runcontrol_server.edges.http.connection import connection_of

# The library gives a handler no way to reach the request's scope.
_scope: ContextVar[Scope] = ContextVar("scope")


def _begin(rpc: Rpc, body: Body, caller: Caller, context: RequestContext[Any, Any]) -> Any:
    """The RPC's coroutine or generator. Only that holds the request, so that it can let go of it."""
    if rpc.two_way:
        raise Refused("NEEDS_GRPC", f"{rpc.name} streams both ways, which HTTP/1 cannot. Use the gRPC port")
    upload = rpc.name in UPLOADS
    request = body.take(rpc.request, caller.call.request if upload else None)
    # The limit on the body leaves room for base64, so the message has to be held to gRPC's.
    check_size(request.ByteSize(), upload)
    if not upload:
        caller.call.request.release()
    if (left := context.timeout_ms) is not None:
        caller = replace(caller, deadline=time.monotonic() + left / 1000)
    return rpc.call(request, caller) if rpc.streaming else rpc.answer(request, caller)


def _endpoint(rpc: Rpc) -> Any:
    """The library cancels a handler whose caller has left or whose deadline has passed."""

    async def unary(body: Any, context: RequestContext[Any, Any]) -> Any:
        caller = caller_of(_scope.get())
        try:
            with caller.call if rpc.lasts else nullcontext():
                return await _begin(rpc, body, caller, context)
        except Exception as error:
            raise connect_error(error) from None

    async def streaming(body: Any, context: RequestContext[Any, Any]) -> AsyncIterator[Message]:
        caller, connection = caller_of(_scope.get()), connection_of(_scope.get())
        try:
            with caller.call:
                async with aclosing(_begin(rpc, body, caller, context)) as responses:
                    async for response in responses:
                        yield rpc.response.FromString(response)
                        # Waiting here, and not in the library, is what lets the call be cut off by name.
                        await connection.sent(caller.call)
        except Exception as error:
            raise connect_error(error) from None

    method = MethodInfo(
        name=rpc.name,
        service_name=SERVICE.full_name,
        input=rpc.request,
        output=rpc.response,
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if rpc.streaming else StreamType.UNARY,
    )
    return Endpoint.server_stream(method, streaming) if rpc.streaming else Endpoint.unary(method, unary)


def _routing_error(scope: Any) -> Response | None:
    """The library gives these statuses with no body, so curl would print nothing."""
    name = scope["path_params"]["method"]
    if not (method := SERVICE.methods_by_name.get(name)):
        return PlainTextResponse(f"There is no RPC {name!r}\n", 404)
    if method.client_streaming and content_type_of(scope) == "application/json":
        return PlainTextResponse(f"{name} streams both ways, so it needs the gRPC port\n", 501)
    if method.server_streaming and content_type_of(scope) == "application/json":
        return PlainTextResponse(f"{name} streams, so it takes application/connect+json\n", 415)
    return None


class _Application(ConnectASGIApplication[Service]):
    @property
    def path(self) -> str:
        return f"/{SERVICE.full_name}"

    def __init__(self, service: Service) -> None:
        super().__init__(
            service=service,
            endpoints=lambda served: {f"{self.path}/{rpc.name}": _endpoint(rpc) for rpc in rpcs(served)},
            read_max_bytes=limits.HTTP_REQUEST,
            # The fastest level, since it runs on the control plane's loop.
            compressions=[GzipCompression(level=1)],
            codecs=(BinaryCodec(), JsonCodec()),
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        _scope.set(scope)
        await (_routing_error(scope) or super().__call__)(scope, receive, send)


def connect_route(service: Service) -> BaseRoute:
    application = _Application(service)
    return Route(f"{application.path}/{{method}}", application)
