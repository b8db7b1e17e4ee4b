"""POST /diff, which gives the console what a run changed in one file. Browsers have no diff of their own."""

import asyncio
from contextlib import aclosing
from typing import Final

from google.protobuf import json_format
from starlette.requests import Request
from starlette.responses import JSONResponse

from runcontrol import diffs
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid, too_large
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.admission import caller_of
from runcontrol_server.edges.http.errors import error_response

# Both versions are in memory as bytes, as lines, in the diff and in its JSON.
_ROOM: Final = 16 * diffs.MOST_BYTES


class DiffEndpoint:
    def __init__(self, service: Service) -> None:
        self._service = service
        # A diff competes with the event loop for the interpreter, so only one is made at a time.
        self._turn = asyncio.Lock()

    async def answer(self, request: Request) -> JSONResponse:
        """The body is a ReadFileRequest. The answer has the diff's `lines`, or why it is `omitted`."""
        caller = caller_of(request.scope)
        try:
            with caller.call:
                asked = _parse(await request.body())
                await caller.call.transcript.hold(_ROOM)
                versions = [await self._read(asked, caller, before) for before in (True, False)]
                async with self._turn:
                    return JSONResponse({"lines": await asyncio.to_thread(diffs.unified, *versions)})
        except diffs.NoDiff as reason:
            return JSONResponse({"omitted": str(reason)})
        except Exception as error:
            return error_response(refusal(error))

    async def _read(self, asked: api.ReadFileRequest, caller: Caller, before: bool) -> bytes:
        """A file that is not there counts as empty."""
        asked.before, data = before, b""
        try:
            async with aclosing(self._service.read_file(asked, caller)) as responses:
                async for response in responses:
                    data += api.ReadFileResponse.FromString(response).data
                    diffs.check_size(len(data))
        except Refused as error:
            if error.reason != "BLOB_NOT_FOUND":
                raise
        return data


def _parse(body: bytes) -> api.ReadFileRequest:
    if len(body) > limits.SMALL:
        raise too_large("body", limits.SMALL)
    try:
        return json_format.Parse(body, api.ReadFileRequest())
    except (json_format.ParseError, ValueError):
        raise invalid("body", "is not the JSON of a ReadFileRequest") from None
