"""The server's handle on the template that workers are forked from, and on its watchdog."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.worker import wire
from runcontrol_server.worker.template.inputs import Inputs

log = logging.getLogger("runcontrol.workers")


def _message_pair() -> tuple[socket.socket, socket.socket]:
    """Each message on it arrives whole. The first socket is the server's."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


class Template:
    """Its watchdog outlives it for as long as any of its workers does."""

    def __init__(self, run_memory: int, on_out_of_memory: Callable[[wire.OutOfMemory], None]) -> None:
        self._on_out_of_memory = on_out_of_memory
        self._to_watchdog, for_watchdog = _message_pair()
        self._requests, for_requests = _message_pair()
        self._recipe, for_recipe = socket.socketpair()
        self._learnt: set[str | tuple[str, str]] = set()
        with for_watchdog, for_requests, for_recipe:
            descriptors = [end.fileno() for end in (for_watchdog, for_requests, for_recipe)]
            # A session of its own keeps a terminal's Ctrl-C from the workers.
            self._watchdog = subprocess.Popen(
                [
                    sys.executable,
                    "-uPm",
                    "runcontrol_server.worker.template",
                    *map(str, descriptors),
                    str(run_memory),
                ],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def prepare(self, recipe: wire.Recipe, inputs: Inputs) -> wire.Prepared:
        """Adds to `inputs`, even if the agents do not load."""
        answer = await _exchange(self._recipe, wire.encode(recipe))
        if not answer:
            self.hear_watchdog()
            raise StartupError("A worker died while it was importing the agents")
        prepared, noted = msgspec.msgpack.decode(answer, type=tuple[wire.Prepared | wire.Broken, Inputs])
        inputs.add(noted)
        if isinstance(prepared, wire.Broken):
            raise StartupError(prepared.message)
        assert isinstance(prepared, wire.Prepared)
        return prepared

    @property
    def is_alive(self) -> bool:
        """The template never writes to this socket, so it is readable only once the template is gone."""
        try:
            return bool(self._requests.recv(1))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    @property
    def has_watchdog(self) -> bool:
        return self._watchdog.poll() is None

    def fork(self, request: wire.ForkWorker | wire.CheckSchemas) -> socket.socket:
        """Gives the socket of the new process. If there is to be none, the socket is at its end at once."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self._requests, [wire.encode(request)], [theirs.fileno()])
        return ours

    async def check_schemas(self, checks: list[tuple[str, str, bool]]) -> list[str]:
        """The problem with each (schema, payload, secret), or an empty string."""
        answer = await _exchange(self.fork(wire.CheckSchemas()), wire.encode(checks))
        if not answer:
            return ["checking it against the schema took over a second"] * len(checks)
        return msgspec.msgpack.decode(answer, type=list[str])

    def learn(self, lesson: wire.Lesson) -> None:
        modules = [name for name in lesson.modules if name not in self._learnt]
        models = [name for name in lesson.models if name not in self._learnt]
        # A module comes before those that it imported, so a list that is cut still brings in most of them.
        while len(request := wire.encode(wire.Lesson(modules, models))) > wire.LARGEST_REQUEST:
            modules, models = modules[: len(modules) // 2], models[: len(models) // 2]
        if modules or models:
            with suppress(OSError):
                self._requests.send(request)
                self._learnt.update(modules, models)

    def set_deadline(self, deadline: float) -> None:
        """From that moment until a later one is set, the watchdog keeps all the workers paused."""
        with suppress(OSError):
            self._to_watchdog.send(wire.DEADLINE.pack(deadline))

    def hear_watchdog(self) -> None:
        with suppress(OSError):
            while message := self._to_watchdog.recv(4 * limits.KIB):
                self._on_out_of_memory(msgspec.msgpack.decode(message, type=wire.OutOfMemory))

    def stop_forking(self) -> None:
        """The template exits. Its workers go on."""
        self._requests.close()

    def end(self) -> None:
        """Has the watchdog end every process below it."""
        self._to_watchdog.close()
        self._requests.close()

    async def close(self) -> None:
        """Returns when they are gone."""
        self.end()
        self._recipe.close()
        while self.has_watchdog:
            await asyncio.sleep(0.005)


async def _exchange(connection: socket.socket, request: bytes) -> bytes:
    """The answer is empty if the other process has died."""
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    try:
        writer.write(request)
        writer.write_eof()
        return await reader.read()
    except OSError:
        return b""
    finally:
        writer.close()
