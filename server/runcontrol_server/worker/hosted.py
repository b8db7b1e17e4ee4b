"""One run inside a worker."""

import asyncio
import contextvars
import logging
import threading
import time
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent import Agent, AgentError, PastRun, Run
from runcontrol_server.agent.failures import failure_of, ungrouped
from runcontrol_server.agent.host import Asking, Host, OpenMessage
from runcontrol_server.agent.inputs import read_input
from runcontrol_server.agent.scope import RunScope, scopes
from runcontrol_server.agent.steps import Steps
from runcontrol_server.agent.usage import ModelCall
from runcontrol_server.contract.reports import Done, FolderJob, FolderOrder, Report, Shielded, Start
from runcontrol_server.contract.storage import Past
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry import worker as telemetry
from runcontrol_server.worker import chores, pasts, wire
from runcontrol_server.worker.activity import Activity
from runcontrol_server.worker.calls import ToolCalls
from runcontrol_server.worker.outbox import Outbox
from runcontrol_server.worker.resources import Resources
from runcontrol_server.worker.stopping import Stopper

if TYPE_CHECKING:
    from runcontrol_server.worker.visits import Visit

log = logging.getLogger("runcontrol.agent")

# Seconds for an MCP client to tell its server of a cancelled call, and for that to act on it.
_COURTESY_SECONDS = 0.2


