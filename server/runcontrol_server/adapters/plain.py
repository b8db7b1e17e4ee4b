"""Agents with no framework: functions of the run, with or without `async` and `yield`."""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from runcontrol_server.agent import Agent, AgentError, Run, is_replayable, live_function_of

# How long a generator that never awaits may keep the loop from other runs, and from its own stop.
_SLICE_SECONDS = 0.005


def adapt(function: Callable[[Run], Any]) -> Agent:
    on_loop = any(
        inspect.iscoroutinefunction(callee) or inspect.isasyncgenfunction(callee)
        for callee in (function, type(function).__call__)
    )

    async def run_agent(run: Run) -> None:
        if run.attempts:
            run.omit_repeats(message for attempt in run.attempts for message in attempt.messages)
        result = function(run) if on_loop else await asyncio.to_thread(_run_blocking, function, run)
        if inspect.isawaitable(result):
            result = await result
        if inspect.isasyncgen(result):
            await _stream(result, run)
        elif isinstance(result, str):
            run.say(result)
        elif result is not None:
            run.set_output(result)

    description = (inspect.getdoc(function) or "").partition("\n")[0]
    return Agent(
        run_agent,
        "plain",
        description,
        client_tools=True,
        can_continue=is_replayable(function),
        live=live_function_of(function),
        takes_history=True,
    )


async def _stream(tokens: AsyncGenerator[Any, Any], run: Run) -> None:
    pause_at = time.monotonic() + _SLICE_SECONDS
    async with aclosing(tokens):
        async for token in tokens:
            _say(run, token)
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_SECONDS


def _run_blocking(function: Callable[[Run], Any], run: Run) -> Any:
    result = function(run)
    if not inspect.isgenerator(result):
        return result
    try:
        for token in result:
            _say(run, token)
            run.check()
    finally:
        result.close()
    return None


def _say(run: Run, token: object) -> None:
    if not isinstance(token, str):
        raise AgentError(f"An agent must yield strings, but this one yielded a {type(token).__name__}")
    run.say(token)
