"""The process that workers are forked from. It imports frameworks once, and never the user's code.

It also ends the workers when the server dies, which a worker stuck in native code could not do itself.
"""

import gc
import importlib
import logging
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

import msgspec

from runcontrol_server.telemetry import logs
from runcontrol_server.worker import hooks, schemas, wire
from runcontrol_server.worker.main import Worker

log = logging.getLogger("runcontrol.worker")


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _run_child(config: wire.Config | None, descriptors: list[int]) -> None:
    connection = socket.socket(fileno=descriptors[0])
    connection.setblocking(True)
    if config is None:
        schemas.serve(connection)
        return
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    # The server learns of a worker's death from this socket's end, so no copy may outlive the worker.
    os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDWR), descriptors[0]))
    # multiprocessing ends its processes with SIGTERM, and waits for them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    Worker(config, connection, descriptors[1]).serve()


def main() -> None:
    server = socket.socket(fileno=int(sys.argv[1]))
    children: set[int] = set()

    def reap(*_: Any) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                children.discard(ended[0])
                _kill_group(ended[0])
                if (code := os.waitstatus_to_exitcode(ended[1])) not in (0, -signal.SIGKILL):
                    log.warning("Process %d ended with status %d", ended[0], code)

    logs.configure()
    hooks.install()
    signal.signal(signal.SIGCHLD, reap)
    # A supervisor that signals every process means the server, which drains its runs first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with suppress(ConnectionError), server.makefile("rb") as stream:
        while (received := socket.recv_fds(server, wire.LENGTH.size, 2))[0]:
            header, descriptors, _, _ = received
            request = stream.read(*wire.LENGTH.unpack(header))
            config, modules = msgspec.msgpack.decode(request, type=tuple[wire.Config | None, list[str]])
            for module in modules:
                # The worker that imports it again reports what is wrong.
                with suppress(Exception):
                    importlib.import_module(module)
            # Objects that the collector never visits stay shared between the workers.
            gc.freeze()
            if (pid := os.fork()) == 0:
                try:
                    os.setpgid(0, 0)
                    os.close(server.detach())
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _run_child(config, descriptors)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            with suppress(OSError):
                os.setpgid(pid, pid)
            children.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            server.sendall(wire.LENGTH.pack(pid))
    for pid in list(children):
        _kill_group(pid)
    os._exit(0)


if __name__ == "__main__":
    main()
