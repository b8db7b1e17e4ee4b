"""A stream of events that outlives its connection."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from google.protobuf.message import Message

from runcontrol import errors
from runcontrol._connection import Connection, Headers, Reader, Retries
from runcontrol.signals import AbortController, AbortSignal
from runcontrol.v1 import run_control_pb2 as api


class Reconnecting(ABC):
    """Reads a streaming call, and makes another that goes on from there when it breaks."""

    def __init__(self, connection: Connection, reconnect: float, headers: Headers = ()) -> None:
        self._connection = connection
        self._headers = headers
        self._closing = AbortController()
        self._retries = Retries(connection, reconnect, self._closing.signal)
        self._error: Exception | None = None
        self._readable: Reader | None = None
        # A call whose read was interrupted cannot be read again. It stays open all the same, because
        # closing it would tell the server that the caller has gone.
        self._open: list[Reader] = []

    @property
    def outlasts_token(self) -> bool:
        return self._connection.renews_token

    @abstractmethod
    def _next_call(self) -> tuple[str, Message]:
        """The RPC and the request that go on after the last response."""

    @abstractmethod
    def _advance(self, response: Any) -> None: ...

    async def next(self) -> Any:
        """The next response, which may be a heartbeat, or None at the end."""
        while True:
            was_let_in = self._readable is not None
            try:
                response = await self._read()
            except errors.Unauthenticated:
                if not (was_let_in and self.outlasts_token):
                    raise
            except errors.Unavailable as error:
                try:
                    await self._retries.pause(error)
                except errors.Unavailable:
                    if not self._closing.signal.aborted:
                        raise
                    if self._error:
                        raise self._error from None
                    return None
            else:
                self._retries.reset()
                if response is not None:
                    self._advance(response)
                return response

    async def _read(self) -> Any:
        reader, self._readable = self._readable, None
        if reader is None:
            reader = self._connection.open(*self._next_call(), self._headers)
            self._open.append(reader)
            if self._closing.signal.aborted:
                reader.cancel()
        try:
            response = await reader.read()
        except errors.RunControlError:
            self._open.remove(reader)
            raise
        self._readable = reader
        return response

    async def responses(self, signal: AbortSignal | None) -> AsyncGenerator[Any, None]:
        """All that come until the end, or until `signal` aborts. It closes the call."""

        async def close() -> None:
            self.close()

        signal = signal or AbortSignal()
        unlisten = self._connection.on_abort(signal, close)
        try:
            while not signal.aborted and (response := await self.next()) is not None:
                yield response
        finally:
            unlisten()
            self.close()

    async def finish(self) -> None:
        """Reads the status that follows the last event, so that the call does not count as cancelled."""
        if self._readable:
            with contextlib.suppress(errors.RunControlError):
                await self._read()

    def close(self, error: Exception | None = None) -> None:
        """Drops the call. A read in progress ends, or raises `error` if one is given."""
        self._error = self._error or error
        self._closing.abort()
        for reader in tuple(self._open):
            reader.cancel()


class Feed(Reconnecting):
    """Reads StartRun or Watch, and repeats the request from the last event when the call breaks."""

    def __init__(
        self,
        connection: Connection,
        request: api.StartRunRequest | api.WatchRequest,
        reconnect: float,
        headers: Headers = (),
    ) -> None:
        super().__init__(connection, reconnect, headers)
        self.request = request
        self.cursor = request.after_sequence

    @property
    def outlasts_token(self) -> bool:
        """Whether there is a new token to be had when one expires, and the run would wait for it."""
        request = self.request
        return self._connection.renews_token and (
            isinstance(request, api.WatchRequest)
            or request.on_disconnect == api.ON_DISCONNECT_CONTINUE
            or request.disconnect_grace.ToNanoseconds() > 0
        )

    def _next_call(self) -> tuple[str, Message]:
        self.request.after_sequence = self.cursor
        return "Watch" if isinstance(self.request, api.WatchRequest) else "StartRun", self.request

    def _advance(self, response: Any) -> None:
        if events := response.events:
            self.cursor = events[-1].sequence
