"""Agents that do to memory what their input says."""

import json
import os
import time
from pathlib import Path
from uuid import uuid4

from runcontrol_server.agent import MemoryWrite, current_run, replayable


async def perform(run, method, *arguments):
    """The last argument may be a dict of keywords, under "with"."""
    options = arguments[-1].get("with") if arguments and isinstance(arguments[-1], dict) else None
    arguments = arguments[:-1] if options else arguments
    if method == "hang":
        run.emit("hanging")
        await run.signal.wait_async()
    elif method == "pass_time":
        # The worker's clock decides what has expired, so a test need not wait.
        real = time.time_ns
        time.time_ns = lambda: real() + int(arguments[0] * 1e9)
        try:
            return await perform(run, *arguments[1])
        finally:
            time.time_ns = real
    elif method == "write":
        await run.memory.write(MemoryWrite(*fields) for fields in arguments[0])
    elif method == "sizes":
        return [len(item.value["text"]) for item in await run.memory.search(*arguments, **options)]
    else:
        result = await getattr(run.memory, method)(*arguments, **options or {})
        if method == "search":
            return [[item.key, item.value, item.score] for item in result]
        return result.value if method == "get" and result else result
    return None


async def plain(run):
    run.set_output([await perform(run, *step) for step in json.loads(run.input.text)])


def remember():
    memory = current_run().memory
    memory.blocking(memory.put((current_run().session_id,), uuid4().hex, {"kept": True}))
    with current_run().effect("outside"):
        pass


@replayable
async def crashing(run):
    await run.call(remember)
    marker = Path(run.input.text)
    if not marker.exists():
        marker.touch()
        os._exit(1)


@replayable
async def waiting(run):
    await run.call(remember)
    if not run.attempts:
        run.emit("waiting")
        await run.signal.wait_async()
