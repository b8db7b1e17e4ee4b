"""A plain agent that can go on. Its input is a folder, and then the names of its steps.

Each step appends its name to the file `log`. One whose name starts with "wait" or "look" then emits its
process id, and returns once the folder has a file of its name.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from runcontrol_server.agent import ToolFailed, current_run, read_only, replayable


def begin(folder, name):
    with open(f"{folder}/log", "a") as log:
        log.write(f"{name}\n")
    current_run().emit(name, os.getpid())
    return not name.startswith(("wait", "look")) or Path(folder, name).exists()


async def act(folder, name):
    if not begin(folder, name):
        while not Path(folder, name).exists():
            await asyncio.sleep(0.01)
    if name.endswith("defer"):
        current_run().on_complete("deferred", lambda: act(folder, "deferred"))
    if name == "fail":
        raise ValueError(name)
    current_run().add_usage(10, 1, cost_usd=0.5)
    return name * (2**20 if name == "big" else 1)


@read_only
async def look(folder, name):
    return await act(folder, name)


@replayable
async def agent(run):
    folder, *names = (run.answers[0].payload if run.answers else run.input.text).split()
    for name in names:
        yield f"{name}: "
        if name == "secret":
            run.interrupt("What are the next steps?", secret=True)
            return
        try:
            result = await run.call(look if name.startswith("look") else act, folder=folder, name=name)
        except (ToolFailed, ValueError):
            result = ""
        yield f"{len(result)}. "
    run.set_output({"settings": run.input.settings, "history": [message.text for message in run.history]})


@replayable
def blocking(run):
    folder, *names = run.input.text.split()
    for name in names:
        use = run.tool("act", {"name": name})
        if name.startswith("careless") or not use.recall():
            with use:
                begin(folder, name)
                while name.startswith("wait") and not Path(folder, name).exists():
                    time.sleep(0.01)


@read_only
def read(path):
    return Path(path).read_text()


@replayable
async def reader(run):
    folder, name = run.input.text.split()
    with suppress(ToolFailed, OSError):
        yield await run.call(read, path=f"{folder}/optional")
    await run.call(act, folder=folder, name="a")
    yield await run.call(read, path=f"{folder}/{name}")


async def outer(folder):
    return await current_run().call(act, folder=folder, name="a")


@replayable
async def nesting(run):
    folder, name = run.input.text.split()
    async with run.step():
        await run.call(act, folder=folder, name="b")
    await run.call(outer, folder=folder)
    await run.call(look, folder=folder, name=name)
    await run.call(act, folder=folder, name="a")


async def unmarked(run):
    async for text in agent(run):
        yield text
