"""Sends the pieces of a reply to a client, in the format of its request."""

import asyncio
import json

import msgspec

from tests.providers.formats.base import Block, new_id
from tests.providers.improvise import as_asked
from tests.providers.model import (
    Call,
    Cut,
    Fail,
    Hold,
    HttpError,
    Incomplete,
    Output,
    Pause,
    Say,
    Think,
    Usage,
)


class Connection:
    """One HTTP request, over ASGI."""

    def __init__(self, receive, send):
        self._receive, self._send = receive, send

    async def read(self):
        """Gives the body, or None if the client left before it had sent it all."""
        parts = [await self._receive()]
        while parts[-1].get("more_body"):
            parts.append(await self._receive())
        if parts[-1]["type"] == "http.disconnect":
            return None
        return b"".join(part["body"] for part in parts)

    async def until_disconnected(self):
        await self._receive()

    async def start(self, status, content_type, headers=None):
        headers = {"content-type": content_type, **(headers or {})}
        encoded = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data, last=False):
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send_json(self, status, body, headers=None):
        await self.start(status, "application/json", headers)
        await self.write(msgspec.json.encode(body), last=True)


class Reply:
    def __init__(self, exchange, connection):
        self._exchange, self._connection = exchange, connection
        self._streams = exchange.request.stream
        self._started = False
        self._open_block = None

    async def send(self, pieces):
        """The web server closes the connection when this returns with the response unfinished."""
        exchange, connection, request = self._exchange, self._connection, self._exchange.request
        pieces = [Say(piece) if isinstance(piece, str) else piece for piece in pieces]
        pieces = [as_asked(piece, request) if isinstance(piece, Output) else piece for piece in pieces]
        estimate = Usage(10 * (len(request.entries) + len(request.tools)), len(pieces))
        exchange.usage = next((piece for piece in pieces if isinstance(piece, Usage)), estimate)
        self._unsent = exchange.begin()
        for piece in pieces:
            match piece:
                case Say() | Think():
                    await self._write(self._text(piece))
                case Call():
                    await self._write(self._call(piece))
                case Pause():
                    await asyncio.sleep(piece.seconds)
                case Hold():
                    if not await piece.stay(connection.until_disconnected):
                        return
                case Incomplete():
                    exchange.incomplete = True
                case Fail() if self._streams:
                    await self._write(exchange.fail(piece), last=True)
                    return
                case Fail():
                    await connection.send_json(*exchange.failed(piece), piece.headers)
                    return
                case HttpError():
                    assert not self._started, "an HttpError cannot follow text; use Fail"
                    await connection.send_json(piece.status, exchange.error_body(piece), piece.headers)
                    return
                case Cut() if self._streams:
                    await self._write(b"")
                    return
                case Cut():
                    await connection.start(200, "application/json")
                    return
                case _:
                    assert isinstance(piece, Usage), f"{piece!r} is not a piece of a reply"
        await self._write(self._close() + exchange.end(), last=True)
        if not self._streams:
            await connection.send_json(200, exchange.whole())

    async def _write(self, data, last=False):
        if self._streams:
            if not self._started:
                self._started = True
                await self._connection.start(200, "text/event-stream")
                data = self._unsent + data
            await self._connection.write(data, last)

    def _text(self, piece):
        kind = "say" if isinstance(piece, Say) else "think"
        continues = self._open_block and self._open_block.kind == kind
        return (b"" if continues else self._open(kind)) + self._delta(piece.text)

    def _call(self, call):
        data = self._open("call", name=call.name, call_id=call.id or new_id(self._exchange.call_prefix))
        text = call.args if isinstance(call.args, str) else json.dumps(call.args)
        data += self._delta(text[: len(text) // 2]) + self._delta(text[len(text) // 2 :])
        # Arguments that were given as text may be meant as unfinished, so their block stays open.
        return data if isinstance(call.args, str) else data + self._close()

    def _open(self, kind, **fields):
        data = self._close()
        self._open_block = Block(kind, len(self._exchange.blocks), **fields)
        self._exchange.blocks.append(self._open_block)
        return data + self._exchange.open(self._open_block)

    def _delta(self, text):
        self._open_block.text += text
        return self._exchange.delta(self._open_block, text)

    def _close(self):
        block, self._open_block = self._open_block, None
        return self._exchange.close(block) if block else b""
