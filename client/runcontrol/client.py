"""The blocking client."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

import grpc
from google.protobuf.message import Message

from runcontrol import _endings, _files, _finding, _live, _run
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


def _finish(steps: Awaitable[T]) -> T:
    """Runs a coroutine that blocks wherever it would have suspended."""
    try:
        steps.__await__().send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a blocking call suspended")


class _Reader:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise translate(error) from None

    def cancel(self) -> None:
        self._call.cancel()


class _Connection(Connection):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if self.credentials:
            self._channel = grpc.secure_channel(self.address, self.credentials, self.options)
        else:
            self._channel = grpc.insecure_channel(self.address, self.options)
        self._stub = RunControlStub(self._channel)

    def _invoke(self, rpc: str, request: Message, timeout: float | None, headers: Headers) -> Any:
        try:
            return getattr(self._stub, rpc)(
                request, timeout=timeout, metadata=self.headers_for(rpc, request, headers)
            )
        except grpc.RpcError as error:
            raise translate(error) from None
        except ValueError:
            self.check_open()
            raise

    async def call_once(
        self, rpc: str, request: Message, timeout: float | None, headers: Headers = ()
    ) -> Any:
        return self._invoke(rpc, request, timeout, headers)

    def open(self, rpc: str, request: Message, headers: Headers = ()) -> _Reader:
        return _Reader(self._invoke(rpc, request, None, headers))

    async def wait(self, signal: AbortSignal, timeout: float | None = None) -> bool:
        return signal.wait(timeout)

    def spawner(self) -> Callable[[Job], None]:
        context = contextvars.copy_context()
        return lambda job: threading.Thread(
            target=context.copy().run, args=(_finish, job()), name="runcontrol-client", daemon=True
        ).start()

    def shield(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    async def close(self) -> None:
        self.closing.abort()
        self._channel.close()


class RunStream(_run.BaseStream):
    """A run that starts when its `with` block is entered, and has stopped when the block is left."""

    def __enter__(self) -> Self:
        _finish(self._call.enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _finish(self._call.leave(error))

    def __iter__(self) -> Iterator[ledger.Event]:
        """The run's events, up to RunEnded."""
        unread = self._call.unread
        while True:
            while unread:
                yield unread.popleft()
            if not _finish(self._call.pull()):
                return

    def text(self) -> Iterator[str]:
        """The answer's text as it arrives. Raises RunFailed if the run fails."""
        yield from filter(None, map(AnswerText().of, self))
        self._call.raise_if_failed()

    def wait(self) -> Result:
        """Skips to the run's end. Raises RunFailed if the run fails."""
        return _finish(self._call.wait())

    def cancel(
        self,
        *,
        rewind: bool = False,
        keep_effects: bool | None = None,
        after_step: bool = False,
        grace: float | None = None,
        reason: str = "",
    ) -> api.CancelResponse:
        """Stops the run and returns once it has stopped. Its last events can still be read."""
        return _finish(
            self._call.cancel(
                rewind=rewind, keep_effects=keep_effects, after_step=after_step, grace=grace, reason=reason
            )
        )


class LiveCall(_live.BaseLiveCall):
    """A live call that opens when its `with` block is entered, and is hung up when the block is left."""

    def __enter__(self) -> Self:
        _finish(self._core.enter(lambda take: iter(lambda: _finish(take()), None)))
        return self

    def __exit__(self, *exception: object) -> None:
        _finish(self._core.leave())

    def __iter__(self) -> Iterator[LiveRunResponse]:
        """Each response has events, media or `clear_media`."""
        while (response := _finish(self._core.next())) is not None:
            yield response

    def send_wav(self, path: str | os.PathLike[str]) -> None:
        """Sends a file as one channel of 16-bit samples, at the speed at which it plays."""
        _finish(self._core.send_wav(path))


def _method(
    operation: Callable[Concatenate[Connection, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(operation(self._connection, *args, **kwargs))

    return method


def _iterator(
    operation: Callable[Concatenate[Connection, P], AsyncGenerator[Iterable[T], None]],
) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        pages = operation(self._connection, *args, **kwargs)
        try:
            while (page := _finish(anext(pages, None))) is not None:
                yield from page
        finally:
            _finish(pages.aclose())

    return method


class Client(BaseClient):
    """A blocking client of one RunControl service. Threads can share it."""

    _connection_type = _Connection

    def stream(self, text: str = "", **options: Unpack[RunOptions]) -> RunStream:
        """A run to start and follow in a `with` block."""
        return RunStream(_run.RunCall(self._connection, text, options))

    def live(self, **options: Unpack[_live.LiveOptions]) -> LiveCall:
        """A live call to hold in a `with` block."""
        return LiveCall(_live.LiveCore(self._connection, options))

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

    def close(self) -> None:
        """Drops the connection. Runs that are still streaming do what their `on_disconnect` says."""
        _finish(self._connection.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
