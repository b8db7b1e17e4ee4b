"""The operations of the contract, one method for each RPC. Every edge calls these and nothing else.

Streams give each response already serialised, since that is how the ledger holds events. Close them
(`contextlib.aclosing`): that is how a run learns that its caller has left.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits, storage
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control import mass_cancel
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.finding import Finder
from runcontrol_server.control.live import stream
from runcontrol_server.control.native import NativeOperations
from runcontrol_server.control.routing import Router
from runcontrol_server.control.streams.presence import Presence, Presences
from runcontrol_server.control.streams.reader import Reader
from runcontrol_server.ledger import conversation
from runcontrol_server.ledger.rows import topic
from runcontrol_server.rules import fields, lifecycle, titles
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.control")

# gRPC can report a passed deadline a few milliseconds early.
_DEADLINE_SLACK = 0.03


class Service(NativeOperations, Finder):
    def __init__(self, router: Router, presences: Presences) -> None:
        super().__init__(router.replica)
        self._router = router
        self._presences = presences

    async def start_run(
        self, request: api.StartRunRequest, caller: Caller, native_json: str = ""
    ) -> AsyncGenerator[bytes, None]:
        """Fills in the request's session and run ids, if they are empty."""
        command = caller.command(request.session_id or uuid4().hex)
        fields.start(request, native_json)
        command.native_json = native_json
        caller.must_own("input.state_json", request.input.state_json)
        caller.must_keep_to(self._replica.policy.user_settings, request.input.settings_json)
        request.session_id, request.run_id = command.session_id, request.run_id or uuid4().hex
        request.user_id = caller.user(request.user_id)
        command.start.CopyFrom(request)
        command.origin = self._ledger.database.replica
        session_id, cursor = request.session_id, request.after_sequence
        reader = self._reader(caller, topic(caller.tenant, session_id), session_id, request.run_id)
        admission, ended = spawn(self._admit(command)), False
        # The request's files must not stay in memory for as long as the run lasts.
        caller.call.request.pass_to(admission)
        del request, command
        try:
            reply, _ = await asyncio.shield(admission)
            record = reply.run
            after = max(record.first_sequence - 1, cursor if reply.joined else 0)
            if reply.joined and cursor and not record.last_sequence:
                await self._check_cursor(caller, session_id, after)
            if not 0 < record.last_sequence <= after:
                reader.follow(reply.session_key, record.number, after, replay=reply.joined)
                while not ended:
                    responses, ended = await reader.next(), reader.ended
                    for response in responses:
                        yield response
            ended = True
        finally:
            reader.close()
            late = caller.deadline is not None and time.monotonic() > caller.deadline - _DEADLINE_SLACK
            cause = None if ended else pb.STOP_CAUSE_TIMEOUT if late else pb.STOP_CAUSE_DISCONNECTED
            admission.add_done_callback(lambda task: self._leave(task, cause))

    def _reader(self, caller: Caller, topic: str, session_id: str, run_id: str) -> Reader:
        return Reader(self._replica.feed.subscribe(topic), caller.call.response, session_id, run_id)

    async def _admit(self, command: stored.Command) -> tuple[stored.Reply, Presence | None]:
        reply = await self._router.execute(command)
        if reply.run.last_sequence or not lifecycle.needs_caller(reply.run):
            return reply, None
        presence = self._presences.attach(command.tenant, reply.session_key, reply.run)
        database = self._ledger.database
        if database.shared and (reply.joined or command.origin != database.replica):
            self._presences.announce_soon(presence)
        return reply, presence

    def _leave(
        self,
        admission: asyncio.Task[tuple[stored.Reply, Presence | None]],
        cause: "pb.StopCause.ValueType | None",
    ) -> None:
        if not admission.cancelled() and not admission.exception() and (presence := admission.result()[1]):
            self._presences.leave(presence, cause)

    async def _check_cursor(self, caller: Caller, session_id: str, after: int) -> None:
        last = (await self._find(caller, session_id)).summary.session.last_sequence
        if after > last:
            raise invalid("after_sequence", f"is past the session's last event, {last}")

    async def execute_run(self, request: api.ExecuteRunRequest, caller: Caller) -> api.ExecuteRunResponse:
        start, last = request.start, b""
        start.after_sequence = 0
        start.streaming = start.streaming or api.STREAMING_MESSAGES
        responses = self.start_run(start, caller)
        del request, start
        try:
            async with aclosing(responses):
                async for last in responses:  # noqa: B007
                    pass
        except Refused as error:
            if error.reason == "INVALID_FIELD":
                raise Refused(
                    error.reason, f"start.{error.message}", field=f"start.{error.metadata['field']}"
                ) from None
            raise
        run = api.StartRunResponse.FromString(last).events[-1].run_ended
        listing = api.ListMessagesRequest(
            session_id=run.session_id, run_id=run.run_id, page_size=limits.PAGE_SIZE
        )
        page = await self.list_messages(listing, caller)
        response = api.ExecuteRunResponse(run=run, next_page_token=page.next_page_token)
        response.messages.extend(message for message in page.messages if message.role != pb.ROLE_USER)
        if run.stop.rewind:
            response.run.rewound = True
        if response.ByteSize() > 4 * limits.MIB - limits.KIB:
            del response.messages[:]
            response.next_page_token = conversation.FROM_THE_START
        return response

    def live_run(
        self,
        requests: AsyncIterator[api.LiveRunRequest],
        caller: Caller,
        *,
        vetted: frozenset[str] = frozenset(),
    ) -> AsyncGenerator[bytes, None]:
        """It reads `requests` in a task of its own. An exception from them ends the call.

        `vetted` names the settings that the edge has made itself, which any caller may therefore have.
        """
        return stream.live_run(self._router, requests, caller, self._replica.policy.user_settings | vetted)

    async def watch(self, request: api.WatchRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        found = await self._find(caller, request.session_id)
        key, after, number = found.address.key, request.after_sequence, 0
        if request.run_id:
            record = await self._run(found, request.run_id)
            if 0 < record.last_sequence <= after:
                return
            after, number = max(after, record.first_sequence - 1), record.number
        if after > found.summary.session.last_sequence:
            await self._check_cursor(caller, request.session_id, after)
        reader = self._reader(caller, found.address.topic, request.session_id, request.run_id)
        try:
            reader.follow(key, number, after, replay=True)
            while not (reader.ended and number):
                for response in await reader.next():
                    yield response
        finally:
            reader.close()

    def watch_endings(self, request: api.WatchEndingsRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        return self._replica.endings.watch(request, caller)

    async def read_blob(self, request: api.ReadBlobRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        share = caller.call.response
        # A part is held between responses too, so the room is kept from the first to the last.
        await share.hold(storage.PART)
        async with aclosing(super().read_blob(request, caller)) as responses:
            async for response in responses:
                share.overdraw(len(response))
                yield response
        share.release()

    async def cancel(self, request: api.CancelRequest, caller: Caller) -> api.CancelResponse:
        command = caller.command(request.session_id)
        fields.cancel(request)
        command.cancel.CopyFrom(request)
        began = time.monotonic()
        answer = await self._execute(command)
        if answer.stopped:
            observer.cancelled(time.monotonic() - began)
        return answer

    async def cancel_runs(self, request: api.CancelRunsRequest, caller: Caller) -> api.CancelRunsResponse:
        mass_cancel.check(request, caller)
        return await asyncio.shield(spawn(mass_cancel.MassCancel(self._router, request, caller).run()))

    async def set_title(self, request: api.SetTitleRequest, caller: Caller) -> api.SetTitleResponse:
        command = caller.command(request.session_id)
        fields.required("session_id", request.session_id)
        command.set_title.title = titles.checked(request.title)
        return api.SetTitleResponse(session=(await self._execute(command)).session)

    async def rewind(self, request: api.RewindRequest, caller: Caller) -> api.RewindResponse:
        command = (replace(caller, read_only=False) if request.dry_run else caller).command(
            request.session_id
        )
        fields.rewind(request)
        command.rewind.CopyFrom(request)
        answer = await self._execute(command)
        stopped = answer.run if answer.stopped else None
        return api.RewindResponse(session=answer.session, rewound=answer.rewound, stopped_run=stopped)

    async def release_queue(
        self, request: api.ReleaseQueueRequest, caller: Caller
    ) -> api.ReleaseQueueResponse:
        command = caller.command(request.session_id)
        fields.required("session_id", request.session_id)
        command.release_queue.CopyFrom(request)
        return api.ReleaseQueueResponse(session=(await self._execute(command)).session)

    async def delete_session(
        self, request: api.DeleteSessionRequest, caller: Caller
    ) -> api.DeleteSessionResponse:
        command = caller.command(request.session_id)
        fields.required("session_id", request.session_id)
        command.delete.CopyFrom(request)
        await self._execute(command)
        # The ledger cannot keep a record of who erased it.
        who = {"session_id": request.session_id, "tenant": caller.tenant, "requested_by": caller.name}
        log.info("Session deleted", extra=who)
        return api.DeleteSessionResponse()

    async def _execute(self, command: stored.Command) -> api.CancelResponse:
        return (await asyncio.shield(spawn(self._router.execute(command)))).answer
