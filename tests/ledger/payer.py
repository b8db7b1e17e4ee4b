"""An agent that can go on after a crash. It waits for the folder that its input names, and pays into it."""

import asyncio
from pathlib import Path

from runcontrol_server.agent import replayable


def pay(folder):
    with Path(folder, "payments").open("a") as payments:
        payments.write("x")


@replayable
async def agent(run):
    run.say("waiting")
    while not Path(run.input.text).exists():
        await asyncio.sleep(0.01)
    await run.call(pay, folder=run.input.text)
