"""The tools that every kit gives its agent."""

import asyncio
import os
import time
from pathlib import Path

from pydantic import BaseModel

from runcontrol_server.agent import current_run, read_only
from tests.agents import leaving, unruly
from tests.conformance import script


class Verdict(BaseModel):
    answer: str
    score: int


def found(value):
    return "found nothing" if value is None else f"found {value}"


def _append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


async def note(path: str, line: str) -> str:
    """Appends a line to a file."""
    _append(path, line)
    return f"noted {line}"


async def guarded(path: str, line: str) -> str:
    """Appends a line to a file, once that is approved."""
    _append(path, line)
    return f"guarded {line}"


async def echo(text: str, seconds: float) -> str:
    """Answers after a pause."""
    await asyncio.sleep(seconds)
    return f"echoed {text}"


@read_only
async def look(path: str, seconds: float) -> str:
    """Changes nothing that counts, and answers after a pause."""
    _append(path, "looked")
    await asyncio.sleep(seconds)
    return "saw it"


@read_only
async def look_for_file(path: str) -> str:
    """Changes nothing, and returns once a file exists."""
    return await wait_for_file(path)


async def book(path: str, line: str) -> str:
    """Appends a line to a file, and another when it is rewound."""
    return book_blocking(path, line)


def book_blocking(path: str, line: str) -> str:
    """Does the same in a thread."""
    _append(path, line)
    current_run().on_rewind(_append, path=path, line=f"undone {line}")
    return f"booked {line}"


async def hang(path: str) -> str:
    """Writes its process id to a file, and never returns."""
    _append(path, os.getpid())
    await script.hang()
    return "woke"


async def explode(text: str) -> str:
    """Raises."""
    raise ValueError(text)


async def wait_for_file(path: str) -> str:
    """Returns once a file exists."""
    current_run().emit("waiting", os.getpid())
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return "appeared"


def sleep_then_note(path: str, seconds: float) -> str:
    """Blocks, and then writes a file."""
    current_run().emit("waiting", os.getpid())
    time.sleep(seconds)
    _append(path, "too late")
    return "slept"


async def await_signal(label: str) -> str:
    """Returns when the run is asked to stop."""
    run = current_run()
    run.emit("waiting", os.getpid())
    await run.signal.wait_async()
    return f"{label} saw {run.signal.reason}"


def block_on_signal(label: str) -> str:
    """Blocks until the run is asked to stop."""
    run = current_run()
    run.emit("waiting", os.getpid())
    run.signal.wait()
    return f"{label} saw {run.signal.reason}"


def block_unruly(name: str, folder: str) -> str:
    """Performs a blocking behaviour of the unruly agent."""
    getattr(unruly, name)(Path(folder))
    return "returned"


async def await_unruly(name: str, folder: str) -> str:
    """Performs any behaviour of the unruly agent."""
    await unruly.perform(name, folder)
    return "returned"


async def leave_running(folder: str) -> str:
    """Starts a process that goes on after the call."""
    leaving.serve(Path(folder))
    return "serving"


# Those that need no approval.
FREE = [note, echo, hang, explode, wait_for_file, sleep_then_note, await_signal, block_on_signal]
FREE += [block_unruly, await_unruly, leave_running, look, look_for_file, book, book_blocking]
