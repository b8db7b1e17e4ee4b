"""A stream of events that outlives its connection."""

import contextlib
from typing import Any

from runcontrol import errors
from runcontrol._connection import Connection, Headers, Reader, Retries
from runcontrol.signals import AbortController
from runcontrol.v1 import run_control_pb2 as api


class Feed:
    """Reads StartRun or Watch, and repeats the request from the last event when the call breaks."""

    def __init__(
        self,
        connection: Connection,
        request: api.StartRunRequest | api.WatchRequest,
        reconnect: float,
        headers: Headers = (),
    ) -> None:
        self.request = request
        self.cursor = request.after_sequence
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
        """Whether there is a new token to be had when one expires, and the run would wait for it."""
        request = self.request
        return self._connection.renews_token and (
            isinstance(request, api.WatchRequest)
            or request.on_disconnect == api.ON_DISCONNECT_CONTINUE
            or request.disconnect_grace.ToNanoseconds() > 0
        )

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
                if response is not None and (events := response.events):
                    self.cursor = events[-1].sequence
                return response

    async def _read(self) -> Any:
        reader, self._readable = self._readable, None
        if reader is None:
            self.request.after_sequence = self.cursor
            rpc = "Watch" if isinstance(self.request, api.WatchRequest) else "StartRun"
            reader = self._connection.open(rpc, self.request, self._headers)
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
