"""The handlers of gRPC calls.

Each is registered as taking a stream of requests, which is the same on the wire. gRPC then leaves it to the
handler to read the request, so a caller is authenticated, and waits for room, with its request unread.
"""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.call import Call
from runcontrol_server.control.caller import Caller
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.common.errors import refusal, status_of
from runcontrol_server.edges.common.rpcs import UPLOADS, Rpc, parse
from runcontrol_server.edges.grpc.intake import Expected, Intake

Context = grpc.aio.ServicerContext[Any, Any]

# A client sends this header with a request of over 64 KiB, which then waits its turn.
_LARGE_REQUEST = "runcontrol-large-request"
# What a write raises if the caller left while it was waiting.
_CALLER_LEFT = grpc.aio.InternalError, grpc.aio.BaseError


async def _abort(context: Context, error: Exception) -> NoReturn:
    refused = refusal(error)
    details = ("grpc-status-details-bin", status_of(refused).SerializeToString())
    await context.abort(grpc.StatusCode[refused.code], refused.message, (details,))


async def _write_all(context: Context, call: Call, responses: AsyncIterator[bytes]) -> None:
    first = True
    async for response in responses:
        large = len(response) > limits.SMALL
        try:
            if first:
                first = False
                # If the write that carries the headers is cancelled, gRPC can send no status afterwards.
                with call.shielded():
                    await (context.send_initial_metadata(()) if large else context.write(response))
                if not large:
                    continue
            if large or call.response.size:
                call.pace.expect(len(response), call.end_for_slowness)
                await context.write(response)
                call.pace.rest()
            else:
                await context.write(response)
        except _CALLER_LEFT:
            return


class Handlers:
    def __init__(self, authenticator: Authenticator, budgets: Budgets, intake: Intake) -> None:
        self._authenticator = authenticator
        self._budgets = budgets
        self._intake = intake

    async def _caller(self, context: Context, headers: dict[str, Any], call: Call, lasts: bool) -> Caller:
        remaining = context.time_remaining()
        deadline = None if remaining is None else time.monotonic() + remaining
        certificate = b""
        if self._authenticator.tls and self._authenticator.tls.mutual:
            certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
        return await self._authenticator.caller(
            headers, call, context.peer, deadline=deadline, certificate=certificate.decode(), lasts=lasts
        )

    async def _request(self, context: Context, call: Call, kind: type[Message], expected: Expected) -> Any:
        data = await self._intake.read(context, call, expected)
        if data is grpc.aio.EOF:
            raise invalid("request", "is missing")
        return parse(kind, data)

    async def _requests(self, context: Context, call: Call, kind: type[Message]) -> AsyncIterator[Message]:
        yield await self._request(context, call, kind, Expected.SMALL)
        # These reads last as long as the call, so they cannot have slots. The workers bound their number.
        while (data := await context.read()) is not grpc.aio.EOF:
            yield parse(kind, data)

    def of(self, rpc: Rpc) -> "grpc.RpcMethodHandler[Any, Any]":
        upload, lasts = rpc.name in UPLOADS, rpc.lasts

        async def begin(context: Context, call: Call) -> Any:
            """The RPC's coroutine or generator. Only that holds the request, so that it can let go of it."""
            headers: dict[str, Any] = dict(context.invocation_metadata() or ())
            caller = await self._caller(context, headers, call, lasts)
            if rpc.two_way:
                return rpc.call(self._requests(context, call, rpc.request), caller)
            expected = Expected.SMALL
            if upload:
                expected = Expected.LARGE if _LARGE_REQUEST in headers else Expected.ANY_SIZE
            request = await self._request(context, call, rpc.request, expected)
            return rpc.call(request, caller) if rpc.streaming else rpc.answer(request, caller)

        async def unary(_: object, context: Context) -> bytes:
            call = Call(self._budgets)
            try:
                with call:
                    response: Message = await (await begin(context, call))
            except BaseException as error:
                call.close()
                if isinstance(error, Exception):
                    await _abort(context, error)
                raise
            finally:
                self._authenticator.forget(call)
            if call.response.size:
                context.add_done_callback(lambda _: call.close())  # type: ignore[arg-type]
            else:
                call.close()
            return response.SerializeToString()

        async def streaming(_: object, context: Context) -> None:
            call = Call(self._budgets)
            try:
                with call:
                    async with aclosing(await begin(context, call)) as responses:
                        await _write_all(context, call, responses)
            except Exception as error:
                await _abort(context, error)
            finally:
                self._authenticator.forget(call)
                call.close()

        if rpc.streaming:
            return grpc.stream_stream_rpc_method_handler(streaming)
        return grpc.stream_unary_rpc_method_handler(unary)

    def health(self, servicer: Any) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        """Anyone may ask, so these requests too are read within bounds."""

        async def request_of(context: Context) -> Any:
            call = Call(self._budgets)
            try:
                with call:
                    return await self._request(context, call, health_pb2.HealthCheckRequest, Expected.HEALTH)
            except Exception as error:
                await _abort(context, error)

        async def check(_: object, context: Context) -> Any:
            return await servicer.Check(await request_of(context), context)

        async def watch(_: object, context: Context) -> None:
            await servicer.Watch(await request_of(context), context)

        serialize = health_pb2.HealthCheckResponse.SerializeToString
        return {
            "Check": grpc.stream_unary_rpc_method_handler(check, None, serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, None, serialize),
        }

    def reflection(self, servicer: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        async def requests(context: Context, call: Call) -> AsyncIterator[Message]:
            while (data := await self._intake.read(context, call, Expected.SMALL)) is not grpc.aio.EOF:
                yield parse(reflection_pb2.ServerReflectionRequest, data)

        async def describe(_: object, context: Context) -> None:
            call = Call(self._budgets)
            try:
                with call:
                    await self._caller(context, dict(context.invocation_metadata() or ()), call, lasts=True)
                    answers = servicer.ServerReflectionInfo(requests(context, call), context)
                    await _write_all(context, call, (answer.SerializeToString() async for answer in answers))
            except Exception as error:
                await _abort(context, error)
            finally:
                self._authenticator.forget(call)

        return grpc.stream_stream_rpc_method_handler(describe)
