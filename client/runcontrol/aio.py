"""The asyncio client."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack
from weakref import WeakSet

import anyio
import grpc
from google.protobuf.message import Message

from runcontrol import _endings, _files, _finding, _live, _run, errors
from runcontrol import _operations as operations
from runcontrol._connection import BaseClient, Connection, Headers, Job, translate
from runcontrol.inputs import RunOptions
from runcontrol.result import AnswerText, Result
from runcontrol.signals import AbortSignal
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api
from runcontrol.v1.live_pb2 import LiveRunResponse
from runcontrol.v1.run_control_pb2_grpc import RunControlStub

P = ParamSpec("P")
T = TypeVar("T")


async def _outcome(step: Awaitable[T]) -> T:
    try:
        return await step
    except grpc.RpcError as error:
        raise translate(error) from None
    except asyncio.CancelledError:
        # gRPC also raises this for a call that was dropped here, in a task that nobody cancelled.
        if (task := asyncio.current_task()) and not task.cancelling():
            raise errors.Unavailable("the call was closed") from None
        raise


class _Reader:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self) -> Any:
        response = await _outcome(self._call.read())
        return None if response is grpc.aio.EOF else response

    def cancel(self) -> None:
        self._call.cancel()


class _Connection(Connection):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # A channel belongs to the loop that makes it, and a client may be made before that loop.
        self._channel: grpc.aio.Channel | None = None
        self._calls: WeakSet[grpc.aio.Call] = WeakSet()
        self._jobs: set[asyncio.Task[None]] = set()

    def _invoke(self, rpc: str, request: Message, timeout: float | None, headers: Headers) -> Any:
        self.check_open()
        if self._channel is None:
            if self.credentials:
                self._channel = grpc.aio.secure_channel(self.address, self.credentials, self.options)
            else:
                self._channel = grpc.aio.insecure_channel(self.address, self.options)
            self._stub, self._loop = RunControlStub(self._channel), asyncio.get_running_loop()
        elif self._loop is not asyncio.get_running_loop():
            raise RuntimeError("an AsyncClient works only in the event loop that first used it")
        call = getattr(self._stub, rpc)(
            request, timeout=timeout, metadata=self.headers_for(rpc, request, headers)
        )
        self._calls.add(call)
        return call

    async def call_once(
        self, rpc: str, request: Message, timeout: float | None, headers: Headers = ()
    ) -> Any:
        return await _outcome(self._invoke(rpc, request, timeout, headers))

    def open(self, rpc: str, request: Message, headers: Headers = ()) -> _Reader:
        return _Reader(self._invoke(rpc, request, None, headers))

    async def wait(self, signal: AbortSignal, timeout: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await signal.wait_async()
        return signal.aborted

    def spawner(self) -> Callable[[Job], None]:
        loop = asyncio.get_running_loop()

        def start(job: Job) -> None:
            task = loop.create_task(job())
            self._jobs.add(task)
            task.add_done_callback(self._jobs.discard)

        def spawn(job: Job) -> None:
            loop.call_soon_threadsafe(start, job)

        return spawn

    def shield(self) -> contextlib.AbstractContextManager[object]:
        # asyncio cancels once, but AnyIO, and so Starlette and FastAPI, cancels every await that follows.
        return anyio.CancelScope(shield=True)

    async def close(self) -> None:
        self.closing.abort()
        # Not every version of gRPC ends a channel's open calls with it.
        for call in list(self._calls):
            call.cancel()
        if self._channel:
            await self._channel.close()


class AsyncRunStream(_run.BaseStream):
    """A run that starts when its `async with` block is entered, and has stopped when the block is left."""

    async def __aenter__(self) -> Self:
        await self._call.enter()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._call.leave(error)

    def __aiter__(self) -> Self:
        """The run's events, up to RunEnded."""
        return self

    async def __anext__(self) -> ledger.Event:
        while not self._call.unread:
            if not await self._call.pull():
                raise StopAsyncIteration
        return self._call.unread.popleft()

    async def text(self) -> AsyncIterator[str]:
        """The answer's text as it arrives. Raises RunFailed if the run fails."""
        answer = AnswerText()
        async for event in self:
            if text := answer.of(event):
                yield text
        self._call.raise_if_failed()

    async def wait(self) -> Result:
        """Skips to the run's end. Raises RunFailed if the run fails."""
        return await self._call.wait()

    async def cancel(
        self,
        *,
        rewind: bool = False,
        keep_effects: bool | None = None,
        after_step: bool = False,
        grace: float | None = None,
        reason: str = "",
    ) -> api.CancelResponse:
        """Stops the run and returns once it has stopped. Its last events can still be read."""
        return await self._call.cancel(
            rewind=rewind, keep_effects=keep_effects, after_step=after_step, grace=grace, reason=reason
        )


