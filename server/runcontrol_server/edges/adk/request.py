"""One request, and what its handlers share: the app, the user's sessions, and changes that need no agent."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.datastructures import QueryParams

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import adk_ids, limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk import bodies
from runcontrol_server.edges.adk.bodies import AnyBody
from runcontrol_server.edges.adk.replies import Problem, Reply
from runcontrol_server.stored.v1 import stored_pb2 as stored

T = TypeVar("T")

# The ids of the runs that change artifacts begin so.
ARTIFACT_RUN = "a-"
# ADK takes artifacts for a session that does not exist. Here they need one, which begins with this run.
# ADK's callers do not see it for as long as it has nothing but artifacts.
HOLDING_RUN = ARTIFACT_RUN + "0"


@dataclass(frozen=True)
class Options:
    default_app: str
    auto_create_session: bool


@dataclass
class Request:
    service: Service
    caller: Caller
    options: Options
    reply: Reply
    query: QueryParams
    # It is emptied when it is parsed, so that a long run does not keep it in memory.
    content: bytes
    # From the path, or for a run from the body.
    app: str = ""
    user: str = ""
    session: str = ""
    artifact: str = ""
    version: str = ""
    _deadline: float = 0

    async def json(self) -> Any:
        content, self.content = self.content, b""
        return await bodies.json_of(content, self.caller.call)

    async def body(self, kind: type[AnyBody]) -> AnyBody:
        return bodies.checked(kind, await self.json())

    async def apps(self) -> list[str]:
        agents = (await self.service.list_agents(api.ListAgentsRequest(), self.caller)).agents
        return sorted(agent.name for agent in agents if agent.framework == "adk")

    async def default_app(self) -> str:
        apps = await self.apps()
        return self.options.default_app or (apps[0] if len(apps) == 1 else "")

    async def check_app(self) -> None:
        if self.app not in (apps := await self.apps()):
            raise Problem(404, f"Agent not found: {self.app[:300]!r}. The ADK agents are: {', '.join(apps)}")

    async def find_session(self) -> pb.Session | None:
        found = await self.find_stored()
        return None if found is None or await self.only_holds_artifacts(found) else found

    async def only_holds_artifacts(self, session: pb.Session) -> bool:
        if not session.head_run_id.startswith(ARTIFACT_RUN):
            return False
        async with aclosing(self.service.read_records(session.session_id, self.caller)) as items:
            async for item in items:
                if isinstance(item, bytes) or not item.run.run_id.startswith(ARTIFACT_RUN):
                    return False
                if item.depth == 1 and item.run.run_id != HOLDING_RUN:
                    return False
        return True

    async def find_stored(self) -> pb.Session | None:
        """The session APP/USER/ID, or else one of this app and user that another edge has named ID."""
        names = [adk_ids.session_id(self.app, self.user, self.session)]
        if adk_ids.adk_id(self.app, self.user, self.session) == self.session:
            names.append(self.session)
        for name in names if self.app in await self.apps() else ():
            try:
                found = await self.service.session_summary(name, self.caller)
            except Refused as error:
                # No session can have an id that is not valid.
                if error.reason not in ("SESSION_NOT_FOUND", "INVALID_FIELD"):
                    raise
            else:
                if (found.agent, found.user_id) == (self.app, self.user):
                    return found
        return None

    async def get_session(self) -> pb.Session:
        if found := await self.find_session():
            return found
        raise Problem(404, "Session not found")

    async def append(self, session: pb.Session, change: stored.FinishedRun) -> None:
        await self.when_idle(
            session, lambda: self.service.append_run(session.session_id, change, self.caller)
        )

    async def when_idle(self, session: pb.Session, act: Callable[[], Awaitable[T]]) -> T:
        """ADK makes a change in the middle of a run, which then fails. Here the change waits for the run."""
        while True:
            try:
                return await act()
            except Refused as error:
                if error.reason != "SESSION_BUSY" or not (run_id := error.metadata.get("run_id")):
                    raise
            await self.wait_for_end(session.session_id, run_id)

    async def wait_for_end(self, session_id: str, run_id: str) -> None:
        """All the waits of one request share a limit."""
        self._deadline = self._deadline or asyncio.get_running_loop().time() + limits.ADK_IDLE_WAIT_SECONDS
        responses = self.service.watch(api.WatchRequest(session_id=session_id, run_id=run_id), self.caller)
        try:
            async with asyncio.timeout_at(self._deadline), aclosing(responses):
                async for _ in responses:
                    pass
        except TimeoutError:
            waited = f"is still active after {limits.ADK_IDLE_WAIT_SECONDS} s"
            raise Problem(
                409, f"The session's run {run_id!r} {waited}. Try again when it has ended"
            ) from None
