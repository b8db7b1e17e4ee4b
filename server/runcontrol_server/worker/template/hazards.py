"""What a process can hold that its forks would lose, or would share by accident."""

import asyncio
import fcntl
import os
import random
import re
import signal
import stat
import sys
from collections.abc import Iterable

from runcontrol_server.system import processes


def find(loop: asyncio.AbstractEventLoop) -> set[str]:
    """Each is in words that can follow "its import"."""
    if signal.getsignal(signal.SIGCHLD) is not signal.SIG_DFL:
        return {"changed what SIGCHLD does"}
    this = processes.current()
    found = {f"started the process {child.pid}" for child in this.children()}
    found |= {f"started the task {task.get_name()}" for task in asyncio.all_tasks(loop)}
    found |= {
        f"opened {target}" for number, target in this.descriptors().items() if not _can_be_shared(number)
    }
    # A lock from `multiprocessing` is such memory, and a worker that is killed could leave it locked.
    mapped = re.findall(rb"^(\S+) rw.s ", processes.read("/proc/self/maps"), re.MULTILINE)
    found |= {f"mapped shared memory at {address.decode()}" for address in mapped}
    if lost := _threads_that_a_fork_loses():
        found.add(f"left {lost} thread{'s' * (lost > 1)} running")
    return found


def find_in_globals(modules: Iterable[str]) -> set[str]:
    """Every fork would draw the same numbers from a generator that one of these modules has made."""
    numpy_random = sys.modules.get("numpy.random")
    kinds = (
        random.Random,
        *(getattr(numpy_random, name, random.Random) for name in ("Generator", "RandomState")),
    )
    return {
        f"made the random generator {module}.{name}"
        for module in modules
        for name, value in vars(sys.modules[module]).items()
        if issubclass(type(value), kinds) and type(value) is not random.SystemRandom
    }


def _can_be_shared(descriptor: int) -> bool:
    """A log file can. Forks would disturb each other's place in any other file, and mix up a connection."""
    mode = os.fstat(descriptor).st_mode
    appends = stat.S_ISREG(mode) and bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
    return appends or stat.S_ISCHR(mode) or stat.S_ISDIR(mode)


def _threads_that_a_fork_loses() -> int:
    """Some libraries stop their threads before a fork, as NumPy does, or restart them after it."""
    if processes.thread_count() == 1:
        return 0
    if (pid := os.fork()) == 0:
        os._exit(min(processes.thread_count(), 255))
    in_fork = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return max(processes.thread_count() - in_fork, 0)