class AsyncLiveCall(_live.BaseLiveCall):
    """A live call that opens when its `async with` block is entered, and is hung up when that is left."""

    async def __aenter__(self) -> Self:
        async def requests(take: _live.Take) -> AsyncIterator[api.LiveRunRequest]:
            while (request := await take()) is not None:
                yield request

        await self._core.enter(requests)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._core.leave()

    def __aiter__(self) -> Self:
        """Each response has events, media or `clear_media`."""
        return self

    async def __anext__(self) -> LiveRunResponse:
        if (response := await self._core.next()) is None:
            raise StopAsyncIteration
        return response

    async def send_wav(self, path: str | os.PathLike[str]) -> None:
        """Sends a file as one channel of 16-bit samples, at the speed at which it plays."""
        await self._core.send_wav(path)


def _method(
    operation: Callable[Concatenate[Connection, P], Awaitable[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await operation(self._connection, *args, **kwargs)

    return method


def _iterator(
    operation: Callable[Concatenate[Connection, P], AsyncGenerator[Iterable[T], None]],
) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[T, None]]:
    @functools.wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        async with contextlib.aclosing(operation(self._connection, *args, **kwargs)) as pages:
            async for page in pages:
                for item in page:
                    yield item

    return method


class AsyncClient(BaseClient):
    """An asyncio client of one RunControl service. The tasks of one event loop can share it."""

    _connection_type = _Connection

    def stream(self, text: str = "", **options: Unpack[RunOptions]) -> AsyncRunStream:
        """A run to start and follow in an `async with` block."""
        return AsyncRunStream(_run.RunCall(self._connection, text, options))

    def live(self, **options: Unpack[_live.LiveOptions]) -> AsyncLiveCall:
        """A live call to hold in an `async with` block."""
        return AsyncLiveCall(_live.LiveCore(self._connection, options))

    run = _method(_run.run)
    resume = _method(_run.resume)
    proceed = _method(_run.proceed)
    race = _method(_run.race)
    execute = _method(_run.execute)
    cancel = _method(operations.cancel)
    cancel_runs = _method(_finding.cancel_runs)
    cancel_matching = _method(_finding.cancel_matching)
    rewind = _method(operations.rewind)
    rewinds_before = _method(operations.rewinds_before)
    watch = _iterator(operations.watch)
    watch_endings = _iterator(_endings.watch_endings)
    endings_cursor = _method(_endings.endings_cursor)
    release_queue = _method(operations.release_queue)
    get_run = _method(operations.get_run)
    list_runs = _iterator(operations.list_runs)
    list_messages = _iterator(operations.list_messages)
    transcript = _method(operations.transcript)
    create_session = _method(operations.create_session)
    get_session = _method(operations.get_session)
    list_sessions = _iterator(operations.list_sessions)
    search_sessions = _iterator(_finding.search_sessions)
    list_inbox = _iterator(_finding.list_inbox)
    count_inbox = _method(_finding.count_inbox)
    set_title = _method(_finding.set_title)
    fork_session = _method(operations.fork_session)
    delete_session = _method(operations.delete_session)
    iter_blob = _iterator(operations.iter_blob)
    read_blob = _method(operations.read_blob)
    list_files = _iterator(_files.list_files)
    list_file_changes = _iterator(_files.list_file_changes)
    iter_file = _iterator(_files.iter_file)
    read_file = _method(_files.read_file)
    list_agents = _method(operations.list_agents)
    get_caller = _method(_finding.get_caller)

    async def close(self) -> None:
        """Drops the connection. Runs that are still streaming do what their `on_disconnect` says."""
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
