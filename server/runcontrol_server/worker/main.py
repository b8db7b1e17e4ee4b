"""A worker process. It takes orders from the server, and hosts the runs that it is given."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from types import FrameType
from typing import NoReturn

from runcontrol_server.agent.scope import RunScope, scopes
from runcontrol_server.contract.live import Connect, Deliver
from runcontrol_server.contract.reports import Start
from runcontrol_server.system import processes
from runcontrol_server.system.processes import Process
from runcontrol_server.telemetry import worker as telemetry
from runcontrol_server.worker import wire
from runcontrol_server.worker.activity import Surroundings
from runcontrol_server.worker.connections import HostedConnection
from runcontrol_server.worker.hosted import HostedRun
from runcontrol_server.worker.leftovers import LeftoverWatch
from runcontrol_server.worker.lessons import Lessons
from runcontrol_server.worker.link import Link
from runcontrol_server.worker.loading import Loader
from runcontrol_server.worker.loop import NO_RUN, Loop
from runcontrol_server.worker.pasts import Pasts
from runcontrol_server.worker.resources import Resources
from runcontrol_server.worker.stopping import INTERRUPT_SIGNAL
from runcontrol_server.worker.threads import OwnThread

log = logging.getLogger("runcontrol.worker")


class WorkerProcess:
    def __init__(
        self, config: wire.Config, loader: Loader, loop: Loop, lessons: Lessons, connection: socket.socket
    ) -> None:
        self._config = config
        self._loader = loader
        self._loop = loop
        self._link = link = Link(connection, config.isolated)
        worker, keeper = processes.current(), Process.find(os.getppid())
        assert keeper
        link.report(wire.Forked(worker, keeper))
        surroundings = Surroundings(loop, worker, keeper)
        leftovers = LeftoverWatch(surroundings, link.report)
        self._resources = Resources(
            config, loader.agents, link, surroundings, leftovers, lessons, Pasts(config.isolated)
        )
        # By ticket, from a run's start until the server has stored its end.
        self._runs: dict[int, HostedRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # With isolation, the run that has the worker to itself.
        self._sole_run: HostedRun | None = None

    def serve(self) -> NoReturn:
        self._loop.reopen()
        scopes.variable.set(None)
        scopes.by_default = self._scope_without_context
        scopes.sharing = self._resources.surroundings.sharing
        # `random` does this for itself. Otherwise every worker would draw the same numbers.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        OwnThread(self._read, "reader").start()
        self._load_postponed_agents()
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt_signal)
        telemetry.start(self._config.otlp_endpoint)
        self._link.report(wire.Ready())
        while True:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                log.warning("An agent's task or callback tried to end the worker", exc_info=True)

    def _load_postponed_agents(self) -> None:
        if not self._loader.postponed:
            return
        with scopes.sharing():
            problems = [problem for target in self._loader.postponed for problem in self._loader.load(target)]
        if problems:
            self._link.report(wire.Broken("\n".join(problems)))
            os._exit(0)
        self._loop.make_current()

    def _read(self) -> None:
        """In a thread of its own, so that a stop arrives while the loop is blocked."""
        try:
            for orders in self._link.orders():
                for order in orders:
                    self._obey(order)
            telemetry.flush(wire.CLEAN_UP)
        except BaseException:
            log.exception("A worker could not follow an order")
        finally:
            os._exit(0)

    def _obey(self, order: wire.Order) -> None:
        on_loop = self._loop.call_soon_threadsafe
        match order:
            case Start():
                hosted = self._runs[order.ticket] = (
                    HostedConnection(self._resources, order)
                    if isinstance(order, Connect)
                    else HostedRun(self._resources, order)
                )
                on_loop(self._begin, hosted, order, context=NO_RUN)
            case Deliver() if isinstance(connection := self._runs.get(order.ticket), HostedConnection):
                connection.deliver(order.frame)
            case wire.Stop() if order.ticket in self._runs:
                self._runs[order.ticket].ask_to_stop(order.due, order.reason)
            case wire.Pause() if order.ticket in self._runs:
                self._runs[order.ticket].steps.pause(order.active)
            case wire.Answer():
                self._link.deliver(order)
            case wire.Remember() if order.ticket in self._runs:
                on_loop(self._runs.pop(order.ticket).remember, order.past, order.record_count, context=NO_RUN)
            case wire.Forget():
                on_loop(self._resources.pasts.forget, order.session_key, context=NO_RUN)

    def _begin(self, hosted: HostedRun, start: Start) -> None:
        if self._config.isolated:
            self._sole_run = hosted
            self._resources.leftovers.begin_run(start.session_key)
        # No task waits for the agent's, since an agent may cancel or await all the tasks that it can find.
        hosted.begin().add_done_callback(lambda _: self._begin_to_end(hosted), context=NO_RUN)

    def _begin_to_end(self, hosted: HostedRun) -> None:
        task = self._loop.create_task(self._end(hosted))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _end(self, hosted: HostedRun) -> None:
        unwound = await hosted.end()
        self._sole_run = None
        hosted.teach(run_has_ended=False)
        hosted.send(unwound, now=True)
        hosted.teach(run_has_ended=True)
        if self._config.isolated:
            self._resources.leftovers.end_run()

    def _scope_without_context(self) -> RunScope | None:
        hosted = self._sole_run
        return hosted.scope if hosted and hosted.activity.owns_thread(threading.get_ident()) else None

    def _on_interrupt_signal(self, number: int, frame: FrameType | None) -> None:
        hosted = self._sole_run
        if hosted and scopes.current() is hosted.scope and not self._link.main_is_writing:
            hosted.stopper.interrupt_loop()
