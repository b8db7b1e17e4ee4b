"""Trees of processes, as Linux shows them in /proc.

psutil finds a process's children by reading every process on the machine, which is too slow beside
thousands of workers. The kernel's own lists of children cost only what the tree holds.
"""

import asyncio
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

log = logging.getLogger("runcontrol.workers")

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.PyDLL(None, use_errno=True)
# A process that has been sent SIGKILL runs no more of its code, even if a dead disk keeps it from exiting.
_LONGEST_EXIT_SECONDS = 5


def read(path: str) -> bytes:
    """A small file of the kernel's. It is empty if what it describes is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _status(path: str) -> list[bytes]:
    """The fields of a `stat` file from the third on. The second is a name, which can hold anything."""
    return read(f"{path}/stat").rpartition(b")")[2].split()


class Process(NamedTuple):
    """The start time tells it from a later process with the same id."""

    pid: int
    start_time: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        status = _status(f"/proc/{pid}")
        return cls(pid, int(status[19])) if status else None

    def exists(self) -> bool:
        """True until its parent has collected its exit status."""
        return Process.find(self.pid) == self

    def has_exited(self) -> bool:
        return all(state in (b"Z", b"X") for state in self._thread_states())

    def is_working(self) -> bool:
        """Whether it is using a CPU or the disk right now, or waiting its turn to."""
        return any(state in (b"R", b"D") for state in self._thread_states())

    def _thread_states(self) -> Iterable[bytes]:
        return (status[0] for thread in _threads(self.pid) if (status := _status(thread)))

    def children(self) -> list["Process"]:
        pids = b" ".join(read(f"{thread}/children") for thread in _threads(self.pid)).split()
        return [child for pid in pids if (child := Process.find(int(pid)))]

    def descendants(self, sparing: Collection["Process"] = ()) -> list["Process"]:
        """Parents come before their children. The processes in `sparing` are left out, with theirs."""
        found = [self] if self.exists() else []
        for parent in found:
            found += (child for child in parent.children() if child not in sparing)
        return found[1:]

    def descriptor(self, number: int | str) -> str:
        """What a file descriptor leads to: a path, or words such as "pipe:[123]". Empty if it is closed."""
        try:
            return os.readlink(f"/proc/{self.pid}/fd/{number}")
        except OSError:
            return ""

    def descriptors(self) -> dict[int, str]:
        numbers = _list(f"/proc/{self.pid}/fd")
        return {int(number): target for number in numbers if (target := self.descriptor(number))}

    def open_output(self, number: int) -> int | None:
        """Becomes a reader of the pipe that the process writes to. Without any, a write would kill it."""
        with suppress(OSError):
            if self.descriptor(number).startswith("pipe:"):
                return os.open(f"/proc/{self.pid}/fd/{number}", os.O_RDONLY | os.O_NONBLOCK)
        return None

    def has_lost_its_folder(self) -> bool:
        with suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/cwd").endswith(" (deleted)")
        return False

    def command_line(self) -> bytes:
        return read(f"/proc/{self.pid}/cmdline")

    def send(self, number: signal.Signals) -> None:
        with suppress(OSError):
            if self.exists():
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send(signal.SIGTERM)


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _threads(pid: int) -> list[str]:
    return [f"/proc/{pid}/task/{thread}" for thread in _list(f"/proc/{pid}/task")]


def current() -> Process:
    process = Process.find(os.getpid())
    assert process
    return process


def thread_count() -> int:
    """Of this process, with those that native code has started."""
    return len(_threads(os.getpid()))


def can_list_children() -> bool:
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def fork_bare() -> int:
    """For a child that will only fork again and wait. Python's steps after a fork would cost it 1 MiB."""
    if thread_count() > 1:
        # Those steps are what frees the child from the other threads.
        return os.fork()
    if (pid := int(_libc.fork())) < 0:
        raise OSError(ctypes.get_errno(), "cannot fork")
    return pid


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, so none leaves its tree."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def collect_ended_children() -> bool:
    """Tells whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


async def end(find: Callable[[], list[Process]], patience: float) -> None:
    """Sends SIGTERM to what `find` gives, and after `patience` seconds SIGKILL. Waits for their end."""
    began, first_tick = time.monotonic(), _current_tick()
    warned: set[Process] = set()
    with ExitStack() as outputs:
        # A process that changes its parent during a walk of the tree can be missed by that walk.
        while left := find() or find():
            # One that has started since the first SIGTERM may be part of a clean-up.
            older = [process for process in left if not warned or process.start_time < first_tick]
            for process in older:
                if process not in warned:
                    _warn(process, outputs)
            warned.update(older)
            waited = time.monotonic() - began
            if waited >= patience:
                for process in left:
                    process.send(signal.SIGKILL)
            if waited > patience + _LONGEST_EXIT_SECONDS:
                log.warning("Process %d has not exited after SIGKILL", left[0].pid)
                return
            await asyncio.sleep(0.001 if waited < 0.02 else 0.01)


def _current_tick() -> int:
    """The start time of a process that would start now."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def _warn(process: Process, outputs: ExitStack) -> None:
    # Its reader may be dead already, and a shell's trap often prints before it cleans up.
    for descriptor in filter(None, map(process.open_output, (1, 2))):
        outputs.callback(os.close, descriptor)
    process.terminate()
