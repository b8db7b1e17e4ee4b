"""One call of an agent's live function inside a worker. It is started and stopped like a run."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from runcontrol.backlog import Backlog
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent import Agent, AgentError, Live, Run
from runcontrol_server.agent.host import Host
from runcontrol_server.contract.live import Connect, Frame, Listening, Taken
from runcontrol_server.contract.reports import Done, Start
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.worker import wire
from runcontrol_server.worker.exchanges import ExchangeHost, HostedExchange
from runcontrol_server.worker.hosted import HostedRun
from runcontrol_server.worker.loop import NO_RUN
from runcontrol_server.worker.resources import Resources

_POLL_SECONDS = 0.005


class HostedConnection(HostedRun):
    """The `LiveHost` of a `Live`."""

    may_leave_work = False

    def __init__(self, resources: Resources, start: Connect) -> None:
        super().__init__(resources, start)
        # Held by the exchange that is open.
        self.turn = asyncio.Lock()
        self._must_disconnect = False
        # With workspaces it stays in the session's folder from its first exchange on.
        self._is_in_folder = False
        self._reconnected = start.reconnected
        self._context: Run | None = None
        self._open: HostedExchange | None = None
        self._exchanges: dict[asyncio.Task[None], HostedExchange] = {}
        # The reader's thread fills it, so that it stays bounded while the loop is blocked.
        self._frames = Backlog[Frame]()
        self._frames_lock = threading.Lock()
        self._frame_came = asyncio.Event()
        self._is_listening = self._is_asleep = False
        self._has_all_frames = False

    async def _run_with(self, agent: Agent, record: stored.RunRecord) -> None:
        if not agent.live:
            raise AgentError("The agent has been reloaded, and can no longer hold a live call")
        self._context = self.scope.run = await self._prepare(ExchangeHost(self), self._start, record)
        # The worker's own list grows with each exchange.
        self._context.past = list(self._context.past)
        try:
            try:
                await agent.live(Live(self, self._context, self._reconnected))
            except asyncio.CancelledError:
                if not self._finishing or self.scope.stopping:
                    raise
            self._returned = True
            for exchange in self._exchanges.values():
                exchange.let_go()
            await self._exchanges_ended()
        finally:
            for task in self._exchanges:
                task.cancel()
            await self._exchanges_ended()
            if run := self.open_run():
                run.state.save()

    async def _exchanges_ended(self) -> None:
        if self._exchanges:
            await asyncio.wait(self._exchanges)

    async def end(self) -> wire.Unwound:
        unwound = await super().end()
        unwound.worker_is_damaged |= self._is_in_folder
        return unwound

    # Frames

    def deliver(self, frame: Frame | None) -> None:
        with self._frames_lock:
            if frame is None:
                self._has_all_frames = True
            elif frame.is_media:
                self._frames.put_media(frame, len(frame.data), frame.media_type)
            else:
                self._frames.put(frame)
            was_asleep, self._is_asleep = self._is_asleep, False
        if was_asleep:
            self._loop.call_soon_threadsafe(self._frame_came.set, context=NO_RUN)

    async def next_frame(self) -> Frame | None:
        if not self._is_listening:
            self._is_listening = True
            self.send(Listening(), now=True)
        while True:
            # What is taken now would get no answer, so it is left for the next connection.
            if self.is_ending:
                await asyncio.Event().wait()
            with self._frames_lock:
                frame = self._frames.take()
                if frame or self._has_all_frames:
                    break
                self._is_asleep = True
                self._frame_came.clear()
            await self._frame_came.wait()
        if frame and not frame.is_media:
            self.send(Taken(), now=True)
        return frame

    # Exchanges

    @property
    def is_ending(self) -> bool:
        return self.scope.stopping or self._must_disconnect

    def exchange(self, text: str, data_json: str) -> HostedExchange:
        return HostedExchange(self, text, data_json)

    def attend(self, exchange: HostedExchange, life: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(life)
        self._exchanges[task] = exchange
        task.add_done_callback(self._exchanges.pop)
        return task

    def open_run(self) -> Run | None:
        return self._open.run if self._open else None

    def note_barge_in(self) -> None:
        if exchange := self._open:
            exchange.barged_in = True

    async def begin_exchange(self, exchange: HostedExchange, host: Host, start: Start) -> Run:
        self._open, self._spoke = exchange, False
        if start.folder:
            self._is_in_folder = True
            await self._enter_folder(start.folder)
        run = self.scope.run = await self._prepare(host, start, stored.RunRecord.FromString(start.record))
        run._heard = 0
        return run

    async def calls_ended(self) -> None:
        while self._has_calls_under_way():
            await asyncio.sleep(_POLL_SECONDS)

    def _has_calls_under_way(self) -> bool:
        """Those that wait to be admitted count. With an interrupt raised, the open calls wait for that."""
        is_any = any(isinstance(name, str) for name in list(self.steps.under_way))
        return is_any and not self.scope.run._raised.interrupts

    def end_exchange(self, error: BaseException | None) -> tuple[Done, bool]:
        """Gives the run's outcome, and whether the connection has to end with it."""
        self._must_disconnect = bool(error) or self._calls.any_was_cut_off or self._has_calls_under_way()
        if error:
            run = self.scope.run
            self._fail(error, pb.Run(session_id=run.session_id, run_id=run.run_id))
        else:
            self._outcome.status = pb.RUN_STATUS_COMPLETED
        if not self._must_disconnect:
            self._calls.forget_the_rest()
            self.steps.under_way.clear()
        done, self._outcome = self._done(), pb.Run()
        self._open, self.scope.run = None, self._context
        if self._visit and not self._must_disconnect:
            self._visit.complete(self._surroundings.processes())
            self._visit.end(Done(), left_inside=True)
            self._visit = None
        return done, self._must_disconnect
