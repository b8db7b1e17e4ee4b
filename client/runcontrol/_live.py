"""A live call, for both clients."""

import contextlib
import os
import threading
import time
import wave
from collections.abc import Mapping
from typing import Any, Generic, TypedDict, TypeVar, cast

from runcontrol import errors
from runcontrol._connection import Connection, Reader, to_headers
from runcontrol.backlog import Backlog
from runcontrol.inputs import RunOptions, start_request, to_json
from runcontrol.signals import AbortController
from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api

T = TypeVar("T")

_FRAMES_A_SECOND = 50
_LARGEST_FRAME = 2**20
# Past this many unread responses with events, the server keeps the rest.
_MOST_UNREAD = 1000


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


class LiveCore:
    """It reads ahead of its user, since gRPC's own buffers would turn a slow reader's audio into delay."""

    def __init__(self, connection: Connection, options: LiveOptions) -> None:
        if unknown := options.keys() - LiveOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        start = start_request("", cast(RunOptions, options), 0)
        self.session_id = start.session_id
        self.requests = _Pipe[api.LiveRunRequest](connection)
        opening = api.LiveOpen(
            session_id=start.session_id,
            agent=start.agent,
            user_id=start.user_id,
            settings_json=start.input.settings_json,
            limits=start.limits,
            labels=start.labels,
        )
        self.requests.put(api.LiveRunRequest(open=opening))
        self._connection = connection
        self._headers = to_headers(options.get("metadata"))
        self._responses = _Pipe[live.LiveRunResponse](connection)
        self._reader: Reader | None = None
        self._error: errors.RunControlError | None = None
        self._is_leaving = False
        self._ended = AbortController()

    async def enter(self, requests: Any) -> None:
        """`requests` iterates over the pipe, in the way that this flavour of gRPC needs."""
        if self._reader:
            raise RuntimeError("a live call can be entered only once")
        reader = self._reader = self._connection.open("LiveRun", requests, self._headers)
        try:
            self._responses.put(await reader.read())
        except BaseException:
            self.requests.close()
            reader.cancel()
            raise
        self._connection.spawner()(self._read_ahead)

    async def _read_ahead(self) -> None:
        assert self._reader
        responses = self._responses
        try:
            while (response := await self._reader.read()) is not None:
                if response.HasField("media"):
                    responses.put(response, response.media)
                elif (response.events or response.clear_media) and not self._is_leaving:
                    responses.put(response, clear_media=response.clear_media)
                while responses.backlog.others > _MOST_UNREAD and not self._is_leaving:
                    if await self._connection.wait(self._connection.closing.signal, 0.05):
                        break
        except errors.RunControlError as error:
            self._error = None if self._is_leaving else error
        finally:
            self._ended.abort()
            self.requests.close()
            responses.close()

    async def next(self) -> live.LiveRunResponse | None:
        if self._reader is None:
            raise RuntimeError("a live call begins when its `with` block is entered")
        response, backlog = await self._responses.take(), self._responses.backlog
        if response is None and self._error:
            raise self._error
        if response is not None and backlog.dropped:
            response.dropped_frames, backlog.dropped = response.dropped_frames + backlog.dropped, 0
        return response

    def send(self, frame: live.LiveFrame, media: live.Media | None = None) -> None:
        if self.requests.is_closed:
            raise self._error or RuntimeError("the live call takes no more frames")
        size = len(media.data) if media else len(frame.text.encode()) + len(frame.data_json.encode())
        if size > _LARGEST_FRAME:
            raise ValueError(f"the frame has {size} bytes, and the limit is 1 MiB")
        self.requests.put(api.LiveRunRequest(frame=frame), media)

    async def send_wav(self, path: str | os.PathLike[str]) -> None:
        try:
            sound = wave.open(os.fspath(path), "rb")  # noqa: SIM115
        except (wave.Error, EOFError) as error:
            raise ValueError(f"{path} is not a WAV file of plain samples: {error}") from None
        with sound:
            if (sound.getnchannels(), sound.getsampwidth()) != (1, 2):
                raise ValueError(f"{path} must have one channel of 16-bit samples")
            rate, due = sound.getframerate(), time.monotonic()
            while data := sound.readframes(max(rate // _FRAMES_A_SECOND, 1)):
                media = live.Media(data=data, media_type=f"audio/pcm;rate={rate}")
                self.send(live.LiveFrame(audio=media), media)
                due += len(data) / 2 / rate
                await self._connection.wait(self._ended.signal, max(due - time.monotonic(), 0))

    async def leave(self) -> None:
        assert self._reader
        self._is_leaving = True
        try:
            with self._connection.shield(), contextlib.suppress(RuntimeError, errors.RunControlError):
                self.send(live.LiveFrame(signal=live.LIVE_SIGNAL_HANG_UP))
                await self._connection.wait(self._ended.signal, self._connection.timeout)
        finally:
            self.requests.close()
            self._reader.cancel()


class BaseLiveCall:
    """Its methods never wait, and may be called from any thread, such as a microphone's."""

    def __init__(self, core: LiveCore) -> None:
        self._core = core

    @property
    def session_id(self) -> str:
        return self._core.session_id

    def send_text(self, text: str) -> None:
        self._core.send(live.LiveFrame(text=text))

    def send_data(self, value: Any) -> None:
        """Sends a JSON value."""
        self._core.send(live.LiveFrame(data_json=to_json(value)))

    def send_audio(self, data: bytes, media_type: str = "audio/pcm;rate=16000") -> None:
        media = live.Media(data=bytes(memoryview(data)), media_type=media_type)
        self._core.send(live.LiveFrame(audio=media), media)

    def send_image(self, data: bytes, media_type: str = "image/jpeg") -> None:
        media = live.Media(data=bytes(memoryview(data)), media_type=media_type)
        self._core.send(live.LiveFrame(image=media), media)

    def start_speech(self) -> None:
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_STARTED))

    def end_speech(self) -> None:
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_ENDED))

    def pause_audio(self) -> None:
        """Says that the microphone is off."""
        self._core.send(live.LiveFrame(signal=live.LIVE_SIGNAL_AUDIO_PAUSED))

    def done_sending(self) -> None:
        """The agent finishes its answer, and then the responses end."""
        self._core.requests.close()
