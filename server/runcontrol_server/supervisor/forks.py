"""The server's handle on the fork server."""

import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec

from runcontrol_server.worker import wire


class Forks:
    def __init__(self) -> None:
        # The adapters to import before the next fork.
        self.modules: list[str] = []
        self._thread = ThreadPoolExecutor(1, "runcontrol-forks")
        self._process: subprocess.Popen[bytes] | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._checks = asyncio.Semaphore(8)

    async def fork(self, config: wire.Config | None, *descriptors: int) -> tuple[int, socket.socket]:
        """Starts a worker, or with no `config` a schema check. Gives its process id and its socket."""
        ours, theirs = socket.socketpair()
        with theirs:
            request = wire.frame((config, self.modules))
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(
                self._thread, self._fork, request, [theirs.fileno(), *descriptors]
            ), ours

    async def check_schemas(self, checks: list[tuple[str, str, bool]]) -> list[str]:
        """The problem with each (schema, payload, secret), or an empty string."""
        async with self._checks:
            _, connection = await self.fork(None)
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            try:
                writer.write(msgspec.msgpack.encode(checks))
                writer.write_eof()
                answer = await reader.read()
            finally:
                writer.close()
        if not answer:
            return ["checking it against the schema took over a second"] * len(checks)
        return msgspec.msgpack.decode(answer, type=list[str])

    def _fork(self, request: bytearray, descriptors: list[int]) -> int:
        if self._process is None or self._process.poll() is not None:
            self._socket.close()
            self._socket, theirs = socket.socketpair()
            with theirs:
                # A session of its own keeps a terminal's Ctrl-C from the workers.
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-uPm",
                        "runcontrol_server.worker.forkserver",
                        str(theirs.fileno()),
                    ],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
        socket.send_fds(self._socket, [request[: wire.LENGTH.size]], descriptors)
        self._socket.sendall(request[wire.LENGTH.size :])
        answer = self._socket.recv(wire.LENGTH.size, socket.MSG_WAITALL)
        if not answer:
            raise ConnectionError("the fork server died")
        return int(*wire.LENGTH.unpack(answer))

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._socket.close()
