"""A worker process: many runs on one loop."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NoReturn

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.agent import Agent
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.reports import Start
from runcontrol_server.system import garbage
from runcontrol_server.telemetry import worker as telemetry
from runcontrol_server.worker import wire
from runcontrol_server.worker.hooks import Loop
from runcontrol_server.worker.hosted import Hosted
from runcontrol_server.worker.ladder import Ladder
from runcontrol_server.worker.link import Link, die
from runcontrol_server.worker.loading import Loader
from runcontrol_server.worker.pasts import Pasts

log = logging.getLogger("runcontrol.worker")


class Worker:
    def __init__(self, config: wire.Config, connection: socket.socket, tickets: int) -> None:
        self.config = config
        self.loop = Loop()
        self.link = Link(connection)
        self.ladder = Ladder(self.loop, self.link)
        self.pasts = Pasts()
        self.agents: dict[str, Agent] = {}
        self._tickets = tickets
        self._claimed = 0
        self._runs: dict[int, Hosted] = {}
        self._question_ids = count(1)
        self._expected: dict[int, Callable[[bytes | None], object]] = {}

    def serve(self) -> NoReturn:
        asyncio.set_event_loop(self.loop)
        threading.Thread(target=self._read, name="runcontrol-reader", daemon=True).start()
        loader = Loader(self.config.options)
        try:
            loader.load(*self.config.targets)
        except StartupError as error:
            self.link.put(0, wire.Unfit(str(error)), "", 0, True)
            die()
        self.agents = loader.agents
        telemetry.start(self.config.otlp_endpoint)
        described = [
            api.Agent(
                name=name,
                description=it.description,
                framework=it.framework,
                client_tools=it.client_tools,
                default_streaming=api.STREAMING_MESSAGES if it.checks_replies else api.STREAMING_TOKENS,
            )
            for name, it in self.agents.items()
        ]
        # The agent's module may have run and closed a loop of its own.
        asyncio.set_event_loop(self.loop)
        garbage.settle()
        self.link.put(
            0, wire.Ready([it.SerializeToString() for it in described], loader.modules), "", 0, True
        )
        self._beat()
        while True:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                log.warning("An agent's task or callback tried to end the worker", exc_info=True)

    def expect(self, on_answer: Callable[[bytes | None], object]) -> int:
        id = next(self._question_ids)
        self._expected[id] = on_answer
        return id

    def _beat(self) -> None:
        self.link.put(0, wire.Beat(), "", 0, True)
        self.loop.call_later(wire.BEAT, self._beat)

    def _read(self) -> None:
        """In a thread of its own, so that a stop arrives while the loop is blocked."""
        try:
            for orders in self.link.orders():
                for order in orders:
                    self._obey(order)
            telemetry.finish()
        finally:
            die()

    def _obey(self, order: Start | wire.Stop | wire.Answer | wire.Ended) -> None:
        match order:
            case Start():
                hosted = self._runs[order.ticket] = Hosted(self, order)
                self.loop.call_soon_threadsafe(self._begin, hosted)
            case wire.Stop() if order.ticket in self._runs:
                self._runs[order.ticket].stop(order.due, order.reason)
            case wire.Answer():
                # The asker's loop, if it is not the worker's, may have closed.
                with suppress(RuntimeError):
                    self._expected.pop(order.id)(order.data)
            case wire.Ended() if order.ticket in self._runs:
                self.loop.call_soon_threadsafe(
                    self._runs.pop(order.ticket).end, order.past, order.record_count
                )

    def _begin(self, hosted: Hosted) -> None:
        """A run is ours only if we read its ticket from the pipe before the server took it back."""
        if self._claimed < hosted.ticket:
            with suppress(BlockingIOError):
                (self._claimed,) = wire.TICKET.unpack(os.read(self._tickets, wire.TICKET.size))
        if self._claimed == hosted.ticket:
            hosted.begin()
