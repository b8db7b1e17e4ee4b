"""The routes that start a run: /run, /run_sse, and adding a session to memory."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from uuid import uuid4

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.adapters.common import adk_rest
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.edges.adk import bodies, sessions, wire
from runcontrol_server.edges.adk.events import Events, aborted
from runcontrol_server.edges.adk.inputs import Start
from runcontrol_server.edges.adk.replies import Problem
from runcontrol_server.edges.adk.request import Request
from runcontrol_server.edges.common.errors import refusal

Responses = AsyncGenerator[bytes, None]

_decode_partials = msgspec.json.Decoder(adk_rest.Partials).decode


class _Relayed:
    """Takes ADK's events out of a run's. The worker has put them in their final form."""

    def __init__(self) -> None:
        self.run = pb.Run()
        self._has_returned = False
        self._shared = b""
        self._pieces: list[str] = []

    @property
    def failure(self) -> pb.Failure | None:
        """None too for one that ADK has told of in an event, such as a reply that was blocked."""
        is_told = self._has_returned and self.run.failure.code in ("AGENT_ERROR", "PROVIDER_ERROR")
        return self.run.failure if self.run.HasField("failure") and not is_told else None

    def events(self, response: bytes) -> list[bytes]:
        found = []
        for event in api.StartRunResponse.FromString(response).events:
            kind = event.WhichOneof("kind")
            if kind == "custom":
                found += self._of_custom(event.custom.name, event.custom.value_json)
            elif kind == "run_ended":
                self.run.CopyFrom(event.run_ended)
        return found

    def _of_custom(self, name: str, value: str) -> list[bytes]:
        if name == adk_rest.EVENT:
            return [value.encode()]
        if name == adk_rest.PARTIALS:
            partials = _decode_partials(value)
            if partials.shared:
                self._shared = b"," + bytes(partials.shared)[1:]
            return [bytes(response)[:-1] + self._shared for response in partials.responses]
        if name == adk_rest.PIECE:
            piece = msgspec.json.decode(value, type=adk_rest.Piece)
            # A crash may have cut off the pieces before this one.
            self._pieces = [piece.text] if piece.first else [*self._pieces, piece.text]
            if piece.last:
                whole, self._pieces = "".join(self._pieces), []
                return [whole.encode()]
        self._has_returned |= name == adk_rest.RETURNED
        return []


async def _start(request: Request, *, may_stream: bool) -> tuple[Responses, bool]:
    """Also tells whether a stream is to send an event's artifacts apart from its content, as ADK does."""
    body = await request.body(bodies.RunAgent)
    request.app = body.app_name or await request.default_app()
    if not request.app:
        raise Problem(400, "app_name is required when ADK_DEFAULT_APP_NAME is not set")
    request.caller.must_write()
    request.caller.user(body.user_id)
    request.user, request.session = body.user_id, body.session_id
    session = await session_to_run_in(request)
    parts = (body.new_message and body.new_message.parts) or ()
    if session.active_run_id and any(part.function_response for part in parts):
        # A caller can answer a call as soon as it sees it, and the interrupt opens only as the run ends.
        await request.wait_for_end(session.session_id, session.active_run_id)
        session = await request.get_session()
    start = Start(request, session)
    await start.take(body)
    start.command.streaming = (
        api.STREAMING_TOKENS if may_stream and body.streaming else api.STREAMING_MESSAGES
    )
    responses = request.service.start_run(start.command, request.caller, start.native_json)
    return responses, not body.function_call_event_id


async def session_to_run_in(request: Request) -> pb.Session:
    if found := await request.find_session():
        return found
    await request.check_app()
    if not (request.options.auto_create_session and request.session.strip()):
        raise Problem(404, f"Session not found: {request.session}")
    try:
        return await sessions.new_session(request)
    except Problem:
        # Another request has made it meanwhile.
        return await request.get_session()


