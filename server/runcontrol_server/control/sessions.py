"""Finds each command its session's owner, here or on another replica."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, invalid, no_session
from runcontrol_server.control import starting, stopping
from runcontrol_server.control.feed import Feed
from runcontrol_server.control.mail import Mail
from runcontrol_server.control.owner import Owner, Promise
from runcontrol_server.ledger import rows
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.pool import Pool

Name = tuple[str, str]

_STOPPING_COMMANDS = {
    "cancel": stopping.cancel,
    "rewind": stopping.rewind,
    "release_queue": stopping.release_queue,
    "abandon": stopping.abandon,
    "recover": stopping.recover,
}
_MOST_ATTEMPTS = 100


@dataclass(frozen=True)
class Policy:
    # For the limits that a request leaves unset.
    limits: api.Limits
    most_active: int
    queue_limit: int
    heartbeat: float


def ledger_failed(error: Exception) -> Refused:
    return Refused(
        "LEDGER_FAILED", f"The ledger failed: {error}. What was not acknowledged may not be stored"
    )


class Seat:
    """Serialises the commands of one session. It leaves memory when no command or run holds it."""

    def __init__(self, seats: dict[Name, "Seat"], name: Name) -> None:
        self.lock = asyncio.Lock()
        self.owner: Owner | None = None
        self._seats = seats
        self._name = name
        self._holders = 0

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.owner = None
            del self._seats[self._name]


class _Again(Exception):
    """The command is to be carried out anew."""


class Sessions:
    def __init__(self, ledger: Ledger, pool: Pool, policy: Policy) -> None:
        self.ledger = ledger
        self.pool = pool
        self.policy = policy
        self.feed = Feed(ledger, policy.heartbeat)
        self.mail = Mail(ledger, self.execute)
        self.seats: dict[Name, Seat] = {}
        self.running: set[Owner] = set()
        # Sessions that the ledger may still show as run by this replica.
        self.unrecovered: set[Name] = set()
        self.draining = False

    def agent(self, name: str) -> str:
        agents = self.pool.agents
        if not name and len(agents) > 1:
            raise invalid("agent", f"is required, since the server has several: {', '.join(agents)}")
        if name and name not in agents:
            raise Refused(
                "AGENT_NOT_FOUND", f"There is no agent {name!r}. The server has: {', '.join(agents)}"
            )
        return name or next(iter(agents))

    def check_room(self) -> None:
        if self.draining:
            raise Refused("SHUTTING_DOWN", "The server is shutting down")
        if len(self.running) >= self.policy.most_active:
            raise Refused("SERVER_FULL", f"The server has its limit of {self.policy.most_active} active runs")

    async def execute(self, command: stored.Command, lease: str = "") -> stored.Reply:
        """Call it in a task that is never cancelled: a command that has begun must be completed.

        Mail names the `lease` that it was sent to. Once that is lost, its sender goes elsewhere.
        """
        name = command.tenant, command.session_id
        seat = self.seats.get(name) or self.seats.setdefault(name, Seat(self.seats, name))
        seat.hold()
        try:
            for _ in range(_MOST_ATTEMPTS):
                with suppress(Conflict, _Again):
                    return await self._attempt(seat, command, lease)
            raise LedgerFailed("other replicas keep changing the session")
        except LedgerFailed as error:
            raise ledger_failed(error) from None
        finally:
            seat.release()

    async def _attempt(self, seat: Seat, command: stored.Command, lease: str) -> stored.Reply:
        async with seat.lock:
            owner, elsewhere = await self._load(seat, command)
            if lease not in ("", self.ledger.database.replica):
                raise LedgerFailed("this replica has lost its lease")
            if not elsewhere:
                with owner.guarded():
                    outcome = await self._carry_out(seat, owner, command)
        if elsewhere:
            return await self._forward(owner, elsewhere, command)
        await owner.journal.durable()
        if isinstance(outcome, asyncio.Future):
            answer = await outcome
            if answer is None:
                raise owner.journal.failure or _Again
            if command.HasField("delete"):
                raise _Again
            outcome = answer
        return outcome if isinstance(outcome, stored.Reply) else stored.Reply(answer=outcome)

    async def _carry_out(
        self, seat: Seat, owner: Owner, command: stored.Command
    ) -> stored.Reply | api.CancelResponse | Promise:
        kind = command.WhichOneof("kind") or ""
        outcome: stored.Reply | api.CancelResponse | Promise
        if kind == "delete":
            return stopping.stop_everything(owner, command) or await self._erase(seat, owner)
        if kind == "start":
            outcome = await starting.start(owner, command)
            seat.owner = owner
        else:
            outcome = await _STOPPING_COMMANDS[kind](owner, command)
        await owner.advance()
        return outcome

    async def _erase(self, seat: Seat, owner: Owner) -> stored.Reply:
        await owner.journal.durable()
        await self.ledger.writer.write(rows.deletion_of(owner.address, owner.session.public.last_sequence))
        seat.owner = None
        self.feed.nudge(owner.address.topic)
        return stored.Reply()

    async def _load(self, seat: Seat, command: stored.Command) -> tuple[Owner, str]:
        """The session, and the other replica that owns it if one does."""
        owner, elsewhere = seat.owner, ""
        if owner:
            if not owner.journal.failure:
                await owner.journal.settled()
            elif owner.driver:
                # The failed run's end needs the lock that this command holds.
                seat.lock.release()
                await owner.quiet.wait()
                await seat.lock.acquire()
                raise _Again
            if owner.journal.failure or (self.ledger.database.shared and not owner.driver):
                owner = seat.owner = None
        if owner is None:
            owner, elsewhere = await self._read(seat, command)
        if command.user_id not in ("", owner.address.user_id):
            raise no_session(command.session_id)
        return owner, elsewhere

    async def _read(self, seat: Seat, command: stored.Command) -> tuple[Owner, str]:
        ledger, request = self.ledger, command.start
        found = await ledger.session(command.tenant, command.session_id)
        if found is None:
            if not command.HasField("start"):
                raise no_session(command.session_id)
            agent = self.agent(request.agent)
            address = Address(rows.new_key(), command.tenant, command.session_id, agent, request.user_id)
            session = Session.new(address.session_id, agent, address.user_id, time.time_ns)
            return Owner(self, seat, address, session, new=True), ""
        key, summary = found.address.key, found.summary
        wanted: list[int | str] = [summary.head, *summary.session.queued_run_ids]
        records = [record for which in wanted if which and (record := await ledger.run(key, which))]
        if len(records) < len(wanted) - (not summary.head):
            raise _Again
        session = Session(summary, records, time.time_ns)
        if any(session.is_behind(it) or it.run.rewound for it in records):
            raise _Again
        owner = Owner(self, seat, found.address, session, new=False)
        other = "" if found.owner == ledger.database.replica else found.owner
        if other and await ledger.read("replica_exists", other):
            return owner, other
        seat.owner = owner
        if found.owner is not None:
            with owner.guarded():
                await owner.recover()
        return owner, ""

    async def _forward(self, owner: Owner, replica: str, command: stored.Command) -> stored.Reply:
        if command.start.input.resume:
            # A resume may hold a secret, so it never passes through the database. With a run active it
            # can only be a retry or a refusal, and neither changes anything.
            if owner.session.public.active_run_id:
                return await starting.start(owner, command)
        elif reply := await self.mail.forward(replica, command):
            return reply
        elif command.HasField("cancel") and not command.cancel.run_id:
            command.cancel.run_id = owner.session.public.active_run_id
        await asyncio.sleep(0.01)
        raise _Again

    def on_failure(self, owner: Owner, error: Exception) -> None:
        if isinstance(error, Conflict) and not (owner.driver and owner.driver.launched):
            return
        address = owner.address
        self.unrecovered.add((address.tenant, address.session_id))
        for subscription in self.feed.of(address.topic):
            subscription.fail(address.key, ledger_failed(error))
