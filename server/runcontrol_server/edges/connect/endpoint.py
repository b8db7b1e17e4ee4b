"""POST /runcontrol.v1.RunControl/{method}."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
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

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.common.rpcs import SERVICE, Rpc, rpcs
from runcontrol_server.edges.connect.codecs import BinaryCodec, JsonCodec
from runcontrol_server.edges.connect.errors import connect_error
from runcontrol_server.edges.http.authentication import caller_of
from runcontrol_server.edges.http.checks import content_type_of

# The library gives a handler no way to reach the request's scope.
_authenticated: ContextVar[Caller] = ContextVar("caller")


def _call(rpc: Rpc, request: Message, context: RequestContext[Any, Any]) -> Any:
    # The limit on the body leaves room for base64, so the message has to be held to gRPC's.
    if request.ByteSize() > limits.REQUEST + 64 * limits.KIB:
        raise invalid("request", f"is over {limits.REQUEST // limits.MIB} MiB")
    left = context.timeout_ms
    deadline = None if left is None else time.monotonic() + left / 1000
    return rpc.call(request, replace(_authenticated.get(), deadline=deadline))


def _endpoint(rpc: Rpc) -> Any:
    """The library cancels a handler whose caller has left or whose deadline has passed."""

    async def unary(request: Message, context: RequestContext[Any, Any]) -> Any:
        try:
            return await _call(rpc, request, context)
        except Exception as error:
            raise connect_error(error) from None

    async def streaming(request: Message, context: RequestContext[Any, Any]) -> AsyncIterator[Message]:
        try:
            async with aclosing(_call(rpc, request, context)) as responses:
                async for response in responses:
                    yield rpc.response.FromString(response)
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
        _authenticated.set(caller_of(scope))
        await (_routing_error(scope) or super().__call__)(scope, receive, send)


def connect_route(service: Service) -> BaseRoute:
    application = _Application(service)
    return Route(f"{application.path}/{{method}}", application)
