"""Keeps a template to fork workers from, and replaces it if it dies."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.supervisor.template import Template
from runcontrol_server.worker import wire

log = logging.getLogger("runcontrol.workers")


class Forks:
    def __init__(
        self, config: wire.Config, run_memory: int, on_out_of_memory: Callable[[wire.OutOfMemory], None]
    ) -> None:
        self.agents: dict[str, api.Agent] = {}
        # Seconds that loading the agents may take. It is set from how long that took at start-up.
        self.import_limit: float | None = None
        self._recipe = wire.Recipe(config)
        self._run_memory = run_memory
        self._on_out_of_memory = on_out_of_memory
        self._current: Template | None = None
        # It also has those that are dead, or are yet to be prepared.
        self._templates: list[Template] = []
        self._deadline = inf
        self._has_lease = asyncio.Event()
        self._has_lease.set()
        self._preparing = asyncio.Lock()
        self._checks = asyncio.Semaphore(8)

    @property
    def has_postponed_imports(self) -> bool:
        return bool(self._recipe.postponed)

    async def fork_worker(self) -> socket.socket:
        """Raises a StartupError if there is no template, and none can be made."""
        return (await self._template()).fork(wire.ForkWorker())

    async def check_schemas(self, checks: list[tuple[str, str, bool]]) -> list[str]:
        async with self._checks:
            return await (await self._template()).check_schemas(checks)

    def learn(self, lesson: wire.Lesson) -> None:
        if self._current:
            self._current.learn(lesson)

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self._has_lease.set()
        for template in self._templates:
            template.set_deadline(deadline)

    def end_all(self) -> None:
        """Ends every worker, without waking those that are paused. None starts until the next deadline."""
        self._has_lease.clear()
        self._current = None
        for template in self._templates:
            template.end()

    def hear_watchdogs(self) -> None:
        for template in self._templates:
            template.hear_watchdog()

    async def close(self) -> None:
        await asyncio.gather(*(template.close() for template in self._templates))

    async def _template(self) -> Template:
        async with self._preparing:
            await self._has_lease.wait()
            if not (self._current and self._current.is_alive and self._current.has_watchdog):
                for template in list(self._templates):
                    if not template.has_watchdog:
                        await self._discard(template)
                self._current = await self._make_template()
            return self._current

    async def _make_template(self) -> Template:
        """An import that leaves a template unfit to fork is left out of the next, and done by each worker."""
        began = time.monotonic()
        while True:
            template = Template(self._run_memory, self._on_out_of_memory)
            self._templates.append(template)
            template.set_deadline(self._deadline)
            try:
                prepared = await asyncio.wait_for(template.prepare(self._recipe), self.import_limit)
            except (StartupError, TimeoutError) as error:
                await self._discard(template)
                raise StartupError(str(error) or "A worker hangs while importing the agents") from None
            self._take_note_of(prepared)
            if not prepared.unshareable:
                self.import_limit = self.import_limit or 10 + 10 * (time.monotonic() - began)
                return template
            await self._discard(template)

    def _take_note_of(self, prepared: wire.Prepared) -> None:
        if not self.agents:
            self.agents = {agent.name: agent for agent in map(api.Agent.FromString, prepared.agents)}
            self._recipe = wire.Recipe(
                self._recipe.config,
                [],
                prepared.adapters,
                prepared.libraries,
                prepared.environment,
                prepared.sources,
            )
        self._recipe = replace(self._recipe, postponed=[*self._recipe.postponed, *prepared.unshareable])
        for label, reason in prepared.unshareable.items():
            log.warning(
                "%s: its import %s, so each worker has to import it for itself. Workers start sooner, and "
                "share its memory, if it does that on first use instead",
                label,
                reason,
            )

    async def _discard(self, template: Template) -> None:
        await template.close()
        self._templates.remove(template)
