"""POST /agui/{agent}."""

import asyncio
from collections.abc import Container
from typing import Final

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from starlette.types import Receive, Scope, Send

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.service import Service
from runcontrol_server.edges.agui import events, forwarded, request
from runcontrol_server.edges.agui.exchange import Exchange
from runcontrol_server.edges.agui.thread import Thread
from runcontrol_server.edges.common.errors import refusal
from runcontrol_server.edges.http.admission import caller_of
from runcontrol_server.edges.http.connection import connection_of
from runcontrol_server.edges.http.errors import error_response

_HEADERS: Final = [
    (b"content-type", b"text/event-stream"),
    # These two keep proxies from holding events back.
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER: Final = EventEncoder()


def _is_about_the_thread(error: Refused) -> bool:
    """Such a refusal is a RUN_ERROR, for the front end to act on. Any other is an HTTP error."""
    return error.code in ("FAILED_PRECONDITION", "ABORTED", "ALREADY_EXISTS") or "RESUME" in error.reason


class _EventStream:
    """It opens with its first events, so that until then the answer can be an HTTP error."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.is_open = False
        self._send = send
        self._call = caller_of(scope).call
        self._connection = connection_of(scope)
        self._unsent = memoryview(b"")

    async def send(self, batch: list[ag.Event]) -> None:
        data = ("".join(map(_ENCODER.encode, batch)) or ": keep-alive\n\n").encode()
        del batch
        if not self.is_open:
            self.is_open = True
            self._call.request.release()
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        # If the call was cut off in the middle of an event, that one has to end before the next can begin.
        self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
        while piece := bytes(self._unsent[: limits.HTTP_PIECE]):
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            self._unsent = self._unsent[limits.HTTP_PIECE :]
            await self._connection.sent(self._call)
        self._unsent = memoryview(b"")

    async def close(self) -> None:
        await self._send({"type": "http.response.body"})


class AgUiEndpoint:
    def __init__(self, service: Service, user_settings: Container[str]) -> None:
        self._service = service
        self._user_settings = user_settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = [(await receive())["body"]]
        # Cancelling the answer closes its StartRun call, which stops the run.
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(body, scope, receive, send))
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

    async def _answer(self, body: list[bytes], scope: Scope, receive: Receive, send: Send) -> None:
        """It takes the body out of its list, so that the run does not keep it in memory."""
        stream, caller, name = _EventStream(scope, send), caller_of(scope), scope["path_params"]["agent"]
        try:
            with caller.call:
                agents = (await self._service.list_agents(api.ListAgentsRequest(), caller)).agents
                if not (agent := next((hosted for hosted in agents if hosted.name == name), None)):
                    raise Refused("AGENT_NOT_FOUND", f"There is no agent {name!r}")
                await caller.call.transcript.hold(request.parsed_size(body[0]))
                input = request.parse(body.pop())
                props = forwarded.read(input, caller, self._user_settings)
                thread = Thread(self._service, caller, input.thread_id)
                await Exchange(thread, agent, input, props, stream.send).run()
        except Exception as error:
            refused = refusal(error)
            if not stream.is_open and not _is_about_the_thread(refused):
                await error_response(refused)(scope, receive, send)
                return
            await stream.send([events.refused(refused)])
        await stream.close()
