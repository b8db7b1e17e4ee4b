"""Clocks and counters."""

import statistics
import time
from pathlib import Path

import psutil


def family(*pids):
    parents = [psutil.Process(pid) for pid in pids]
    return [process for parent in parents for process in (parent, *parent.children(recursive=True))]


def cpu_seconds(*pids):
    """Of these processes and their descendants, living or reaped."""
    return sum(sum(process.cpu_times()[:4]) for process in family(*pids))


def own_cpu_ms(*pids):
    """Of these processes alone, by the scheduler's own count. The usual one is in ticks of 10 ms."""
    threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e6


def memory_mib(*pids):
    """Proportional set size, which counts a page that processes share once."""
    return sum(process.memory_full_info().pss for process in family(*pids)) / 2**20


async def milliseconds(awaitable):
    began = time.perf_counter()
    await awaitable
    return (time.perf_counter() - began) * 1000


async def median_ms(action, times=50):
    return statistics.median([await milliseconds(action()) for _ in range(times)])


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = [[figure(cell) if isinstance(cell, float) else str(cell) for cell in line] for line in lines]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in cells), sep="\n", flush=True)
