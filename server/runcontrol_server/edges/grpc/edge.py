"""The gRPC server, with health checking and reflection."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import cannot_listen, invalid
from runcontrol_server.contract.settings import Listen
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.auth.tls import Tls
from runcontrol_server.edges.common.errors import refusal, status_of
from runcontrol_server.edges.common.rpcs import SERVICE, Rpc, rpcs

log = logging.getLogger("runcontrol.edge")

Context = grpc.aio.ServicerContext[Any, Any]

_OPTIONS = {
    # Two servers must not share a port unnoticed.
    "grpc.so_reuseport": 0,
    # A little over the limit, which leaves room for the request's other fields.
    "grpc.max_receive_message_length": limits.REQUEST + 64 * limits.KIB,
    # Past 8 KiB, gRPC refuses a share of the calls at random, and a JWT with many groups is longer.
    "grpc.max_metadata_size": 32 * limits.KIB,
    # A client that is dropped for its pings would have its run cancelled.
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_permit_without_calls": 1,
    # A peer that vanishes is noticed within 20 s, and its runs are stopped.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # By default a burst of calls fails as a bare CANCELLED, and Cancel would be among them.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}
_REFLECTION = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)
# This health service is SERVING while the loop answers, since a restart cannot bring a database back.
_LIVENESS = "liveness"


async def _caller(authenticator: Authenticator, context: Context) -> Caller:
    remaining = context.time_remaining()
    deadline = None if remaining is None else time.monotonic() + remaining
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    certificate = b""
    if authenticator.tls and authenticator.tls.mutual:
        certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
    return await authenticator.caller(headers, deadline=deadline, certificate=certificate.decode())


def _parse(rpc: Rpc, data: bytes) -> Message:
    try:
        return rpc.request.FromString(data)
    except DecodeError:
        raise invalid(
            "request", f"is not a valid {rpc.request.__name__}, or has text that is not UTF-8"
        ) from None


async def _abort(context: Context, error: Exception) -> NoReturn:
    refused = refusal(error)
    details = ("grpc-status-details-bin", status_of(refused).SerializeToString())
    await context.abort(grpc.StatusCode[refused.code], refused.message, (details,))


def _handler(rpc: Rpc, authenticator: Authenticator) -> "grpc.RpcMethodHandler[Any, Any]":
    async def unary(data: bytes, context: Context) -> bytes:
        try:
            caller = await _caller(authenticator, context)
            response: Message = await rpc.call(_parse(rpc, data), caller)
        except Exception as error:
            await _abort(context, error)
        return response.SerializeToString()

    async def streaming(data: bytes, context: Context) -> None:
        try:
            caller = await _caller(authenticator, context)
            async with aclosing(rpc.call(_parse(rpc, data), caller)) as responses:
                async for response in responses:
                    try:
                        await context.write(response)
                    except (grpc.aio.InternalError, grpc.aio.BaseError):
                        # The caller left while the write was waiting.
                        return
        except Exception as error:
            await _abort(context, error)

    if rpc.streaming:
        return grpc.unary_stream_rpc_method_handler(streaming)
    return grpc.unary_unary_rpc_method_handler(unary)


def _reflection(authenticator: Authenticator) -> "grpc.RpcMethodHandler[Any, Any]":
    # It is Any because the type stubs declare its async generator as a coroutine.
    reflector: Any = reflection.aio.ReflectionServicer(
        [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    async def describe(requests: Any, context: Any) -> AsyncIterator[Any]:
        try:
            await _caller(authenticator, context)
        except Exception as error:
            await _abort(context, error)
        async for response in reflector.ServerReflectionInfo(requests, context):
            yield response

    return grpc.stream_stream_rpc_method_handler(
        describe,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )


def _bind(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    try:
        return (
            server.add_secure_port(address, tls.grpc_credentials())
            if tls
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise cannot_listen(address) from None


class GrpcEdge:
    def __init__(
        self, service: Service, authenticator: Authenticator, address: str, probes: Listen | None
    ) -> None:
        """`probes` serves health alone and in clear text, for a prober that has no TLS or no certificate."""
        server = grpc.aio.server(options=list(_OPTIONS.items()))
        handlers = {rpc.name: _handler(rpc, authenticator) for rpc in rpcs(service)}
        # The two versions of reflection have the same messages.
        describe = {"ServerReflectionInfo": _reflection(authenticator)}
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(SERVICE.full_name, handlers),
                *(grpc.method_handlers_generic_handler(name, describe) for name in _REFLECTION),
            ]
        )
        self.port = _bind(server, address, authenticator.tls)
        self._servers = [server]
        if probes:
            self._servers.append(grpc.aio.server(options=[("grpc.so_reuseport", 0)]))
            port = _bind(self._servers[-1], str(probes), None)
            log.info("Health checks are also at %s", replace(probes, port=port))
        self._health = health.aio.HealthServicer()
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def start(self) -> None:
        await self._health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            await server.start()

    async def set_health(self, serving: bool) -> None:
        status = (
            health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        )
        for name in "", SERVICE.full_name:
            await self._health.set(name, status)

    async def stop(self) -> None:
        """Runs are drained first, so this waits only for the last responses to go out."""
        await asyncio.gather(*(server.stop(0.5) for server in self._servers))
