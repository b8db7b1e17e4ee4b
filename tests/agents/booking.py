"""A plain agent whose tools can be undone. Its input is a folder, and then what to book.

The file `log` gets "+name" for a booking and "-name" for each try at undoing one.
"""

import asyncio
import os
import time
from pathlib import Path

from runcontrol_server.agent import AgentError, current_run, replayable


def log(folder, line):
    with open(f"{folder}/log", "a") as file:
        file.write(f"{line}\n")


def cancel_booking(folder, name):
    """A "slow" or "bad" one works only once the folder has a file of its name."""
    log(folder, f"-{name}")
    Path(folder, "pid").write_text(str(os.getpid()))
    if name.startswith("bad") and not Path(folder, name).exists():
        raise AgentError("The airline is down")
    while name.startswith("slow") and not Path(folder, name).exists():
        time.sleep(0.01)


async def cancel_on_the_loop(folder, name):
    cancel_booking(folder, name)


def book(folder, name):
    log(folder, f"+{name}")
    if name != "plain":
        current_run().on_rewind(cancel_booking, folder=folder, name=name)


MISTAKES = {
    "lambda": lambda run: run.on_rewind(lambda: None),
    "method": lambda run: run.on_rewind(Path("x").unlink),
    "arguments": lambda run: run.on_rewind(cancel_booking, folder="x"),
    "object": lambda run: run.on_rewind(cancel_booking, folder=object(), name=""),
    "many": lambda run: [run.on_rewind(log, folder="x" * 100_000, line=number) for number in range(11)],
}


@replayable
async def agent(run):
    folder, *names = run.input.text.split()
    for name in names:
        if name == "hang":
            run.emit("hang", os.getpid())
            await asyncio.Event().wait()
        elif name == "ask":
            run.interrupt("Well?")
        elif name == "outside":
            run.on_rewind(cancel_on_the_loop, folder=folder, name=name)
        elif name in MISTAKES:
            MISTAKES[name](run)
        else:
            await run.call(book, folder=folder, name=name)
