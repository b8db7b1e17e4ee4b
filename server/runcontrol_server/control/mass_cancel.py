"""Cancels every run that matches a filter. Each gets a Cancel of its own, which finds its replica."""

import asyncio
import logging
from collections.abc import AsyncIterator

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.catalog import check_filter
from runcontrol_server.control.routing import Router
from runcontrol_server.ledger import lists
from runcontrol_server.rules import fields, status
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.control")

# A Cancel with a grace lasts as long, and a run is not told to stop until it has its turn.
_CANCELS_AT_ONCE = 1024
_LISTED_BYTES = 3 * limits.MIB
# The run has been deleted, or has ended, since it was listed.
_GONE = "SESSION_NOT_FOUND", "RUN_NOT_FOUND", "RUN_NOT_LATEST"


def check(request: api.CancelRunsRequest, caller: Caller) -> None:
    if not request.dry_run:
        caller.must_write()
    has_filter = bool(request.agent or request.user_id or request.labels)
    if request.all and has_filter:
        raise invalid("all", "cannot come with agent, user_id or labels")
    if not (request.all or has_filter):
        raise invalid("all", "must be set to stop every run. Otherwise name an agent, a user or a label")
    check_filter(request, caller)
    fields.labels(request.labels)
    fields.size("reason", request.reason, limits.REASON)
    fields.seconds("grace", request.grace)


class MassCancel:
    def __init__(self, router: Router, request: api.CancelRunsRequest, caller: Caller) -> None:
        self._router = router
        self._ledger = router.replica.ledger
        self._request = request
        self._caller = caller
        self._room = asyncio.Semaphore(_CANCELS_AT_ONCE)
        self._under_way: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._response = api.CancelRunsResponse()
        self._listed_bytes = 0

    async def run(self) -> api.CancelRunsResponse:
        request, response = self._request, self._response
        # Queued runs come first, so that none starts in a stopped one's place or slips between two listings.
        # Those that this call stops must not be listed again as stopping.
        for wanted in status.QUEUED, status.STOPPING, status.RUNNING:
            await self._begin_to_stop(self._filter(wanted))
        waiting = self._filter(status.INPUT_REQUIRED)
        if request.include_waiting:
            await self._begin_to_stop(waiting)
        await asyncio.gather(*self._under_way.values())
        if not request.include_waiting:
            response.left_waiting_count = await lists.count_runs(self._ledger, self._caller.tenant, waiting)
        if not request.dry_run:
            count = response.queued_count + response.active_count + response.waiting_count
            log.info(
                "Cancelled %d runs",
                count,
                extra={"tenant": self._caller.tenant, "requested_by": self._caller.name},
            )
        return response

    def _filter(self, wanted: "pb.RunStatus.ValueType") -> api.ListRunsRequest:
        request = self._request
        return api.ListRunsRequest(
            status=wanted,
            waiting=wanted == status.INPUT_REQUIRED,
            agent=request.agent,
            user_id=request.user_id,
            labels=request.labels,
            page_size=limits.PAGE_SIZE,
        )

    async def _matching(self, listing: api.ListRunsRequest) -> AsyncIterator[pb.Run]:
        while True:
            page = await lists.runs(self._ledger, self._caller.tenant, None, listing)
            for run in page.runs:
                yield run
            if not page.next_page_token:
                return
            listing.page_token = page.next_page_token

    async def _begin_to_stop(self, listing: api.ListRunsRequest) -> None:
        async for run in self._matching(listing):
            if self._request.dry_run:
                self._note(run.status, run)
            elif (ids := (run.session_id, run.run_id)) not in self._under_way:
                await self._room.acquire()
                self._under_way[ids] = spawn(self._stop(*ids, run.status))

    async def _stop(self, session_id: str, run_id: str, found_as: "pb.RunStatus.ValueType") -> None:
        request, response, command = self._request, self._response, self._caller.command(session_id)
        command.cancel.CopyFrom(
            api.CancelRequest(
                session_id=session_id,
                run_id=run_id,
                rewind=request.rewind,
                grace=request.grace if request.HasField("grace") else None,
                reason=request.reason,
                after_step=request.after_step,
                keep_effects=request.keep_effects,
            )
        )
        try:
            answer = (await self._router.execute(command)).answer
            if answer.stopped or answer.HasField("rewound"):
                self._note(found_as, answer.run)
        except Refused as error:
            if error.reason not in _GONE:
                response.failed_count += 1
                if response.failed_count == 1:
                    response.failure_reason, response.failure_message = error.reason, error.message
        finally:
            del self._under_way[session_id, run_id]
            self._room.release()

    def _note(self, found_as: "pb.RunStatus.ValueType", run: pb.Run) -> None:
        response = self._response
        if found_as == status.QUEUED:
            response.queued_count += 1
        elif found_as == status.INPUT_REQUIRED:
            response.waiting_count += 1
        else:
            response.active_count += 1
        self._listed_bytes += run.ByteSize() + 8
        response.truncated = self._listed_bytes > _LISTED_BYTES
        if not response.truncated:
            response.runs.append(run)
