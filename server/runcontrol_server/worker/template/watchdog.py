"""Ends workers when the server cannot: because it has died, has frozen, or would be too slow.

It also pauses them while the server cannot be sure of its lease. It runs no agent's code and
nothing else, so it is never busy.
"""

import asyncio
import heapq
import os
import select
import signal
import socket
import time
from contextlib import suppress
from math import inf
from typing import NoReturn

from runcontrol_server.contract import limits
from runcontrol_server.system import memory, processes
from runcontrol_server.system.processes import Process
from runcontrol_server.worker import wire

# How quickly a process can fill memory, in bytes a second. It decides how often to look.
_FASTEST_GROWTH = 4096 * limits.MIB
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.01, 0.1
# So many workers are measured at each look, in rotation, which bounds the cost of having thousands.
_WORKERS_AT_A_LOOK = 25
# Paused tools keep their locks. A server that is not frozen has given its lease up before this many seconds.
_LONGEST_PAUSE = 15.0


class _MemoryGuard:
    """Kills a run that takes too much, before the kernel kills something of its own choice, or everything."""

    def __init__(self, server: socket.socket, template: Process, run_memory: int) -> None:
        self._server = server
        self._template = template
        self._memory = memory.Allowance()
        self._run_memory = run_memory
        self._unmeasured: list[Process] = []

    def look(self) -> float:
        """Gives the seconds until the next look."""
        spare = self._memory.free() - self._memory.reserve
        if spare < 0:
            self._kill_largest()
            return _SHORTEST_SLEEP
        if self._memory.used_at_most() > self._run_memory:
            self._measure_some_runs()
        return min(max(spare / _FASTEST_GROWTH, _SHORTEST_SLEEP), _LONGEST_SLEEP)

    def _measure_some_runs(self) -> None:
        self._unmeasured = self._unmeasured or self._keepers()
        for keeper in self._unmeasured[:_WORKERS_AT_A_LOOK]:
            tree = keeper.descendants()
            if memory.size_at_most(tree) > self._run_memory and memory.size(tree) > self._run_memory:
                limit = self._run_memory // limits.MIB
                self._kill(keeper, f"The run passed its memory limit of {limit} MiB (--max-run-memory)")
        del self._unmeasured[:_WORKERS_AT_A_LOOK]

    def _keepers(self) -> list[Process]:
        """They are the template's children, or the watchdog's own once the template has died."""
        return (self._template if self._template.exists() else processes.current()).children()

    def _kill_largest(self) -> None:
        trees = {keeper: keeper.descendants() for keeper in self._keepers()}
        suspects = heapq.nlargest(3, trees, key=lambda keeper: memory.size_at_most(trees[keeper]))
        # Measuring takes time, in which they must not grow.
        paused = [process for keeper in suspects for process in trees[keeper]]
        for process in paused:
            process.send(signal.SIGSTOP)
        if sizes := {keeper: memory.size(trees[keeper]) for keeper in suspects}:
            largest = max(sizes, key=sizes.__getitem__)
            self._kill(
                largest,
                f"The server was about to run out of its {self._memory.limit // limits.MIB} MiB of memory, "
                f"and this run held the most: {sizes[largest] // limits.MIB} MiB",
            )
        for process in paused:
            process.send(signal.SIGCONT)

    def _kill(self, keeper: Process, reason: str) -> None:
        """Kills the worker and the largest process. The server ends the others, but for earlier turns'."""
        with suppress(OSError):
            self._server.send(wire.encode(wire.OutOfMemory(keeper, reason)))
        if tree := keeper.descendants():
            doomed = {tree[0], max(tree, key=lambda process: memory.size([process]))}
            asyncio.run(
                processes.end(
                    lambda: [process for process in doomed if not process.has_exited() and process.exists()],
                    patience=0,
                )
            )


def _pause(parent: Process) -> None:
    """A parent is stopped before its children are listed, so that it neither adds one nor sees one stop."""
    found = parent.children()
    for process in found:
        process.send(signal.SIGSTOP)
        found += process.children()


def _resume(parent: Process) -> None:
    for process in reversed(parent.descendants()):
        process.send(signal.SIGCONT)


def _end_everything(deadline: float) -> None:
    """Nothing may act after the deadline, not even to clean up."""
    patience = min(deadline - time.monotonic(), wire.SERVER_LOST_PATIENCE)

    def find() -> list[Process]:
        processes.collect_ended_children()
        return processes.current().descendants()

    # The workers are killed first, or a tool whose child has ended would go on to its next step.
    # Being forks of this process, they have its command line.
    ours = processes.current().command_line()
    for process in reversed(find()):
        if patience <= 0 or process.command_line() == ours:
            process.send(signal.SIGKILL)
    asyncio.run(processes.end(find, max(patience, 0)))


def watch(server: socket.socket, template_pid: int, run_memory: int) -> NoReturn:
    """The server sends the moment until which its workers may act, whenever it has renewed its lease."""
    template = Process.find(template_pid)
    assert template
    guard, deadline = _MemoryGuard(server, template, run_memory), inf
    watchdog, paused = processes.current(), False
    server.setblocking(False)
    waiting = select.poll()
    waiting.register(server, select.POLLIN)
    try:
        while processes.collect_ended_children():
            if waiting.poll(1000 * (_LONGEST_SLEEP if paused else guard.look())):
                if not (message := server.recv(wire.DEADLINE.size)):
                    break
                (deadline,) = wire.DEADLINE.unpack(message)
            overdue = time.monotonic() - deadline
            if overdue > _LONGEST_PAUSE:
                break
            if overdue > 0:
                # Doing it at every look catches a process that was being forked during the last.
                _pause(watchdog)
            elif paused:
                _resume(watchdog)
            paused = overdue > 0
    except ConnectionError:
        pass
    finally:
        _end_everything(deadline)
    os._exit(0)