class HostedRun:
    """The `Host` of a `Run`."""

    # Whether what it has left running goes on once it has completed.
    may_leave_work = True

    def __init__(self, resources: Resources, start: Start) -> None:
        self.scope = RunScope()
        self._resources = resources
        self._isolated = resources.config.isolated
        self._surroundings = resources.surroundings
        self._loop = resources.surroundings.loop
        outbox = Outbox(resources.link, start.ticket)
        self._put, self.together = outbox.put, outbox.together
        self.steps = Steps(self.scope, partial(self.send, now=True), resources.link.send_now)
        self._start = start
        self.activity = Activity(self.scope, self._surroundings, alone=self._isolated)
        self.stopper = Stopper(self.scope, self.activity, self._loop, self._isolated)
        self._outcome = pb.Run()
        self._inquired: list[bytes] = []
        self._calls = ToolCalls(self.activity, self._surroundings)
        self._visit: Visit | None = None
        self._began = False
        self._spoke = False
        self._shields = 0
        self._finishing = False
        self._returned = False
        # A stop that crosses the run's end must not reach the worker's next run.
        self._over = False
        self._ending = threading.Lock()

    # Its life

    def begin(self) -> asyncio.Task[None]:
        """Call `end` when the task is done."""
        context = contextvars.copy_context()
        context.run(scopes.variable.set, self.scope)
        self._began = not self.scope.stopping
        self.stopper.root = self._loop.create_task(self._run_agent(), context=context)
        return self.stopper.root

    async def end(self) -> wire.Unwound:
        unwound = await self._unwind_or_complete()
        if self._visit:
            self._visit.end(unwound.done, unwound.left_inside)
        return unwound

    async def _unwind_or_complete(self) -> wire.Unwound:
        failed = self._outcome.HasField("failure")
        # A call that waits for an answer is open too, and nothing of it is running.
        if self.scope.stopping or failed or not (self.scope.run and self.scope.run._raised.interrupts):
            self._calls.cut_off_the_rest()
        with self._ending:
            asked_to_stop = self.scope.stopping
            self._over = self.may_leave_work and not (asked_to_stop or failed or self._calls.any_was_cut_off)
        if self._over:
            return await self._complete()
        if not asked_to_stop:
            self._begin_clean_up(failed)
        return await self._clean_up(asked_to_stop)

    def ask_to_stop(self, due: float, reason: str) -> None:
        with self._ending:
            if not self._over:
                self.stopper.ask(due, reason)
                self.steps.open_gates()

    def remember(self, past: Past | None, record_count: int) -> None:
        if past and (run := self.scope.run):
            past.records = run._records[:record_count]
            self._resources.pasts.add(self._start.session_key, PastRun(past))

    async def _run_agent(self) -> None:
        if not self._began:
            return
        record = stored.RunRecord.FromString(self._start.record)
        try:
            await self._work(record)
            if not self.scope.stopping:
                if self.scope.run:
                    await self.scope.run._complete()
                self._outcome.status = pb.RUN_STATUS_COMPLETED
        except BaseException as error:
            self._fail(error, record.run)

    async def _work(self, record: stored.RunRecord) -> None:
        start = self._start
        if start.folder:
            await self._enter_folder(start.folder)
        if start.chore:
            await chores.perform(start.chore)
        elif start.inquiry and (inquire := self._resources.agents[record.run.agent].inquire):
            self._inquired = await inquire(start.inquiry)
        elif not start.folder or start.folder.job is FolderJob.RUN:
            await self._call_agent(record)

    async def _enter_folder(self, folder: FolderOrder) -> None:
        # Whatever the template holds makes every fork dearer, so only a server with workspaces has this.
        from runcontrol_server.worker.visits import Visit

        self._visit = Visit(folder, self, self._resources, self._start.ticket)
        await self._visit.begin()

    async def _call_agent(self, record: stored.RunRecord) -> None:
        if record.trace:
            telemetry.continue_trace(record.trace)
        agent = self._resources.agents.get(record.run.agent)
        if agent is None:
            raise AgentError(f"This server has no agent {record.run.agent!r}")
        self.steps.are_replayed = agent.framework == "plain"
        await self._run_with(agent, record)

    async def _run_with(self, agent: Agent, record: stored.RunRecord) -> None:
        run = self.scope.run = await self._prepare(self, self._start, record)
        try:
            await agent.run(run)
        except asyncio.CancelledError:
            if not self._finishing or self.scope.stopping:
                raise
        finally:
            self._returned = True
            run.state.save()

    async def _prepare(self, host: Host, start: Start, record: stored.RunRecord) -> Run:
        input = await read_input(self, start.accepted)
        past = await self._resources.pasts.load(self, start.session_key, record.previous, record.depth - 1)
        if record.run.continuations:
            past = past + await pasts.read(self, record.number, record.depth, record.depth)
        run = Run(host, self.steps, start, record, input, past, self.stopper.abort.signal)
        await run._earlier.load(self, run.attempts, record.barred_call_ids)
        return run

    def _fail(self, error: BaseException, run: pb.Run) -> None:
        error = ungrouped(error)
        if not isinstance(error, asyncio.CancelledError):
            log.error(
                "The agent failed", exc_info=error, extra={"session_id": run.session_id, "run_id": run.run_id}
            )
        self._outcome.failure.CopyFrom(failure_of(error))

    async def _complete(self) -> wire.Unwound:
        """What the run leaves running, it means to leave."""
        if self._finishing:
            for task in self.activity.tasks():
                task.cancel()
        await self.activity.let_short_tasks_end()
        if self._isolated:
            left_inside = self._resources.leftovers.add(self.activity)
        else:
            left_inside = bool(self.activity.has_work_on_loop() or self.activity.jobs())
        if self._visit:
            self._visit.complete(self._surroundings.processes())
        return wire.Unwound(self._done(), left_processes=self.activity.processes(), left_inside=left_inside)

    def _begin_clean_up(self, failed: bool) -> None:
        """For a run that has failed, or has completed with a call cut off. Nobody has asked it to stop."""
        keeps_some = self._isolated and self.may_leave_work and not failed
        spared = self.activity.processes(self._calls.processes_of_cut_off_calls) if keeps_some else []
        self.stopper.sparing = spared
        self.send(wire.CleaningUp(self._done(), spared), now=True)
        self.ask_to_stop(time.monotonic(), "The run has ended")

    async def _clean_up(self, asked_to_stop: bool) -> wire.Unwound:
        await self.stopper.unwind_the_rest()
        if must_end := self._may_have_left_something():
            if self._calls.any_was_cut_off and self._others_may_be_told():
                await asyncio.sleep(_COURTESY_SECONDS)
            if self._isolated:
                telemetry.flush(_COURTESY_SECONDS)
        method = pb.STOP_METHOD_INTERRUPTED if self.stopper.interrupted else pb.STOP_METHOD_COOPERATIVE
        method = method if self._began else pb.STOP_METHOD_NOT_STARTED
        return wire.Unwound(
            self._done(method if asked_to_stop else 0), must_end, self.stopper.has_stopped_background_work
        )

    def _may_have_left_something(self) -> bool:
        # A tool can hand work to anything in its process. Beside other runs, only evidence of that counts.
        if self._calls.any_was_cut_off and (self._isolated or self._surroundings.helpers()):
            return True
        return bool(
            self.stopper.interrupted
            or self.activity.jobs()
            or self.activity.has_work_on_loop()
            or self.activity.may_have_used_a_helper()
        )

    def _others_may_be_told(self) -> bool:
        """Whether the worker has a helper, or a task that serves a connection, besides the calling one."""
        return self._isolated and (len(asyncio.all_tasks()) > 1 or bool(self._surroundings.helpers()))

    def _done(self, method: int = 0) -> Done:
        contexts = self._inquired
        outcome = pb.Run()
        outcome.CopyFrom(self._outcome)
        if run := self.scope.run:
            outcome.interrupts.extend(run._raised.interrupts)
            outcome.output_json = run._output
            contexts = run._raised.contexts
        return Done(outcome.SerializeToString(), contexts, method)

    # What the Run needs

    def send(self, report: Report, size: int = 0, *, now: bool = False) -> None:
        if self._visit and not self.scope.cancelled:
            self._visit.precede(report)
        self._put(report, "", size, now)

    def send_text(self, message: OpenMessage, text: str) -> None:
        self._put(message, text, len(text), not self._spoke)
        if not self._spoke:
            self._spoke = True
            self.teach(run_has_ended=False)

    def teach(self, run_has_ended: bool) -> None:
        if lesson := self._resources.lessons.take(run_has_ended):
            self._resources.link.report(lesson)

    async def ask(self, question: Asking) -> bytes | None:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[bytes | None] = loop.create_future()

        def settle(data: bytes | None) -> None:
            if not answer.done():
                answer.set_result(data)

        id = self._resources.link.expect(lambda data: loop.call_soon_threadsafe(settle, data))
        self.send(question(id), now=True)
        return await answer

    def ask_blocking(self, question: Asking) -> bytes | None:
        answer: SimpleQueue[bytes | None] = SimpleQueue()
        self.send(question(self._resources.link.expect(answer.put)), now=True)
        return answer.get()

    def begin_call(self, call_id: str) -> None:
        self.teach(run_has_ended=False)
        self._calls.begin(call_id)

    def end_call(self, call_id: str, cut_off: bool = False) -> None:
        self._calls.end(call_id, cut_off)
        self.steps.end(call_id)

    def shield(self, entering: bool) -> None:
        self._shields += 1 if entering else -1
        if self._shields != int(entering):
            return
        stopper = self.stopper
        try:
            # The step after the block must not happen. Clean-up that was already unwinding goes on.
            if not entering and time.monotonic() >= stopper.clock.due and not self.scope.cancelled:
                self.scope.stop_here()
        finally:
            stopper.shield(entering)
            self.send(Shielded(entering), now=True)

    def finish(self) -> None:
        self._finishing = True
        if root := self.stopper.root:
            self._loop.call_soon_threadsafe(self._unwind, root)

    def _unwind(self, root: asyncio.Task[None]) -> None:
        if not self._returned:
            root.cancel()

    def price(self, call: ModelCall) -> float | None:
        # The price list makes every fork dearer, so the template has it only if the agents need it.
        from runcontrol_server.worker import prices

        return prices.price(self._resources.config.prices, call)
