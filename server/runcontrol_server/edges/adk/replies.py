"""Responses, sent a piece at a time, and errors in FastAPI's shape."""

from typing import Any, Final

import msgspec
from starlette.types import Scope, Send

from runcontrol_server.contract import limits
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.admission import caller_of
from runcontrol_server.edges.http.connection import connection_of
from runcontrol_server.edges.http.errors import http_status

_JSON: Final = [(b"content-type", b"application/json")]
_EVENT_STREAM: Final = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # These two keep proxies from holding events back.
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Problem(Exception):
    def __init__(self, status: int, detail: Any) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail


def problem_of(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    refused = refusal(error)
    return Problem(http_status(refused), refused.message)


class Reply:
    """It opens only when it must, so that until then the answer can be an error."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.is_open = False
        self.is_event_stream = False
        self._send = send
        self._call = caller_of(scope).call
        self._connection = connection_of(scope)
        self._status = 200
        self._unsent = bytearray()

    async def write(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) >= limits.HTTP_PIECE:
            await self.flush()

    async def write_json(self, value: Any) -> None:
        await self.write(msgspec.json.encode(value))

    async def flush(self) -> None:
        if not self.is_open:
            await self._open(_EVENT_STREAM if self.is_event_stream else _JSON)
        while piece := bytes(self._unsent[: limits.HTTP_PIECE]):
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            del self._unsent[: len(piece)]
            await self._connection.sent(self._call)

    async def fail(self, problem: Problem) -> None:
        if self.is_open:
            # The status has been sent, so only a broken body can show that the rest is missing.
            self._connection.transport.abort()
            return
        self._status, self.is_event_stream = problem.status, False
        self._unsent = bytearray(msgspec.json.encode({"detail": problem.detail}))
        await self.close()

    async def close(self) -> None:
        if not self.is_open:
            await self._open([*_JSON, (b"content-length", b"%d" % len(self._unsent))])
        await self._send({"type": "http.response.body", "body": bytes(self._unsent)})

    async def _open(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.is_open = True
        self._call.request.release()
        await self._send({"type": "http.response.start", "status": self._status, "headers": headers})
