"""The worker's end of its socket.

Agent threads can be interrupted anywhere, so they never write: the server could not read past a
half-written frame. The main thread writes with interrupts held off, and a sender thread does the rest.
"""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from math import inf
from queue import Empty, SimpleQueue
from typing import Any

from runcontrol_server.agent.host import OpenMessage
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Report, Text
from runcontrol_server.worker import wire
from runcontrol_server.worker.threads import OwnThread

log = logging.getLogger("runcontrol.worker")

# How long a report may wait to share a commit with later ones. A screen shows nothing sooner.
_LINGER_SECONDS = 0.016
# The many runs of a shared worker fill a frame sooner.
_SHARED_LINGER_SECONDS = 0.005
# Seconds that a thread waits for the sender to write an urgent report.
_SENDER_PATIENCE = 0.1
# Roughly what an event costs beyond its content.
_OVERHEAD = 48
_BACKLOG = 128 * limits.KIB

# A ticket, with a report, or with an open message and text for it.
Entry = tuple[int, Any, str]


class Link:
    def __init__(self, connection: socket.socket, isolated: bool) -> None:
        self._socket = connection
        self._linger = _LINGER_SECONDS if isolated else _SHARED_LINGER_SECONDS
        self._queue: deque[Entry] = deque()
        self._backlog = 0
        self._awake = False
        # From this time on, text is taken to come too slowly to gain by waiting for more.
        self._sparse_from = inf
        self._wake: SimpleQueue[bool] = SimpleQueue()
        # One for each thread that waits for the sender's next write.
        self._waiting: deque[SimpleQueue[None]] = deque()
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self.main_is_writing = False
        self._forked = False
        self._question_ids = count(1)
        self._expected: dict[int, Callable[[bytes | None], object]] = {}
        os.register_at_fork(after_in_child=self._disown)
        OwnThread(self._send_forever, "sender").start()

    def report(self, report: Report) -> None:
        """Sends a report that is about the worker, and no run's."""
        self.put(0, report, "", 0, True)

    def put(self, ticket: int, item: Report | OpenMessage, text: str, size: int, now: bool) -> None:
        """Queues a report, or `text` for an open message."""
        self._queue.append((ticket, item, text))
        self._backlog += size + _OVERHEAD
        self._schedule(now or (bool(text) and not self._awake and time.monotonic() > self._sparse_from))

    def put_together(self, entries: list[Entry], size: int, now: bool) -> None:
        """Sends them in one frame, since no other thread runs in the middle of `extend`."""
        self._queue.extend(entries)
        self._backlog += size
        self._schedule(now)

    def send_now(self) -> None:
        if self._queue:
            self._hurry()

    def _schedule(self, now: bool) -> None:
        if now or self._backlog > _BACKLOG:
            self._hurry()
        elif not self._awake:
            self._awake = True
            self._wake.put(False)

    def _disown(self) -> None:
        # A full backlog sends every report to `_hurry`, so `put` needs no check of its own.
        self._forked, self._backlog = True, _BACKLOG

    def _hurry(self) -> None:
        if self._forked:
            # An exception would leave a copy of the loop running the agent a second time.
            log.error("A forked process cannot use its run. Return the result to the agent instead")
            os._exit(1)
        if threading.get_ident() != self._main:
            self._hand_to_sender()
            while self._backlog > _BACKLOG:
                time.sleep(0.001)
        elif self.main_is_writing:
            # A finaliser has run in the middle of a write.
            self._wake.put(True)
        else:
            self.main_is_writing = True
            try:
                self._flush()
            finally:
                self.main_is_writing = False

    def _hand_to_sender(self) -> None:
        """Waits for the write, since the caller's next step may be a long call that keeps the GIL."""
        written: SimpleQueue[None] = SimpleQueue()
        self._waiting.append(written)
        self._wake.put(True)
        # The caller may be a finaliser that has run in the sender, or hold a lock that one there needs.
        with suppress(Empty):
            written.get(timeout=_SENDER_PATIENCE)

    def _send_forever(self) -> None:
        while True:
            if not self._wake.get():
                with suppress(Empty):
                    self._wake.get(timeout=self._linger)
            self._awake = False
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._flush()
            for written in waiting:
                written.put(None)

    def _flush(self) -> None:
        with self._lock:
            self._backlog = 0
            reports: wire.Reports = {}
            texts: dict[int, tuple[OpenMessage, list[str]]] = {}
            if entries := len(self._queue):
                self._sparse_from = time.monotonic() + self._linger if entries == 1 else inf
            for _ in range(entries):
                ticket, item, text = self._queue.popleft()
                if not text:
                    texts.pop(ticket, None)
                    reports.setdefault(ticket, []).append(item)
                elif (last := texts.get(ticket)) and last[0] is item:
                    last[1].append(text)
                else:
                    texts[ticket] = last = item, [text]
                    reports.setdefault(ticket, []).append(Text(item.id, item.author, item.reasoning, last[1]))
            if reports:
                try:
                    self._socket.sendall(wire.frame(reports))
                except OSError:
                    os._exit(0)

    def expect(self, on_answer: Callable[[bytes | None], object]) -> int:
        """Gives the id for a new question."""
        id = next(self._question_ids)
        self._expected[id] = on_answer
        return id

    def deliver(self, answer: wire.Answer) -> None:
        # The asker's loop, if it is not the worker's, may have closed.
        with suppress(RuntimeError):
            self._expected.pop(answer.id)(answer.data)

    def orders(self) -> Iterator[list[wire.Order]]:
        """Ends when the server is gone."""
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while header := stream.read(wire.LENGTH.size):
                yield wire.orders_decoder.decode(stream.read(*wire.LENGTH.unpack(header)))
