"""An agent that takes memory. The input is a way to take it, how many MiB, and a file to wait for."""

import asyncio
import multiprocessing
import sys
import time
from pathlib import Path


async def agent(run):
    way, mebibytes, file = run.input.text.split()
    size = int(mebibytes) << 20
    if way == "child":
        await asyncio.create_subprocess_exec(sys.executable, "-c", f"held = b'x' * {size}; input()", stdin=-1)
    else:
        held = b"x" * size
        for _ in range(4 if way == "forks" else 0):
            multiprocessing.get_context("fork").Process(target=lambda: time.sleep(len(held))).start()
    yield "holding"
    while not Path(file).exists():
        await asyncio.sleep(0.05)
