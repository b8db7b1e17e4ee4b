"""How much memory there is left for the server and its workers, and how much a process takes."""

import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from runcontrol_server.contract import limits
from runcontrol_server.system.processes import Process, read


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # The fields of memory.stat that count cached files, which the kernel drops before it kills anything.
    cache: tuple[bytes, ...]


_V1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", (b"total_inactive_file", b"total_active_file")
)
_V2 = _CgroupFiles("memory.max", "memory.current", (b"inactive_file", b"active_file"))


def _sum_of_fields(text: bytes, *names: bytes) -> int:
    return sum(map(int, re.findall(rb"^(?:%b):? +(\d+)" % b"|".join(names), text, re.MULTILINE)))


def _cgroups(process: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """The folder of the process's memory cgroup, and those of the ancestors that it can see."""
    memberships = [line.split(":", 2) for line in read(f"{process}/cgroup").decode().splitlines()]
    for mount in read(f"{process}/mountinfo").decode(errors="replace").splitlines():
        root, place = mount.split()[3:5]
        kind, *_, options = mount.partition(" - ")[2].split()
        for _, controllers, path in memberships:
            v1 = kind == "cgroup" and "memory" in options.split(",") and "memory" in controllers.split(",")
            if (v1 or (kind == "cgroup2" and not controllers)) and Path(path).is_relative_to(root):
                inside = Path(path).relative_to(root)
                yield from ((Path(place, folder), _V1 if v1 else _V2) for folder in (inside, *inside.parents))


class Allowance:
    """The machine's memory, or the container's if that is less. Sizes are in bytes."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._meminfo = f"{proc}/meminfo"
        machine = _sum_of_fields(read(self._meminfo), b"MemTotal") * limits.KIB
        self._cgroups = [
            (int(limit), folder, files)
            for folder, files in _cgroups(proc / "self")
            if (limit := read(f"{folder}/{files.limit}").strip()).isdigit() and int(limit) < machine
        ]
        self.limit = min([machine, *(limit for limit, _, _ in self._cgroups)])
        # What must stay free: a run has to be found and killed in the time that it takes to fill this much.
        self.reserve = min(self.limit // 8, 256 * limits.MIB)

    def used_at_most(self) -> int:
        """No part of the server holds more than this."""
        meminfo = read(self._meminfo)
        machine = (
            _sum_of_fields(meminfo, b"MemTotal") - _sum_of_fields(meminfo, b"MemAvailable")
        ) * limits.KIB
        return min(
            [machine, *(int(read(f"{folder}/{files.usage}") or 0) for _, folder, files in self._cgroups)]
        )

    def free(self) -> int:
        free = _sum_of_fields(read(self._meminfo), b"MemAvailable", b"SwapFree") * limits.KIB
        for limit, folder, files in self._cgroups:
            cache = _sum_of_fields(read(f"{folder}/memory.stat"), *files.cache)
            free = min(free, limit - int(read(f"{folder}/{files.usage}") or 0) + cache)
        return free


def size(processes: Iterable[Process]) -> int:
    """Memory that they share with other processes counts in proportion. Cached files do not count."""
    total = 0
    for process in processes:
        if summary := read(f"/proc/{process.pid}/smaps_rollup"):
            total += (_sum_of_fields(summary, b"Pss") - _sum_of_fields(summary, b"Pss_File")) * limits.KIB
    return total


def size_at_most(processes: Iterable[Process]) -> int:
    """Much quicker than `size`, but shared memory counts in full for each process."""
    pages = (read(f"/proc/{process.pid}/statm").split()[1:2] for process in processes)
    return sum(int(resident[0]) for resident in pages if resident) * mmap.PAGESIZE