async def _ending(request: Request, run: pb.Run) -> list[bytes]:
    """The events with which ADK closes an invocation that was aborted."""
    if run.status != pb.RUN_STATUS_CANCELLED:
        return []
    marks, found = aborted(run), []
    # The stop may have been that of a deletion.
    with suppress(Refused):
        async with aclosing(
            Events(request.service, run.session_id, request.caller).read(run.run_id)
        ) as events:
            found = [event async for _, event in events if event.get("errorCode") == marks["error_code"]]
    if not found:
        found = [wire.public_event(wire.new_event(str(uuid4()), run.run_id, run.agent, time.time(), **marks))]
    return [msgspec.json.encode(event) for event in found]


async def run(request: Request) -> None:
    responses, _ = await _start(request, may_stream=False)
    relayed, events, size = _Relayed(), list[bytes](), 0
    async with aclosing(responses):
        async for response in responses:
            request.caller.call.transcript.release()
            new = relayed.events(response)
            size += sum(map(len, new))
            # The status depends on how the run ends. Until then, large events wait in the ledger.
            events = [*events, *new] if size <= limits.SMALL else []
    if relayed.failure:
        raise Problem(500, relayed.failure.message)
    reply, ended = request.reply, relayed.run
    await reply.write(b"[" + b",".join(events))
    separator = b"," if events else b""
    if size > limits.SMALL:
        watch = api.WatchRequest(session_id=ended.session_id, run_id=ended.run_id)
        async with aclosing(request.service.watch(watch, request.caller)) as responses:
            async for response in responses:
                for event in relayed.events(response):
                    await reply.write(separator + event)
                    separator = b","
    for event in await _ending(request, ended):
        await reply.write(separator + event)
        separator = b","
    await reply.write(b"]")


async def run_sse(request: Request) -> None:
    responses, splits = await _start(request, may_stream=True)
    relayed, reply = _Relayed(), request.reply
    reply.is_event_stream = True
    async with aclosing(responses):
        async for response in responses:
            request.caller.call.transcript.release()
            events = relayed.events(response)
            if splits:
                events = [half for event in events for half in _split(event)]
            await reply.write(_frames(events))
            # The last events go out with the end of the body.
            if not (relayed.run.status and reply.is_open):
                await reply.flush()
    await reply.write(_frames(await _ending(request, relayed.run)))
    if failure := relayed.failure:
        await reply.write(_error_frame(failure.code, failure.message))


def frame_of(error: Exception) -> bytes:
    """For an error in a stream that has begun."""
    refused = refusal(error)
    return _error_frame(refused.reason, refused.message)


def _error_frame(kind: str, message: str) -> bytes:
    details = {"error_type": kind, "error_message": message, "timestamp": time.time()}
    return _frames([msgspec.json.encode({"error": f"{kind}: {message}", "error_details": details})])


def _frames(events: list[bytes]) -> bytes:
    return b"data: " + b"\n\ndata: ".join(events) + b"\n\n" if events else b""


def _split(data: bytes) -> list[bytes]:
    if b'"artifactDelta":{"' not in data:
        return [data]
    event = msgspec.json.decode(data)
    if not (event["actions"]["artifactDelta"] and event.get("content", {}).get("parts")):
        return [data]
    content = msgspec.json.encode({**event, "actions": {**event["actions"], "artifactDelta": {}}})
    del event["content"]
    return [content, msgspec.json.encode(event)]


async def add_to_memory(request: Request) -> None:
    request.session = (await request.body(bodies.UpdateMemory)).session_id

    async def remember() -> pb.Run:
        start, relayed = Start(request, await request.get_session()), _Relayed()
        start.native.remember = True
        await start.leave_interrupts_open()
        # A stop would decline those interrupts.
        start.command.on_disconnect = api.ON_DISCONNECT_CONTINUE
        async with aclosing(
            request.service.start_run(start.command, request.caller, start.native_json)
        ) as run:
            async for response in run:
                relayed.events(response)
        return relayed.run

    ended = await request.when_idle(await request.get_session(), remember)
    if ended.status not in (pb.RUN_STATUS_COMPLETED, pb.RUN_STATUS_INPUT_REQUIRED):
        raise Problem(500, ended.failure.message or "Adding the session to memory was stopped")
    await request.reply.write_json(None)
