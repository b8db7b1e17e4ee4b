"""A live call, for both clients."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, cast

from runcontrol import errors
from runcontrol._connection import Connection, Reader, Retries, to_headers
from runcontrol._wav import WavFile
from runcontrol.backlog import Backlog
from runcontrol.inputs import RunOptions, start_request, to_json
from runcontrol.signals import AbortController
from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api

T = TypeVar("T")
Take = Callable[[], Awaitable[api.LiveRunRequest | None]]

_FRAMES_A_SECOND = 50
_LARGEST_FRAME = 2**20
# Past this many unread responses with events, the server keeps the rest.
_MOST_UNREAD = 1000
# The server keeps no more messages for an agent than this, taken and untaken together.
_MOST_UNSETTLED = 512


class LiveOptions(TypedDict, total=False):
    """The keywords of `live`. They are as for a run, and the limits hold for each exchange."""

    session_id: str | None
    agent: str | None
    user_id: str | None
    labels: Mapping[str, str] | None
    settings: Mapping[str, Any] | None
    timeout: float | None
    max_tokens: int | None
    max_tool_calls: int | None
    max_cost_usd: float | None
    metadata: Mapping[str, str] | None
    reconnect: float | None


class _Pipe(Generic[T]):
    """A backlog that any thread can fill, and that a reader can wait for."""

    def __init__(self, connection: Connection) -> None:
        self.backlog = Backlog[T]()
        self.is_closed = False
        self._connection = connection
        self._lock = threading.Lock()
        self._changed = AbortController()

    def put(self, item: T, media: live.Media | None = None, clear_media: bool = False) -> None:
        with self._lock:
            if clear_media:
                self.backlog.clear_media()
            if media:
                self.backlog.put_media(item, len(media.data), media.media_type)
            else:
                self.backlog.put(item)
        self._changed.abort()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self._changed.abort()

    async def take(self) -> T | None:
        """None once it is closed and empty."""
        while True:
            with self._lock:
                item = self.backlog.take()
                if item is not None or self.is_closed:
                    return item
                changed = self._changed = AbortController()
            await self._connection.wait(changed.signal)


class _Sender:
    """The caller's frames. It keeps the messages that the server has not confirmed, for the next stream."""

    def __init__(self, connection: Connection) -> None:
        self.is_closed = False
        self._connection = connection
        self._lock = threading.Lock()
        # That of the stream that is open, or else one that nobody reads.
        self._pipe = _Pipe[api.LiveRunRequest](connection)
        self._unsettled = deque[live.LiveFrame](maxlen=_MOST_UNSETTLED)
        self._message_count = 0
        self._is_speaking = False

    def send(self, frame: live.LiveFrame) -> None:
        with self._lock:
            if frame.WhichOneof("kind") in ("text", "data_json"):
                self._message_count += 1
                self._unsettled.append(frame)
            elif frame.signal in (live.LIVE_SIGNAL_SPEECH_STARTED, live.LIVE_SIGNAL_SPEECH_ENDED):
                self._is_speaking = frame.signal == live.LIVE_SIGNAL_SPEECH_STARTED
            self._put(frame)

    def _put(self, frame: live.LiveFrame) -> None:
        kind = frame.WhichOneof("kind")
        media = frame.audio if kind == "audio" else frame.image if kind == "image" else None
        self._pipe.put(api.LiveRunRequest(frame=frame), media)

    def settle(self, count: int) -> None:
        with self._lock:
            while len(self._unsettled) > self._message_count - count:
                self._unsettled.popleft()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._pipe.close()

    def detach(self) -> None:
        """The stream has broken. Frames wait for the next, behind what has to be sent again."""
        with self._lock:
            self._pipe.close()
            self._pipe, self._message_count = _Pipe(self._connection), len(self._unsettled)
            for frame in self._unsettled:
                self._put(frame)
            if self._is_speaking:
                self._put(live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_STARTED))

    def attach(self, pipe: _Pipe[api.LiveRunRequest]) -> None:
        with self._lock:
            waiting, self._pipe = self._pipe.backlog, pipe
            while request := waiting.take():
                self._put(request.frame)
            if self.is_closed:
                pipe.close()


