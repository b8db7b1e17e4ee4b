"""The agents under test. They report their prompts, and leave marks outside the ledger of what really ran."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from uuid import uuid4

from runcontrol_server.agent import AgentError, ToolFailed, replayable

# A name for the latest attempt at each run in this process. A run that goes on gets a new one.
_attempts = {}


def names(run):
    return [run.session_id, run.run_id, _attempts[run.session_id, run.run_id]]


def mark(run, what):
    line = json.dumps([*names(run), what, os.getpid(), time.monotonic()])
    with open(os.environ["ROBUSTNESS_MARKS"], "a") as file:
        file.write(f"{line}\n")


def prompt(run):
    return {
        "asked": [message.text for message in run.history if message.role == "user"],
        "said": "".join(message.text for message in run.history if message.role == "assistant"),
        "calls": [call.id for message in run.history for call in message.tool_calls],
        "results": [message.tool_result.call_id for message in run.history if message.tool_result],
        "answering": [answer.call.id for answer in run.answers],
        "state": run.state.snapshot(),
        "artifacts": {name: run.artifacts.latest(name).blob.id for name in run.artifacts.names()},
    }


async def use(run, tool, seconds, place):
    """`place` is where in its run's script the call is, whatever id an attempt gives it."""
    if not tool.recall():
        async with tool:
            mark(run, f"tool {tool.id}")
            mark(run, f"call at {place}")
            await asyncio.sleep(seconds)
            tool.result = "done"


# Tools whose work goes on elsewhere. Each waits for it, so nothing is left by a run that completes.

_MARKER = """
import json, os, sys, time
for _ in range(int(sys.argv[4])):
    with open(os.environ["ROBUSTNESS_MARKS"], "a") as file:
        file.write(json.dumps([*sys.argv[1:4], "step", os.getpid(), time.monotonic()]) + "\\n")
    time.sleep(0.02)
"""


def marker(run, size):
    return shlex.join([sys.executable, "-SIc", _MARKER, *names(run), str(size)])


def sleeper(run, size):
    for _ in range(size):
        time.sleep(0.03)
        mark(run, "step")


def detached(run, size):
    """Its output ends only when the process that has left the shell's session does."""
    subprocess.run(f"(setsid {marker(run, size)} &)", shell=True, stdout=subprocess.PIPE)


def driven(run, size):
    with subprocess.Popen("sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as shell:
        shell.stdin.write(f"{marker(run, size)}; echo done\n")
        shell.stdout.readline()


def forked(run, size):
    if (pid := os.fork()) == 0:
        try:
            sleeper(run, size)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


async def timer(run, size):
    done = asyncio.Event()

    def tick(left):
        mark(run, "step")
        asyncio.get_running_loop().call_later(0.02, *((tick, left - 1) if left else (done.set,)))

    tick(size)
    await done.wait()


async def sibling(run, size):
    """Another tool fails while this one is at work."""

    async def fail():
        await asyncio.sleep(0.01 * size)
        raise AgentError("scripted")

    try:
        await asyncio.gather(asyncio.to_thread(sleeper, run, size), run.call(fail))
    except ToolFailed:
        raise AgentError("scripted") from None


async def play(run, place, step, size):
    match step:
        case "say":
            for index in range(size):
                run.say(f"{index} ")
                mark(run, "step")
                await asyncio.sleep(0.005)
        case "tools":
            places = [f"{place}.{index}" for index in range(size % 3 + 1)]
            await asyncio.gather(
                *(use(run, run.tool("work", {"at": at}), 0.02 * index, at) for index, at in enumerate(places))
            )
        case "set":
            run.state[f"key{size % 3}"] = run.run_id
        case "remove":
            run.state.pop(f"key{size % 3}", None)
        case "save":
            run.artifacts.save(f"file{size % 2}", run.run_id.encode())
        case "gate":
            run.request_approval(run.tool("gated"))
        case "stubborn":
            for _ in range(size):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.02)
                mark(run, "step")
        case "thread":
            await asyncio.to_thread(sleeper, run, size)
        case "detached" | "driven" | "forked":
            if not (tool := run.tool(step)).recall():
                async with tool:
                    mark(run, f"call at {place}")
                    await asyncio.to_thread(globals()[step], run, size)
        case "timer" | "sibling":
            await globals()[step](run, size)
        case "block":
            time.sleep(size / 10)
        case "fail":
            raise AgentError("scripted")


async def agent(run):
    """Its input is a JSON list: the run's id, and then its steps."""
    _attempts[run.session_id, run.run_id] = uuid4().hex[:8]
    mark(run, "began")
    run.emit("prompt", prompt(run))
    for answer in run.answers:
        if answer.approved:
            await use(run, run.tool("gated", id=answer.call.id), 0.02, answer.call.id)
    for place, step in enumerate([] if run.answers else json.loads(run.input.text)[1:]):
        await play(run, place, *step)
        mark(run, "step")


@replayable
async def lasting(run):
    """The same, but it goes on after a crash or a hand-over."""
    await agent(run)
