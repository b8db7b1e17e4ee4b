"""The executors of a superstep. A checkpoint comes only after all of them, and a sub-workflow has none.

So what each finished executor did is kept, and a superstep that runs again starts with all of that done.
"""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentResponse,
    AgentResponseUpdate,
    Executor,
    WorkflowAgent,
    WorkflowEvent,
    WorkflowExecutor,
)
from agent_framework._workflows._state import State

from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.middleware import shows_steps
from runcontrol_server.adapters.agent_framework.outputs import Outputs
from runcontrol_server.adapters.agent_framework.progress import Progress, enclosing
from runcontrol_server.adapters.agent_framework.responses import pieces

_Original = Callable[..., Awaitable[None]]
# Those under way, by the id of their runner's context.
_supersteps: dict[int, "_Superstep"] = {}
# The events of a sub-workflow that whoever runs it acts on.
_RESULTS = ("output", "intermediate")


async def run_superstep(hosting: Hosting, run_iteration: _Original, runner: Any) -> None:
    """Stands in for the runner's `_run_iteration`."""
    if await runner.context.has_messages():
        superstep = _supersteps[id(runner.context)] = _Superstep(hosting, runner)
        try:
            await superstep.run(run_iteration)
        finally:
            del _supersteps[id(runner.context)]


async def run_executor(
    hosting: Hosting,
    execute: _Original,
    executor: Executor,
    message: Any,
    source_executor_ids: list[str],
    state: State,
    runner_context: Any,
    *others: Any,
    **named: Any,
) -> None:
    """Stands in for `Executor.execute`."""

    def execute_with(state: Any, context: Any) -> Awaitable[None]:
        return execute(executor, message, source_executor_ids, state, context, *others, **named)

    if superstep := _supersteps.get(id(runner_context)):
        await superstep.deliver(executor, source_executor_ids, execute_with)
    else:
        await execute_with(state, runner_context)


class _Writes(State):
    """The workflow's state, with a note of the keys that one executor writes."""

    def __init__(self, shared: State) -> None:
        vars(self).update(vars(shared))
        self.keys: dict[str, None] = {}

    def set(self, key: str, value: Any) -> None:
        super().set(key, value)
        self.keys[key] = None

    def delete(self, key: str) -> None:
        super().delete(key)
        self.keys[key] = None


class _Delivery:
    """One executor's handling of one message. It stands in for the runner's context, to see its effects."""

    def __init__(self, runner: Any, executor: Executor, progress: Progress, outputs: Outputs | None) -> None:
        self._context = runner.context
        self._outputs = outputs
        self._executor = executor
        self.progress = progress
        self.writes = _Writes(runner.state)
        self._messages: list[Any] = []
        self._requests: list[WorkflowEvent[Any]] = []
        self._events: list[WorkflowEvent[Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def send_message(self, message: Any) -> None:
        self._messages.append(message)
        await self._context.send_message(message)

    async def add_request_info_event(self, event: WorkflowEvent[Any]) -> None:
        self._requests.append(event)
        await self._context.add_request_info_event(event)

    async def add_event(self, event: WorkflowEvent[Any]) -> None:
        """In the runner's queue, an output could still wait when its executor was stored as finished."""
        if self._outputs:
            self._outputs.report(event)
            return
        if event.type in _RESULTS:
            self._events.append(event)
        await self._context.add_event(event)

    async def effects(self) -> dict[str, Any]:
        state = self.writes
        return {
            "executor": self._executor.id,
            "saved": await self._executor.on_checkpoint_save(),
            "set": {key: state.get(key) for key in state.keys if state.has(key)},
            "deleted": [key for key in state.keys if not state.has(key)],
            "messages": self._messages,
            "requests": self._requests,
            "events": list(_condensed(self._events)),
        }


class _Superstep:
    def __init__(self, hosting: Hosting, runner: Any) -> None:
        self._hosting = hosting
        self._runner = runner
        self._is_served = runner.context is hosting.runner_context
        self._progress = enclosing.get().begin(f"superstep {runner._graph_signature_hash[:8]}")
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._under_way = 0
        # The one that ended last, while the superstep's checkpoint may yet make it needless to store it.
        self._unstored: _Delivery | None = None
        self._finished = sorted(
            (part for part in self._progress.value.values() if "effects" in part),
            key=lambda part: part["number"],
        )
        self._number = len(self._finished)

    async def run(self, run_iteration: _Original) -> None:
        context = self._runner.context
        if self._finished:
            # What the finished executors sent is for the next superstep, so the runner must not take it now.
            arrived = await context.drain_messages()
            for part in self._finished:
                await self._apply(part["effects"])

            async def drain_messages() -> Any:
                del context.drain_messages
                return arrived

            context.drain_messages = drain_messages
        await run_iteration(self._runner)

    async def deliver(self, executor: Executor, sources: list[str], execute: _Original) -> None:
        hosting = self._hosting
        progress = self._progress.begin(f"{executor.id} from {' '.join(sources)}")
        if "effects" in progress.value:
            return
        outputs = Outputs(hosting, progress) if self._is_served else None
        delivery = _Delivery(self._runner, executor, progress, outputs)
        self._under_way += 1
        async with self._locks[executor.id]:
            await self._store_last()
            async with (
                nullcontext() if _contains_steps(executor) else hosting.run.step(within=hosting.unstored)
            ):
                with progress.entered():
                    await execute(delivery.writes, delivery)
                self._under_way -= 1
                if self._is_served and not self._under_way:
                    self._unstored = delivery
                else:
                    await self._store(delivery)

    async def _store_last(self) -> None:
        delivery, self._unstored = self._unstored, None
        if delivery:
            await self._store(delivery)

    async def _store(self, delivery: _Delivery) -> None:
        """An executor whose effects cannot be stored runs again, as if it had been cut off."""
        pickles = self._hosting.pickles
        if pickles and self._progress.is_kept and (effects := pickles.try_encode(await delivery.effects())):
            self._number += 1
            delivery.progress.replace({"effects": effects, "number": self._number})

    async def _apply(self, stored: Any) -> None:
        assert self._hosting.pickles
        effects = self._hosting.pickles.decode(stored, set())
        context, state = self._runner.context, self._runner.state
        await self._runner._executors[effects["executor"]].on_checkpoint_restore(effects["saved"])
        for key, value in effects["set"].items():
            state.set(key, value)
        for key in filter(state.has, effects["deleted"]):
            state.delete(key)
        for message in effects["messages"]:
            await context.send_message(message)
        for event in effects["events"]:
            await context.add_event(event)
        for request in effects["requests"]:
            await context.add_request_info_event(request)


def _condensed(events: list[WorkflowEvent[Any]]) -> Iterator[WorkflowEvent[Any]]:
    """An agent that streams gives an event for each token, which would be slow and large to store."""
    for is_update, group in groupby(events, lambda event: isinstance(event.data, AgentResponseUpdate)):
        alike = list(group)
        if not is_update:
            yield from alike
            continue
        for piece in pieces(AgentResponse.from_updates([event.data for event in alike])):
            event = copy.copy(alike[0])
            event.data = piece
            yield event


def _contains_steps(executor: Executor) -> bool:
    """The framework's executors for agents and workflows do nothing of their own that cannot be repeated."""
    if not type(executor).__module__.startswith("agent_framework"):
        return False
    if isinstance(executor, AgentExecutor):
        return isinstance(executor.agent, WorkflowAgent) or shows_steps(executor.agent)
    return isinstance(executor, WorkflowExecutor)