class LiveCore:
    """It reads ahead of its user, since gRPC's own buffers would turn a slow reader's audio into delay."""

    def __init__(self, connection: Connection, options: LiveOptions) -> None:
        if unknown := options.keys() - LiveOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        start = start_request("", cast(RunOptions, options), 0)
        self.session_id = start.session_id
        self.sender = _Sender(connection)
        self._opening = api.LiveOpen(
            session_id=start.session_id,
            agent=start.agent,
            user_id=start.user_id,
            settings_json=start.input.settings_json,
            limits=start.limits,
            labels=start.labels,
        )
        self._connection = connection
        self._headers = to_headers(options.get("metadata"))
        self._responses = _Pipe[live.LiveRunResponse](connection)
        self._reader: Reader | None = None
        self._error: errors.RunControlError | None = None
        self._leaving, self._ended = AbortController(), AbortController()
        self._retries = Retries(connection, connection.window(options.get("reconnect")), self._leaving.signal)

    async def enter(self, iterate: Callable[[Take], Any]) -> None:
        """`iterate` makes the iterator of requests that this flavour of gRPC needs."""
        if self._reader:
            raise RuntimeError("a live call can be entered only once")
        try:
            await self._open(iterate)
        except BaseException:
            self.sender.close()
            raise
        self._connection.spawner()(lambda: self._read_ahead(iterate))

    async def _open(self, iterate: Callable[[Take], Any], after: errors.Unavailable | None = None) -> None:
        error = after
        while True:
            if error:
                await self._retries.pause(error)
            try:
                await self._open_once(iterate)
                return self._retries.reset()
            except errors.Unavailable as failure:
                error = failure
            except errors.SessionBusy:
                # The call that broke holds the session until its server's loss has been noticed.
                if not after:
                    raise

    async def _open_once(self, iterate: Callable[[Take], Any]) -> None:
        pipe = _Pipe[api.LiveRunRequest](self._connection)
        pipe.put(api.LiveRunRequest(open=self._opening))
        reader = self._reader = self._connection.open("LiveRun", iterate(pipe.take), self._headers)
        try:
            self._responses.put(await reader.read())
        except BaseException:
            pipe.close()
            reader.cancel()
            raise
        self.sender.attach(pipe)

    async def _read_ahead(self, iterate: Callable[[Take], Any]) -> None:
        try:
            while True:
                try:
                    return await self._read_stream()
                except errors.Unavailable as error:
                    self.sender.detach()
                    await self._open(iterate, after=error)
        except errors.RunControlError as error:
            self._error = None if self._leaving.signal.aborted else error
        finally:
            self._ended.abort()
            self.sender.close()
            self._responses.close()

    async def _read_stream(self) -> None:
        assert self._reader
        responses, leaving = self._responses, self._leaving.signal
        while (response := await self._reader.read()) is not None:
            if response.HasField("media"):
                responses.put(response, response.media)
            elif response.settled_messages:
                self.sender.settle(response.settled_messages)
            elif (response.events or response.clear_media) and not leaving.aborted:
                responses.put(response, clear_media=response.clear_media)
            while responses.backlog.others > _MOST_UNREAD and not leaving.aborted:
                if await self._connection.wait(self._connection.closing.signal, 0.05):
                    break

    async def next(self) -> live.LiveRunResponse | None:
        if self._reader is None:
            raise RuntimeError("a live call begins when its `with` block is entered")
        response, backlog = await self._responses.take(), self._responses.backlog
        if response is None and self._error:
            raise self._error
        if response is not None and backlog.dropped:
            response.dropped_frames, backlog.dropped = response.dropped_frames + backlog.dropped, 0
        return response

    def send(self, frame: live.LiveFrame) -> None:
        if self.sender.is_closed:
            raise self._error or RuntimeError("the live call takes no more frames")
        self.sender.send(frame)

    async def send_wav(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            sound, due = WavFile(file, os.fspath(path)), time.monotonic()
            while data := sound.read(max(sound.rate // _FRAMES_A_SECOND, 1)):
                self.send(live.LiveFrame(audio=_media(data, f"audio/pcm;rate={sound.rate}", "audio/")))
                due += len(data) / 2 / sound.rate
                await self._connection.wait(self._ended.signal, max(due - time.monotonic(), 0))

    async def leave(self) -> None:
        assert self._reader
        self._leaving.abort()
        try:
            with self._connection.shield(), contextlib.suppress(RuntimeError, errors.RunControlError):
                self.send(live.LiveFrame(signal=live.LIVE_SIGNAL_HANG_UP))
                await self._connection.wait(self._ended.signal, self._connection.timeout)
        finally:
            self.sender.close()
            self._reader.cancel()


# The server ends a call for a bad frame, so the mistakes that are easy to make are caught here.
def _check_size(content: bytes) -> None:
    if len(content) > _LARGEST_FRAME:
        raise ValueError(f"the frame has {len(content)} bytes, and the limit is 1 MiB")


def _media(data: bytes, media_type: str, prefix: str) -> live.Media:
    _check_size(data := bytes(memoryview(data)))
    if not media_type.lower().startswith(prefix):
        raise ValueError(f"the media type must begin with {prefix!r}, but is {media_type!r}")
    return live.Media(data=data, media_type=media_type)


class BaseLiveCall:
    """Its methods never wait, and may be called from any thread, such as a microphone's."""

    def __init__(self, core: LiveCore) -> None:
        self._core = core

    @property
    def session_id(self) -> str:
        return self._core.session_id

    def send_text(self, text: str) -> None:
        if not text.strip():
            raise ValueError("the text is empty, or only white space")
        _check_size(text.encode())
        self._core.send(live.LiveFrame(text=text))

    def send_data(self, value: Any) -> None:
        """Sends a JSON value."""
        _check_size((text := to_json(value)).encode())
        self._core.send(live.LiveFrame(data_json=text))

    def send_audio(self, data: bytes, media_type: str = "audio/pcm;rate=16000") -> None:
        self._core.send(live.LiveFrame(audio=_media(data, media_type, "audio/")))

    def send_image(self, data: bytes, media_type: str = "image/jpeg") -> None:
        self._core.send(live.LiveFrame(image=_media(data, media_type, "image/")))

    def start_speech(self) -> None:
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_STARTED))

    def end_speech(self) -> None:
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_ENDED))

    def pause_audio(self) -> None:
        """Says that the microphone is off."""
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_AUDIO_PAUSED))

    def done_sending(self) -> None:
        """The agent finishes its answer, and then the responses end."""
        self._core.sender.close()
