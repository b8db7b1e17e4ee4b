"""Watches what the behaviours of `agents/unruly.py` do, and the processes that do it."""

import time
from contextlib import suppress

import psutil

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import AGENTS, eventually

UNRULY = f"unruly={AGENTS}/unruly.py:agent"


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def acts(folder):
    """The process id of each act so far."""
    file = folder / "acts"
    return [int(pid) for pid in file.read_text().split()] if file.exists() else []


def first_act(folder):
    return eventually(lambda: acts(folder))[0]


def still_acts(folder):
    """Waits for one more act."""
    before = len(acts(folder))
    return eventually(lambda: len(acts(folder)) > before)


def has_stopped(folder):
    """Nothing has acted since this was called. Only a worker that lives on takes time to show that."""
    before = acts(folder)
    if not all(map(gone, set(before))):
        time.sleep(0.1)
    return acts(folder) == before


def method_of(run):
    return pb.StopMethod.Name(run.stop.method).removeprefix("STOP_METHOD_")


def misbehave(api, session, name, folder, *words):
    """A run of the unruly agent, with the id of its worker as `worker`."""
    stream = api.start(session, " ".join([name, str(folder), *words]), agent="unruly")
    stream.worker = int(stream.until("custom").custom.value_json)
    return stream


def descendants(server):
    return [process for process in psutil.Process(server.process.pid).children(True) if not gone(process.pid)]


def template_of(server):
    """Below the server is a watchdog, then the template, then a keeper for each worker."""
    (watchdog,) = (
        process for process in psutil.Process(server.process.pid).children() if not gone(process.pid)
    )
    return watchdog.children()[0]


def workers_of(server):
    workers = []
    for keeper in template_of(server).children():
        with suppress(psutil.NoSuchProcess):
            workers += keeper.children()[:1]
    return workers
