"""One run inside a worker."""

import asyncio
import contextvars
import logging
import time
from math import inf
from queue import SimpleQueue
from typing import TYPE_CHECKING

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent import AgentError, PastRun, Run
from runcontrol_server.agent.failures import failure_of
from runcontrol_server.agent.host import Asking, OpenMessage
from runcontrol_server.agent.inputs import read_input
from runcontrol_server.agent.scope import RunStopped, Scope, current_scope
from runcontrol_server.agent.usage import ModelCall
from runcontrol_server.contract.reports import Done, Past, Report, Shielded, Start
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry.worker import continue_trace
from runcontrol_server.worker import prices
from runcontrol_server.worker.ladder import Descent

if TYPE_CHECKING:
    from runcontrol_server.worker.main import Worker

log = logging.getLogger("runcontrol.agent")


class Hosted:
    """The `Host` of a `Run`."""

    def __init__(self, worker: "Worker", start: Start) -> None:
        self._worker = worker
        self._put = worker.link.put
        self._start = start
        self.ticket = start.ticket
        self._scope = Scope()
        self._descent = Descent(worker.ladder, self._scope, self._report_done)
        self._outcome = pb.Run()
        self._spoke = False
        self._shields = 0
        self._finishing = False
        self._returned = False

    # Its life

    def begin(self) -> None:
        if self._scope.stopping:
            self._descent.leave()
            self._report_done(pb.STOP_METHOD_NOT_STARTED)
            return
        context = contextvars.copy_context()
        context.run(current_scope.set, self._scope)
        self._descent.root = self._worker.loop.create_task(self._main(), context=context)
        self._descent.root.add_done_callback(self._on_returned)

    def stop(self, due: float, reason: str) -> None:
        descent = self._descent
        descent.clock.due = due
        descent.reason = descent.reason or reason
        self._scope.stopping = True
        self._worker.ladder.add(descent)

    def end(self, past: Past | None, record_count: int) -> None:
        run = self._scope.run
        if past and run:
            past.records = run._records[:record_count]
            self._worker.pasts.add(self._start.session_key, PastRun(past))
        if self._descent.root is None:
            self._descent.leave()

    async def _main(self) -> None:
        record = stored.RunRecord.FromString(self._start.record)
        try:
            if record.trace:
                continue_trace(record.trace)
            agent = self._worker.agents.get(record.run.agent)
            if agent is None:
                raise AgentError(f"This server has no agent {record.run.agent!r}")
            run = self._scope.run = await self._prepare(record)
            try:
                await agent.run(run)
            except asyncio.CancelledError:
                if not self._finishing or self._scope.stopping:
                    raise
            finally:
                self._returned = True
                run.state.save()
            if not self._scope.stopping:
                await run._complete()
                self._outcome.status = pb.RUN_STATUS_COMPLETED
        except BaseException as error:
            self._fail(error, record.run)

    async def _prepare(self, record: stored.RunRecord) -> Run:
        input = await read_input(self, self._start.accepted)
        past = await self._worker.pasts.load(self, self._start.session_key, record.previous, record.depth - 1)
        return Run(self, self._scope, self._start, record, input, past, self._descent.abort.signal)

    def _fail(self, error: BaseException, run: pb.Run) -> None:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if not isinstance(error, asyncio.CancelledError):
            log.error(
                "The agent failed", exc_info=error, extra={"session_id": run.session_id, "run_id": run.run_id}
            )
        self._outcome.failure.CopyFrom(failure_of(error))

    def _on_returned(self, root: asyncio.Task[None]) -> None:
        if self._scope.stopping:
            self._descent.on_loop()
            return
        if self._finishing or self._outcome.HasField("failure"):
            for task in list(self._scope.tasks):
                task.cancel()
        self._report_done(0)

    def _report_done(self, method: int) -> None:
        contexts = []
        outcome = pb.Run()
        outcome.CopyFrom(self._outcome)
        if run := self._scope.run:
            outcome.interrupts.extend(run._raised.interrupts)
            outcome.output_json = run._output
            contexts = run._raised.contexts
        self.send(Done(outcome.SerializeToString(), contexts, method), now=True)

    # What the Run needs

    def send(self, report: Report, size: int = 0, *, now: bool = False) -> None:
        self._put(self.ticket, report, "", size, now)

    def send_text(self, message: OpenMessage, text: str) -> None:
        self._put(self.ticket, message, text, len(text), not self._spoke)
        self._spoke = True

    async def ask(self, question: Asking) -> bytes | None:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[bytes | None] = loop.create_future()

        def settle(data: bytes | None) -> None:
            if not answer.done():
                answer.set_result(data)

        self.send(
            question(self._worker.expect(lambda data: loop.call_soon_threadsafe(settle, data))), now=True
        )
        return await answer

    def ask_blocking(self, question: Asking) -> bytes | None:
        answer: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(question(self._worker.expect(answer.put)), now=True)
        return answer.get()

    def shield(self, entering: bool) -> None:
        self._shields += 1 if entering else -1
        if self._shields != int(entering):
            return
        clock, now = self._descent.clock, time.monotonic()
        clock.shielded_until = inf if entering else now
        self.send(Shielded(entering), now=True)
        # The step after the block must not happen. Clean-up that was already unwinding goes on.
        if not entering and now >= clock.due and not self._scope.halted:
            raise RunStopped

    def finish(self) -> None:
        self._finishing = True
        if root := self._descent.root:
            self._worker.loop.call_soon_threadsafe(self._unwind, root)

    def _unwind(self, root: asyncio.Task[None]) -> None:
        if not self._returned:
            root.cancel()

    def price(self, call: ModelCall) -> float | None:
        return prices.price(self._worker.config.prices, call)
