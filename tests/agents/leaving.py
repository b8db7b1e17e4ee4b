"""An agent whose turns leave things running. The input is `leave`, a behaviour's name and a folder."""

import asyncio
import os
import subprocess
import threading
import time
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
    _, name, folder = run.input.text.split()
    async with run.tool(name):
        result = globals()[name](Path(folder))
    return {"worker": os.getpid(), "result": result}
