"""The template: it loads the agents once, and then forks a worker whenever the server asks for one."""

import logging
import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import NoReturn

import msgspec

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.system import processes
from runcontrol_server.telemetry import logs
from runcontrol_server.worker import wire
from runcontrol_server.worker.lessons import Lessons
from runcontrol_server.worker.loading import Loader
from runcontrol_server.worker.loop import Loop
from runcontrol_server.worker.main import WorkerProcess
from runcontrol_server.worker.template import preparing, warming
from runcontrol_server.worker.template.inputs import Inputs, noting

log = logging.getLogger("runcontrol.worker")

# So many workers after each lesson look for more to learn, which costs them memory.
_SCOUTS = 4
# The kernel's own killer, should it ever act, is to take a worker and never the server.
_FIRST_TO_BE_KILLED = b"1000"


def serve(server: socket.socket, for_recipe: socket.socket) -> NoReturn:
    logs.configure()
    loop = Loop()
    with for_recipe, for_recipe.makefile("rb") as stream:
        recipe = msgspec.msgpack.decode(stream.read(), type=wire.Recipe)
        loader = Loader(recipe.config.options, loop)
        inputs = Inputs()
        try:
            with noting(inputs) if recipe.notes_inputs else nullcontext():
                answer: wire.Prepared | wire.Broken = preparing.prepare(recipe, loader, loop)
        except StartupError as error:
            answer = wire.Broken(str(error))
        for_recipe.sendall(wire.encode((answer, inputs)))
        for_recipe.shutdown(socket.SHUT_WR)
    loop.close()
    warming.settle()
    lessons, scouts = Lessons(), _SCOUTS
    while (received := socket.recv_fds(server, wire.LARGEST_REQUEST, 1))[0]:
        processes.collect_ended_children()
        request, descriptors = wire.requests_decoder.decode(received[0]), received[1]
        if isinstance(request, wire.Lesson):
            warming.learn(request, loop)
            warming.settle()
            lessons, scouts = Lessons(), _SCOUTS
            continue
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if isinstance(request, wire.CheckSchemas):
                # Only now, since whatever the template holds makes every fork dearer.
                from runcontrol_server.worker import schemas

                _fork(partial(schemas.serve, connection), server)
            else:
                lessons.scouting, scouts = scouts > 0, scouts - 1
                make_worker = partial(WorkerProcess, recipe.config, loader, loop, lessons)
                _fork(partial(_keep, connection, make_worker), server, processes.fork_bare)
    os._exit(0)


def _fork(
    work: Callable[[], object], unneeded: socket.socket | None = None, fork: Callable[[], int] = os.fork
) -> int:
    if pid := fork():
        return pid
    try:
        if unneeded:
            unneeded.close()
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _keep(connection: socket.socket, make_worker: Callable[[socket.socket], WorkerProcess]) -> None:
    """The life of a keeper: the parent of one worker, and of every orphan among that worker's descendants.

    So whatever a run starts stays in the keeper's tree, however it detaches itself and even if the worker
    dies. The keeper ends when the tree is empty.
    """
    os.setpgid(0, 0)
    processes.adopt_orphans()
    worker_pid = _fork(partial(_work, connection, make_worker))
    connection.close()
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == worker_pid and (code := os.waitstatus_to_exitcode(status)) not in (0, -signal.SIGKILL):
                log.warning("Worker %d ended with status %d", pid, code)


def _work(connection: socket.socket, make_worker: Callable[[socket.socket], WorkerProcess]) -> None:
    # A tool that signals its whole process group must not reach the keeper.
    os.setpgid(0, 0)
    processes.die_with_parent()
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(_FIRST_TO_BE_KILLED)
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=partial(_leave_worker, connection.fileno()))
    make_worker(connection).serve()


def _leave_worker(descriptor: int) -> None:
    """In a process that an agent has forked."""
    # The server learns of a worker's death from this socket's end, so no copy may outlive the worker.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
