"""What all the sessions of this server share."""

import asyncio
from dataclasses import dataclass

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import adk_ids
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.driver import RunDriver
from runcontrol_server.control.holdings import Holdings
from runcontrol_server.control.live.line import Line
from runcontrol_server.control.streams.endings import EndingFeed
from runcontrol_server.control.streams.feed import Feed
from runcontrol_server.control.workspaces import Workspaces
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.search.indexer import Indexer
from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.supervisor.retiring import Retirement

# A tenant and a session id.
SessionName = tuple[str, str]


@dataclass(frozen=True)
class Policy:
    # For the limits that a request leaves unset.
    limits: api.Limits
    most_active: int
    queue_limit: int
    heartbeat: float
    # Seconds after which what an idle session has left running is ended.
    session_idle: float
    # StartRun's default for every agent, or unspecified to leave each agent its own.
    streaming: "api.Streaming.ValueType"
    # The settings that a caller who is tied to an end user may give.
    user_settings: frozenset[str]
    # Whether such a caller may create a session with earlier messages.
    user_history: bool
    # Seconds for each undo action.
    undo_timeout: float
    # Seconds for which WatchEndings and the webhook can still tell of an ending.
    keep_endings: float


def ledger_failed(error: Exception) -> Refused:
    return Refused(
        "LEDGER_FAILED", f"The ledger failed: {error}. What was not acknowledged may not be stored"
    )


class Replica:
    """This server. On SQLite it is the only replica."""

    def __init__(self, ledger: Ledger, pool: Pool, policy: Policy, workspaces: Workspaces | None) -> None:
        self.workspaces = workspaces
        self.ledger = ledger
        self.pool = pool
        self.policy = policy
        self.holdings = Holdings(ledger, Retirement(pool), policy.session_idle)
        self.feed = Feed(ledger, policy.heartbeat)
        self.endings = EndingFeed(ledger.endings, policy.heartbeat, policy.keep_endings)
        self.indexer = Indexer(ledger)
        self.running: set[RunDriver] = set()
        # The live calls, by the id of each one's line.
        self.lines: dict[str, Line] = {}
        self.chores: set[asyncio.Task[None]] = set()
        # Sessions that the ledger may still show as run by this replica.
        self.unrecovered: set[SessionName] = set()
        self.draining = False

    def default_streaming(self, agent: str) -> "api.Streaming.ValueType":
        return self.policy.streaming or self.pool.agents.get(agent, api.Agent()).default_streaming

    def check_new_name(self, session_id: str, tied_user: str) -> None:
        """The names of ADK's sessions can be guessed, and one that is taken is lost to its own user."""
        app = self.pool.agents.get(adk_ids.app_of_another_users(session_id, tied_user)) if tied_user else None
        if app and app.framework == "adk":
            problem = "has the form APP/USER/ID, and the caller is tied to another user"
            raise Refused("PERMISSION_DENIED", f"The session id {session_id!r} {problem}", field="session_id")

    def agent(self, name: str) -> str:
        agents = self.pool.agents
        if not name and len(agents) > 1:
            raise invalid("agent", f"is required, since the server has several: {', '.join(agents)}")
        if name and name not in agents:
            raise Refused(
                "AGENT_NOT_FOUND", f"There is no agent {name!r}. The server has: {', '.join(agents)}"
            )
        return name or next(iter(agents))

    def check_room(self, tenant: str) -> None:
        if self.draining:
            raise Refused("SHUTTING_DOWN", "The server is shutting down")
        most = self.policy.most_active
        idle_calls = sum(line.is_admitted and not line.exchanges for line in self.lines.values())
        free = most - len(self.running) - len(self.pool.queued) - idle_calls
        if free < 1:
            raise Refused("SERVER_FULL", f"The server has its limit of {most} active runs")
        if not self.pool.shares.leaves_room(active := self.pool.claims.active_runs(tenant), free):
            raise Refused(
                "TENANT_FULL",
                f"The tenant has {active} active runs, and the rest of the server's {most} are for others",
            )

    async def check_schemas(self, checks: list[tuple[str, str, bool]]) -> list[str]:
        """The problem with each (schema, payload, secret), or an empty string."""
        return await self.pool.forks.check_schemas(checks)

    def give_up_session(self, address: Address, error: Exception) -> None:
        """Fails the session's streams, and has it recovered once the ledger works again."""
        self.unrecovered.add((address.tenant, address.session_id))
        for subscription in self.feed.of(address.topic):
            subscription.fail(address.key, error if isinstance(error, Damaged) else ledger_failed(error))
