"""Every RPC over HTTP, as JSON or protobuf, by the Connect protocol."""

import re
import string
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from connectrpc.code import Code
from connectrpc.compression.gzip import GzipCompression
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf import duration_pb2, json_format
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2
from protobuf import Registry, wkt
from protobuf.wkt.google.protobuf.descriptor_pb import DescriptorProto
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.common.calls import SERVICE, Rpc, refusal, rpcs, status_of
from runcontrol_server.edges.http.guard import caller_of, content_type_of

# The library gives a handler no way to reach the request's scope.
_authenticated: ContextVar[Caller] = ContextVar("caller")
# The closing quote is optional so that one which is missing cannot make the search quadratic.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_\r\n".encode()


def _name_for_json(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        for field in message.field:
            field.json_name = re.sub("_(.)", lambda match: match[1].upper(), field.name)
        _name_for_json(message.nested_type)


def _detail_types() -> Registry:
    """The library shows a detail as readable JSON only if it is a message of its own protobuf package."""
    modules = duration_pb2, error_details_pb2
    files = [wkt.FileDescriptorProto.from_binary(it.DESCRIPTOR.serialized_pb) for it in modules]
    for file in files:
        _name_for_json(file.message_type)
    return wkt.FileDescriptorSet(file=files).to_registry()


_DETAILS = _detail_types()


def _failure(error: Exception) -> ConnectError:
    refused = refusal(error)
    details = [
        described.type.from_binary(it.value)
        for it in status_of(refused).details
        if (described := _DETAILS.message(it.TypeName()))
    ]
    return ConnectError(Code[refused.code], refused.message, details)


class _Binary:
    def name(self) -> str:
        return "proto"

    def encode(self, message: Message) -> bytes:
        return message.SerializeToString()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Message:
        try:
            return message_class.FromString(bytes(data))
        except DecodeError:
            raise _failure(invalid("request", f"is not a valid {message_class.__name__}")) from None


def _check_files(request: Message, text: str) -> None:
    """protobuf skips what is not base64, so a data URL or plain text would become other bytes."""
    start = getattr(request, "start", request)
    if not (hasattr(start, "input") and start.input.files):
        return
    given = jsontext.parse(text)
    for place, file in enumerate(given.get("start", given)["input"]["files"]):
        if file and (file.get("data") or "").rstrip("=\r\n").encode().translate(None, _BASE64):
            raise ValueError(f"input.files[{place}].data is not base64")


class _Json:
    """It refuses unknown fields: a misspelt `runId` must not turn into "whatever is running"."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Message) -> bytes:
        return json_format.MessageToJson(message, indent=None, ensure_ascii=False).encode()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Message:
        # Parsing takes microseconds for each value, on the loop that must answer Cancel.
        if len(_STRING.sub(b'"', data, limits.JSON_STRUCTURE)) > limits.JSON_STRUCTURE:
            most = limits.JSON_STRUCTURE // limits.KIB
            raise _failure(invalid("request", f"has over {most} KiB of JSON outside its strings"))
        try:
            text = data.decode("utf-8-sig")
            if not text.lstrip().startswith("{"):
                raise ValueError("it must be a JSON object")
            request = json_format.Parse(text, message_class())
            _check_files(request, text)
            return request
        except (json_format.ParseError, ValueError) as error:
            raise _failure(invalid("request", f"is not a valid {message_class.__name__}: {error}")) from None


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
            raise _failure(error) from None

    async def streaming(request: Message, context: RequestContext[Any, Any]) -> AsyncIterator[Message]:
        try:
            async with aclosing(_call(rpc, request, context)) as responses:
                async for response in responses:
                    yield rpc.response.FromString(response)
        except Exception as error:
            raise _failure(error) from None

    method = MethodInfo(
        name=rpc.name,
        service_name=SERVICE.full_name,
        input=rpc.request,
        output=rpc.response,
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if rpc.streaming else StreamType.UNARY,
    )
    return Endpoint.server_stream(method, streaming) if rpc.streaming else Endpoint.unary(method, unary)


def _misdirected(scope: Any) -> Response | None:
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
            endpoints=lambda it: {f"{self.path}/{rpc.name}": _endpoint(rpc) for rpc in rpcs(it)},
            read_max_bytes=limits.HTTP_REQUEST,
            # The fastest level, since it runs on the control plane's loop.
            compressions=[GzipCompression(level=1)],
            codecs=(_Binary(), _Json()),
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        _authenticated.set(caller_of(scope))
        await (_misdirected(scope) or super().__call__)(scope, receive, send)


def connect_route(service: Service) -> BaseRoute:
    application = _Application(service)
    return Route(f"{application.path}/{{method}}", application)
