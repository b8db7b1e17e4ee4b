"""An open live call: it keeps the agent connected, admits its exchanges, and frees the session at the end."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.live import BeginExchange, Connect
from runcontrol_server.contract.reports import AddUndo, Admit, Question, Report, Seal, SetFiles
from runcontrol_server.control.briefing import Briefing
from runcontrol_server.control.chores import answer_of_ledger
from runcontrol_server.control.history import is_trusted
from runcontrol_server.control.live.connection import Connection
from runcontrol_server.control.live.exchange import ExchangeDriver
from runcontrol_server.control.live.line import Closing, Line
from runcontrol_server.control.owner import Owner
from runcontrol_server.ledger.database import Conflict, Damaged, LedgerFailed
from runcontrol_server.rules import live
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

# A connection that has lasted this many seconds, or has taken something that the caller said, has worked.
_SOUND_SECONDS = 10
_MOST_FAILURES = 3
_PAUSE_SECONDS = 0.2
# Once the caller has sent its last frame, an agent with no exchange open has this long to return.
_LINGER_SECONDS = 10
_LOOK_SECONDS = 0.1


def open_call(owner: Owner, command: stored.Command) -> stored.Reply:
    """The LiveRun command."""
    replica, session = owner.replica, owner.session
    live.check_open(session, command.start, replica.pool.agents[replica.agent(session.public.agent)])
    replica.check_room(command.tenant)
    if replica.pool.shares.is_at_cap(command.tenant):
        raise Refused("TENANT_FULL", "The tenant has its limit of runs, and a live call counts as one")
    live.announce(session, pb.LIVE_STATE_OPENED)
    call = LiveCall(owner, replica.lines[command.line_id], command)
    owner.lock.add_user()
    spawn(call.see_through())
    reply = stored.Reply(session_key=owner.address.key)
    reply.answer.session.last_sequence = session.public.last_sequence
    return reply


class LiveCall:
    """It lives in a task of its own, which no caller's departure can interrupt."""

    def __init__(self, owner: Owner, line: Line, command: stored.Command) -> None:
        self._owner = owner
        self._line = owner.line = line
        self._over = line.over = asyncio.Event()
        line.is_admitted = True
        self._pool = owner.replica.pool
        self._request: api.StartRunRequest = command.start
        self._trace = dict(command.trace)
        self._is_untrusted = not is_trusted(owner.replica, command.user_id)
        self._pool.keep_place(owner.address.tenant, owner.address.key)
        self._connection: Connection | None = None
        self._driver: ExchangeDriver | None = None
        self._idle_since = 0.0

    async def see_through(self) -> None:
        owner, line, has_opened = self._owner, self._line, False
        try:
            with suppress(Conflict, Damaged, LedgerFailed):
                await owner.journal.durable()
                has_opened = True
                with owner.guarded():
                    await self._keep_connected()
                    await self._free_session()
        finally:
            # A call that lost the race to open is tried again, with the same line.
            if has_opened:
                await line.disconnect("The call has ended")
                owner.replica.lines.pop(line.id, None)
            if owner.line is line:
                self._let_go()
            self._over.set()
            owner.lock.remove_user()

    def _let_go(self) -> None:
        self._owner.line = None
        self._pool.give_up_place(self._owner.address.key)

    # Connections

    async def _keep_connected(self) -> None:
        line, failures, reason = self._line, 0, ""
        while connection := await self._connect(reason):
            began, inputs_taken = time.monotonic(), line.unanswered.inputs_taken
            await self._attend(connection)
            if time.monotonic() - began > _SOUND_SECONDS or line.unanswered.inputs_taken > inputs_taken:
                failures = 0
            reason = connection.stopped_for or self._judge(connection)
            if not (connection.stopped_for or line.closing):
                failures += 1
                if failures > _MOST_FAILURES:
                    self._fail(f"The agent's connection ended {failures} times in a row: {reason}")
                else:
                    await asyncio.sleep(_PAUSE_SECONDS * (failures - 1))

    async def _connect(self, reason: str) -> Connection | None:
        """Waits until the history is final, as after a rewind. None means that the call is closing."""
        owner, line = self._owner, self._line
        while True:
            async with owner.lock:
                await owner.journal.durable()
                if self._closing():
                    return None
                if self._is_settled:
                    start = await self._briefing(reconnected=bool(reason))
                    if reason:
                        live.announce(owner.session, pb.LIVE_STATE_RECONNECTED, reason)
                        owner.journal.submit()
                    claim = self._pool.claim(owner.address.tenant, owner.address.key)
                    self._driver, self._idle_since = None, time.monotonic()
                    line.agent = self._connection = Connection(self._pool, claim, start, line, self._receive)
                    return self._connection
            await self._wait_for_change(quiet := spawn(owner.quiet.wait()))
            quiet.cancel()

    @property
    def _is_settled(self) -> bool:
        session = self._owner.session
        return not (session.active or session.summary.pending or self._owner.is_at_chores)

    async def _briefing(self, reconnected: bool) -> Connect:
        owner, address = self._owner, self._owner.address
        record = live.record_of_connection(owner.session)
        self._note_caller(record)
        state, artifacts = await owner.ledger.values(address)
        accepted = pb.RunAccepted(settings_json=self._request.input.settings_json)
        secrets = owner.replica.holdings.secrets.of_run(address, record.previous)
        return Connect(
            address.key,
            record.SerializeToString(),
            accepted.SerializeToString(),
            state,
            artifacts,
            [],
            [],
            secrets,
            address.tenant,
            reconnected=reconnected,
        )

    def _note_caller(self, record: stored.RunRecord) -> None:
        record.trace.update(observer.trace_of_run(self._trace))
        record.untrusted = self._is_untrusted

    async def _attend(self, connection: Connection) -> None:
        """Returns when the connection has ended, and its last exchange."""
        owner = self._owner
        while not connection.ended.done():
            if closing := self._closing():
                async with owner.lock:
                    if self._driver and owner.driver is self._driver:
                        self._driver.stop(closing.stop)
                    connection.stop(closing.stop.reason)
                await connection.ended
            else:
                await self._wait_for_change(connection.ended)
        while self._driver and owner.driver is self._driver:
            await owner.quiet.wait()

    async def _wait_for_change(self, other: asyncio.Future[Any]) -> None:
        line = self._line
        line.changed.clear()
        changed = spawn(line.changed.wait())
        seconds = _LOOK_SECONDS if line.has_all_frames or line.is_winding_down else None
        await asyncio.wait([changed, other], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        changed.cancel()

    def _closing(self) -> Closing | None:
        """Why the call is to end now, if it is."""
        line, now = self._line, time.monotonic()
        if line.exchanges or not self._is_settled:
            self._idle_since = now
        elif line.is_winding_down and not (line.has_untaken_frames or now < self._idle_since + _LOOK_SECONDS):
            line.close_for_shutdown()
        elif not (line.is_winding_down or (self._connection and self._connection.placed)):
            self._idle_since = now
        elif line.has_all_frames and now > self._idle_since + _LINGER_SECONDS:
            if line.has_untaken_frames:
                self._fail(f"The agent did not take the caller's last frames within {_LINGER_SECONDS} s")
            line.close(pb.Stop(cause=pb.STOP_CAUSE_DISCONNECTED, reason="The caller had no more to send"))
        return line.closing

    def _judge(self, connection: Connection) -> str:
        """Why a connection ended that no command had stopped. It closes the call if another cannot help."""
        done, run = connection.ended.result(), self._driver and self._driver.record.run
        if done is None or connection.placed is None:
            self._line.close(pb.Stop(), Refused("SERVER_FULL", "No worker was free for the call"))
            return ""
        failure = pb.Run.FromString(done.outcome).failure
        if run and self._driver and self._driver.has_ended_connection:
            return run.failure.message or run.stop.reason or "A tool call was cut off"
        if not failure.code:
            self._line.close(pb.Stop(reason="The agent ended the call"))
        elif failure.code != "WORKER_LOST" and not failure.retryable:
            self._fail(failure.message, code=failure.code)
        return failure.message

    def _fail(self, message: str, **metadata: str) -> None:
        self._line.close(pb.Stop(reason=message), Refused("AGENT_FAILED", message, **metadata))

    async def _free_session(self) -> None:
        owner, line = self._owner, self._line
        assert line.closing
        async with owner.lock:
            live.announce(owner.session, pb.LIVE_STATE_CLOSED, line.closing.stop.reason)
            line.last_sequence = owner.session.public.last_sequence
            self._let_go()
        await owner.journal.durable()

    # Exchanges

    def _receive(self, report: Report) -> None:
        connection = self._connection
        assert connection
        if type(report) is BeginExchange:
            self._line.exchanges += 1
            spawn(self._begin_exchange(connection, report, self._line.unanswered.first_untaken))
        elif self._driver and self._driver.takes_reports:
            self._driver.receive(report)
        elif isinstance(report, Question):
            spawn(self._look_up(connection, report))

    async def _begin_exchange(
        self, connection: Connection, question: BeginExchange, first_untaken: int
    ) -> None:
        owner, line, has_begun = self._owner, self._line, False
        try:
            while not has_begun:
                async with owner.lock:
                    if connection.is_stopping or line.closing:
                        return
                    # The exchange before it has ended in the worker, but maybe not yet here.
                    if has_begun := self._is_settled:
                        with owner.guarded():
                            self._start_run(connection, question)
                        line.unanswered.begin_exchange(question, first_untaken)
                        spawn(self._confirm_once_stored(line.unanswered.settled_messages))
                await owner.quiet.wait()
        finally:
            line.exchanges -= 1
            self._idle_since = time.monotonic()

    async def _confirm_once_stored(self, settled_messages: int) -> None:
        with suppress(Conflict, Damaged, LedgerFailed):
            await self._owner.journal.durable()
            self._line.confirm(settled_messages)

    def _start_run(self, connection: Connection, question: BeginExchange) -> None:
        owner = self._owner
        record, accepted = live.accept(owner.session, self._request, owner.replica.policy.limits, question)
        self._note_caller(record)
        owner.start(record, accepted)
        self._driver = ExchangeDriver(owner, connection, question, self._line.unanswered.end_exchange)
        owner.drive(self._driver, Briefing.of(accepted))

    async def _look_up(self, connection: Connection, question: Question) -> None:
        owner, data = self._owner, None
        # A thread's request to write can cross the end of its exchange.
        if not isinstance(question, Admit | AddUndo | Seal | SetFiles):
            with suppress(Damaged):
                data = await answer_of_ledger(owner.ledger, owner.journal, question)
        if connection.placed:
            connection.placed.answer(question, data)
