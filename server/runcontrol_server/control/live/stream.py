"""The LiveRun RPC: checks the caller's frames, and merges the agent's media with the session's events."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.contract.live import Frame, FrameKind
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.live.line import Line
from runcontrol_server.control.routing import Router
from runcontrol_server.control.streams.reader import Reader
from runcontrol_server.ledger.rows import topic
from runcontrol_server.rules import fields
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

_SIGNALS: dict[int, FrameKind] = {
    live.LIVE_SIGNAL_SPEECH_STARTED: "speech_started",
    live.LIVE_SIGNAL_SPEECH_ENDED: "speech_ended",
    live.LIVE_SIGNAL_AUDIO_PAUSED: "audio_paused",
}


def _caller_left(reason: str) -> pb.Stop:
    return pb.Stop(cause=pb.STOP_CAUSE_DISCONNECTED, reason=reason)


async def live_run(
    router: Router, requests: AsyncIterator[api.LiveRunRequest], caller: Caller, user_settings: frozenset[str]
) -> AsyncGenerator[bytes, None]:
    replica, line = router.replica, Line(caller.call.frames)
    command = _command(await anext(requests, None), caller, user_settings)
    caller.call.request.release()
    command.line_id, session_id = line.id, command.session_id
    subscription = replica.feed.subscribe(topic(caller.tenant, session_id))
    reader = Reader(subscription, caller.call.response, session_id, "")
    opening, tasks = spawn(_open(router, command, line)), list[asyncio.Task[None]]()
    try:
        reply = await asyncio.shield(opening)
        reader.follow(reply.session_key, 0, reply.answer.session.last_sequence - 1, replay=False)
        events = asyncio.create_task(_send_events(reader, line))
        events.add_done_callback(lambda _: line.wake())
        tasks += events, asyncio.create_task(_receive_frames(requests, line))
        while not events.done():
            while response := line.take_response():
                yield response
            if not events.done():
                await line.wait_for_response()
        events.result()
        if line.closing and line.closing.error:
            raise line.closing.error
    finally:
        line.close(_caller_left("The caller left"))
        line.room = None
        for task in tasks:
            task.cancel()
        reader.close()


def _command(
    request: api.LiveRunRequest | None, caller: Caller, user_settings: frozenset[str]
) -> stored.Command:
    if request is None or not request.HasField("open"):
        raise invalid("open", "is required in the first request")
    opening = request.open
    command = caller.command(opening.session_id or uuid4().hex)
    for field in "session_id", "agent", "user_id":
        fields.name(f"open.{field}", getattr(opening, field))
    fields.settings("open.settings_json", opening.settings_json)
    fields.run_limits(opening.limits, "open.limits")
    fields.labels(opening.labels)
    caller.must_keep_to(user_settings, opening.settings_json)
    start = command.start
    start.session_id, start.agent, start.user_id = (
        command.session_id,
        opening.agent,
        caller.user(opening.user_id),
    )
    start.input.settings_json = opening.settings_json
    start.limits.CopyFrom(opening.limits)
    start.labels.update(opening.labels)
    return command


async def _open(router: Router, command: stored.Command, line: Line) -> stored.Reply:
    lines = router.replica.lines
    lines[line.id] = line
    try:
        return await router.execute(command)
    except BaseException:
        lines.pop(line.id, None)
        raise


async def _send_events(reader: Reader, line: Line) -> None:
    while not 0 < line.last_sequence <= reader.after:
        await line.send_events(await reader.next())


async def _receive_frames(requests: AsyncIterator[api.LiveRunRequest], line: Line) -> None:
    frames = _Allowance(limits.LIVE_FRAMES_A_SECOND, "frames")
    data = _Allowance(limits.LIVE_BYTES_A_SECOND, "bytes")
    try:
        async for request in requests:
            if line.closing:
                return
            if request.frame.signal == live.LIVE_SIGNAL_HANG_UP:
                line.close(_caller_left("The caller hung up"))
                return
            frame = _checked(request)
            frames.spend(1)
            data.spend(len(frame.data) + len(frame.text))
            line.receive(frame)
        line.receive_the_end()
    except Exception as error:
        line.close(_caller_left(error.message if isinstance(error, Refused) else "The caller left"), error)


def _checked(request: api.LiveRunRequest) -> Frame:
    if not request.HasField("frame"):
        raise invalid("frame", "is required in every request after the first")
    frame = request.frame
    match kind := frame.WhichOneof("kind"):
        case "audio" | "image":
            media: live.Media = getattr(frame, kind)
            data, media_type = media.data, media.media_type
            if len(data) > limits.LIVE_FRAME:
                raise invalid(
                    f"frame.{kind}.data", f"takes {len(data)} bytes; the limit is {limits.LIVE_FRAME}"
                )
            fields.name(f"frame.{kind}.media_type", media_type, limits.MEDIA_TYPE)
            if not media_type.lower().startswith(f"{kind}/"):
                raise invalid(f"frame.{kind}.media_type", f'must begin with "{kind}/"')
            return Frame(kind, "", data, media_type)
        case "text":
            fields.size("frame.text", frame.text, limits.LIVE_FRAME)
            if not frame.text.strip():
                raise invalid("frame.text", "is empty, or only white space")
            return Frame("text", frame.text)
        case "data_json":
            fields.size("frame.data_json", frame.data_json, limits.LIVE_FRAME)
            fields.json("frame.data_json", frame.data_json or " ")
            return Frame("data", frame.data_json)
        case "signal":
            fields.choice("frame.signal", frame.signal, _SIGNALS)
            return Frame(_SIGNALS[frame.signal])
    raise invalid("frame", "needs text, audio, image, signal or data_json")


class _Allowance:
    """A token bucket."""

    def __init__(self, rate: int, unit: str) -> None:
        self._rate = rate
        self._unit = unit
        self._left: float = rate * limits.LIVE_BURST_SECONDS
        self._time = time.monotonic()

    def spend(self, amount: int) -> None:
        earlier, self._time = self._time, time.monotonic()
        most = self._rate * limits.LIVE_BURST_SECONDS
        self._left = min(self._left + (self._time - earlier) * self._rate, most) - amount
        if self._left < 0:
            raise Refused("FRAMES_LIMITED", f"A live call takes at most {self._rate} {self._unit} a second")
