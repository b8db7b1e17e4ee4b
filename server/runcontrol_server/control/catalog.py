"""The operations that need no session owner: reading, and making sessions."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import Refused, invalid, no_run, no_session
from runcontrol_server.control import history
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.replica import Replica
from runcontrol_server.ledger import backfill, conversation, lists, rows
from runcontrol_server.ledger.database import Conflict
from runcontrol_server.ledger.fork import fork
from runcontrol_server.ledger.ledger import StoredSession
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import fields, titles
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

T = TypeVar("T")
Filter = (
    api.ListRunsRequest
    | api.ListSessionsRequest
    | api.SearchSessionsRequest
    | api.ListInboxRequest
    | api.CancelRunsRequest
)
_STATUSES = frozenset(pb.RunStatus.values())


class Catalog:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._ledger = replica.ledger

    async def _find(self, caller: Caller, session_id: str) -> StoredSession:
        fields.required("session_id", session_id)
        found = await self._ledger.session(caller.tenant, session_id, caller.user_id)
        if found is None:
            raise no_session(session_id)
        return found

    async def _run(self, found: StoredSession, run_id: str, field: str = "run_id") -> stored.RunRecord:
        fields.required(field, run_id)
        if record := await self._ledger.run(found.address.key, run_id):
            return record
        raise no_run(run_id)

    async def list_agents(self, request: api.ListAgentsRequest, caller: Caller) -> api.ListAgentsResponse:
        response = api.ListAgentsResponse(agents=self._replica.pool.agents.values())
        for agent in response.agents:
            agent.default_streaming = self._replica.default_streaming(agent.name)
        return response

    async def get_run(self, request: api.GetRunRequest, caller: Caller) -> api.GetRunResponse:
        return api.GetRunResponse(
            run=(await self._run(await self._find(caller, request.session_id), request.run_id)).run
        )

    async def list_runs(self, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
        fields.choice("status", request.status, _STATUSES)
        fields.labels(request.labels)
        if request.ended and request.waiting:
            raise invalid("waiting", "cannot come with ended")
        check_filter(request, caller)
        key = (await self._find(caller, request.session_id)).address.key if request.session_id else None
        return await lists.runs(self._ledger, caller.tenant, key, request)

    async def list_sessions(
        self, request: api.ListSessionsRequest, caller: Caller
    ) -> api.ListSessionsResponse:
        check_filter(request, caller)
        return await lists.sessions(self._ledger, caller.tenant, request)

    async def list_messages(
        self, request: api.ListMessagesRequest, caller: Caller
    ) -> api.ListMessagesResponse:
        fields.name("run_id", request.run_id)
        return await conversation.messages(
            self._ledger, await self._find(caller, request.session_id), request
        )

    async def read_blob(self, request: api.ReadBlobRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        found = await self._find(caller, request.session_id)
        fields.required("blob_id", request.blob_id)
        async for part in self._ledger.blob(found.address, request.blob_id):
            yield api.ReadBlobResponse(data=part).SerializeToString()

    async def get_session(self, request: api.GetSessionRequest, caller: Caller) -> api.GetSessionResponse:
        found = await self._find(caller, request.session_id)
        return api.GetSessionResponse(session=await self._with_values(found.address, found.summary.session))

    async def _with_values(self, address: Address, session: pb.Session) -> pb.Session:
        state, artifacts = await self._ledger.values(address)
        session.state_json = jsontext.join(state)
        del session.artifacts[:]
        session.artifacts.extend(
            stored.Artifact.FromString(artifacts[name]).blob for name in sorted(artifacts)
        )
        if session.ByteSize() > 4 * limits.MIB - limits.KIB:
            raise Refused(
                "STATE_TOO_LARGE", "With what other sessions have added to its shared state, it is over 4 MiB"
            )
        return session

    async def create_session(
        self, request: api.CreateSessionRequest, caller: Caller, runs: Sequence[stored.FinishedRun] = ()
    ) -> api.CreateSessionResponse:
        caller.must_write()
        for field in "session_id", "agent", "user_id":
            fields.name(field, getattr(request, field))
        self._replica.check_new_name(request.session_id, caller.user_id)
        fields.state("state_json", request.state_json)
        caller.must_own("state_json", request.state_json)
        title = titles.checked(request.title)
        agent, user_id = self._replica.agent(request.agent), caller.user(request.user_id)
        address = Address(rows.new_key(), caller.tenant, request.session_id or uuid4().hex, agent, user_id)
        if request.state_json:
            fields.state_fits("state_json", (await self._ledger.values(address))[0], request.state_json)
        if any(run.items for run in runs):
            history.check_trusted(self._replica, caller)
        earlier = await history.read(self._replica, caller, agent, request.messages)

        async def write() -> pb.Session:
            async with backfill.creating(self._ledger, address) as new:
                for run in runs:
                    fields.required("The id of an invocation", run.run.run_id)
                    await new.add(run)
                await history.store(self._ledger, caller, earlier, new)
                titles.set_own(new.session.summary, title)
                new.set_initial_state(jsontext.split(request.state_json))
            return new.session.public

        session = await self._create(address, write())
        return api.CreateSessionResponse(session=await self._with_values(address, session))

    async def fork_session(self, request: api.ForkSessionRequest, caller: Caller) -> api.ForkSessionResponse:
        caller.must_write()
        fields.name("new_session_id", request.new_session_id)
        self._replica.check_new_name(request.new_session_id, caller.user_id)
        found = await self._find(caller, request.session_id)
        source = found.address
        if request.at_run_id:
            head: stored.RunRecord | None = await self._run(found, request.at_run_id, "at_run_id")
            if head and not head.depth:
                raise Refused("RUN_NOT_STARTED", f"The run {request.at_run_id!r} has never started")
            if head and not head.last_sequence:
                raise Refused("RUN_NOT_ENDED", f"The run {request.at_run_id!r} is still active")
        else:
            head = await self._ledger.run(source.key, found.summary.head)
            if head and not head.last_sequence:
                head = await self._ledger.run(source.key, head.previous)
        target = replace(source, key=rows.new_key(), session_id=request.new_session_id or uuid4().hex)
        return api.ForkSessionResponse(
            session=await self._create(
                target, fork(self._ledger, source, head, target, titles.own(found.summary.session))
            )
        )

    async def _create(self, address: Address, write: Coroutine[Any, Any, T]) -> T:
        async def create() -> T:
            try:
                return await write
            except Conflict:
                raise Refused(
                    "SESSION_EXISTS", f"There already is a session {address.session_id!r}"
                ) from None

        return await asyncio.shield(spawn(create()))


def check_filter(request: Filter, caller: Caller) -> None:
    fields.name("agent", request.agent)
    fields.name("user_id", request.user_id)
    request.user_id = caller.user(request.user_id)
