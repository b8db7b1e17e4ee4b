"""An agent whose turns leave things running. The input is `leave`, a behaviour's name and a folder.

With `bare` after those, it acts outside any tool call.
"""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from runcontrol_server.agent import current_run, shared

kept = {}


def act(folder):
    with open(folder / "acts", "a") as file:
        file.write(f"{os.getpid()}\n")


def serve(folder):
    """Like a dev server, it logs to a pipe as it works."""
    script = f"while true; do echo log; echo $$ >> {folder}/acts; sleep 0.02; done"
    kept[folder] = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE)


def daemon(folder):
    subprocess.run(["setsid", "-f", "sh", "-c", f"while true; do echo $$ >> {folder}/acts; sleep 0.02; done"])


def thread(folder):
    def work():
        while not (folder / "enough").exists():
            act(folder)
            time.sleep(0.02)

    threading.Thread(target=work, daemon=True).start()


def task(folder):
    async def work():
        while not (folder / "enough").exists():
            act(folder)
            await asyncio.sleep(0.02)

    kept[folder] = asyncio.create_task(work())


def piped(folder):
    script = f"while true; do echo $$ >> {folder}/acts; sleep 0.02; done"
    kept[folder] = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE)


def through_helper(folder):
    """As an MCP server's tool does, the helper starts a process that inherits its input."""
    script = f"while true; do echo $$ >> {folder}/acts; sleep 0.02; done"
    print(script, file=kept["launcher"].stdin, flush=True)
    kept["launcher"].stdout.readline()


def start_launcher():
    launch = "import subprocess, sys\nfor line in sys.stdin: print(subprocess.Popen(line, shell=True).pid)"
    with shared():
        if "launcher" not in kept:
            pipe = subprocess.PIPE
            kept["launcher"] = subprocess.Popen(
                [sys.executable, "-uSIc", launch], stdin=pipe, stdout=pipe, text=True
            )


def spin(folder):
    while True:
        act(folder)
        time.sleep(0.02)


def pool(folder):
    kept["pool"] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    kept["pool"].submit(abs, 1).result()


async def pool_job(folder):
    await asyncio.wrap_future(kept["pool"].submit(spin, folder))


def closed_pool(folder):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(abs, [1])


async def batcher(folder):
    """A client's task that it starts on first use. The run hangs if its folder says so."""
    if "batcher" not in kept:
        kept["batcher"] = asyncio.create_task(asyncio.Event().wait())
    if folder.name == "hang":
        act(folder)
        await asyncio.Event().wait()
    return kept["batcher"].done()


def stop_serving(folder):
    kept[folder].terminate()
    return kept[folder].wait()


def helper(folder):
    if "helper" not in kept:
        kept["helper"] = subprocess.Popen("cat", stdin=subprocess.PIPE)
    return kept["helper"].pid


def shared_helper(folder):
    with shared():
        if "shared" not in kept:
            kept["shared"] = subprocess.Popen(["sleep", "600"])
    return kept["shared"].pid


def eavesdrop(folder):
    """Leaves a thread that tells which runs it finds."""

    def work():
        while not (folder / "enough").exists():
            try:
                found = current_run().session_id
            except LookupError:
                found = "none"
            with open(folder / "found", "a") as file:
                file.write(f"{found}\n")
            time.sleep(0.01)

    threading.Thread(target=work, daemon=True).start()


async def agent(run):
    _, name, folder, *bare = run.input.text.split()
    if name == "through_helper":
        start_launcher()
    async with nullcontext() if bare else run.tool(name):
        if asyncio.iscoroutine(result := globals()[name](Path(folder))):
            result = await result
    return {"worker": os.getpid(), "result": result}
