"""Keeps a template to fork workers from, and replaces it if it dies or the code is reloaded."""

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
from runcontrol_server.worker.template.inputs import Inputs

log = logging.getLogger("runcontrol.workers")

# New code may take far longer to import than the old did.
_RELOAD_SECONDS = 60


class Forks:
    def __init__(
        self, config: wire.Config, run_memory: int, on_out_of_memory: Callable[[wire.OutOfMemory], None]
    ) -> None:
        self.agents: dict[str, api.Agent] = {}
        # Seconds that loading the agents may take. It is set from how long that took at start-up.
        self.import_limit: float | None = None
        # What every template so far has been loaded from, after `note_inputs`.
        self.inputs = Inputs()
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

    def note_inputs(self) -> None:
        self._recipe = replace(self._recipe, notes_inputs=True)

    async def reload(self) -> None:
        """Later workers have the code as it is now. After a StartupError they still have the earlier."""
        async with self._preparing:
            await self._has_lease.wait()
            earlier, recipe = self._current, wire.Recipe(self._recipe.config, notes_inputs=True)
            await self._make_template(recipe, {}, max(self.import_limit or 0, _RELOAD_SECONDS))
            if earlier:
                earlier.stop_forking()

    async def _template(self) -> Template:
        async with self._preparing:
            await self._has_lease.wait()
            if self._current and self._current.is_alive and self._current.has_watchdog:
                return self._current
            return await self._make_template(self._recipe, self.agents, self.import_limit)

    async def _make_template(
        self, recipe: wire.Recipe, agents: dict[str, api.Agent], seconds: float | None
    ) -> Template:
        """An import that leaves a template unfit to fork is left out of the next, and done by each worker.

        With no `agents`, the code is loaded for the first time.
        """
        for template in list(self._templates):
            if not template.has_watchdog:
                await self._discard(template)
        began, is_new_code = time.monotonic(), not agents
        while True:
            template = Template(self._run_memory, self._on_out_of_memory)
            self._templates.append(template)
            template.set_deadline(self._deadline)
            try:
                prepared = await asyncio.wait_for(template.prepare(recipe, self.inputs), seconds)
            except (StartupError, TimeoutError) as error:
                await self._discard(template)
                raise StartupError(str(error) or "A worker hangs while importing the agents") from None
            if not agents:
                agents = {agent.name: agent for agent in map(api.Agent.FromString, prepared.agents)}
                recipe = replace(
                    recipe,
                    adapters=prepared.adapters,
                    libraries=prepared.libraries,
                    environment=prepared.environment,
                    sources=prepared.sources,
                )
            if not prepared.unshareable:
                break
            recipe = replace(recipe, postponed=[*recipe.postponed, *prepared.unshareable])
            _warn_of_postponed(prepared)
            await self._discard(template)
        if is_new_code:
            self.import_limit = 10 + 10 * (time.monotonic() - began)
        self._current, self._recipe, self.agents = template, recipe, agents
        return template

    async def _discard(self, template: Template) -> None:
        await template.close()
        self._templates.remove(template)


def _warn_of_postponed(prepared: wire.Prepared) -> None:
    for label, reason in prepared.unshareable.items():
        log.warning(
            "%s: its import %s, so each worker has to import it for itself. Workers start sooner, and "
            "share its memory, if it does that on first use instead",
            label,
            reason,
        )
