"""The few steps that differ between the two clients, and what is built directly on them.

All client logic is written once, as coroutines over a Connection. AsyncClient awaits them. The
Connection of Client blocks instead of suspending, so there they run to their end with no event loop.
"""

import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import grpc
from google.protobuf.message import Message

from runcontrol import errors
from runcontrol.inputs import LONGEST_WAIT
from runcontrol.security import Tls, authorization, is_loopback
from runcontrol.signals import AbortController, AbortSignal

DEFAULT_ADDRESS = "127.0.0.1:50051"

Headers = Sequence[tuple[str, str]]
ChannelOptions = Sequence[tuple[str, Any]]
Job = Callable[[], Coroutine[Any, Any, None]]

_CHANNEL_OPTIONS = {
    # Pings notice a server that vanished without closing the connection.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own backoff grows to two minutes, which would outlast any disconnect grace.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1_000,
}
_UPLOADS = "StartRun", "ExecuteRun", "CreateSession"
_LARGE_REQUEST_BYTES = 64 * 1024


class Reader(Protocol):
    """One streaming call."""

    async def read(self) -> Any:
        """The next response, or None at the end."""

    def cancel(self) -> None: ...


class Connection(ABC):
    def __init__(
        self,
        *,
        address: str,
        credentials: grpc.ChannelCredentials | None,
        options: ChannelOptions,
        headers: Callable[[], Headers],
        renews_token: bool,
        timeout: float,
        reconnect: float,
    ) -> None:
        self.address = address
        self.credentials = credentials
        self.options = options
        self._headers = headers
        self.renews_token = renews_token
        self.timeout = timeout
        self.reconnect = reconnect
        self.closing = AbortController()

    @abstractmethod
    async def call_once(
        self, rpc: str, request: Message, timeout: float | None, headers: Headers = ()
    ) -> Any:
        """Makes one attempt at a unary call."""

    @abstractmethod
    def open(self, rpc: str, request: Message, headers: Headers = ()) -> Reader: ...

    @abstractmethod
    async def wait(self, signal: AbortSignal, timeout: float | None = None) -> bool: ...

    @abstractmethod
    def spawner(self) -> Callable[[Job], None]:
        """A function that starts a job in the background, and may be called from any thread."""

    @abstractmethod
    def shield(self) -> AbstractContextManager[object]:
        """Lets clean-up wait although its caller has been cancelled."""

    @abstractmethod
    async def close(self) -> None: ...

    def headers_for(self, rpc: str, request: Message, own: Headers) -> Headers:
        headers = [*self._headers(), *own]
        # A server that is short of memory lets an upload that says so wait its turn, and may refuse others.
        if rpc in _UPLOADS and request.ByteSize() > _LARGE_REQUEST_BYTES:
            headers.append(("runcontrol-large-request", "1"))
        return tuple(headers)

    def check_open(self) -> None:
        if self.closing.signal.aborted:
            raise errors.Unavailable("the client is closed")

    def window(self, reconnect: float | None) -> float:
        """For how long a call reconnects, given its own choice."""
        seconds = self.reconnect if reconnect is None else reconnect
        if not seconds >= 0:
            raise ValueError(f"reconnect must not be negative, but is {seconds}")
        return seconds

    def on_abort(self, signal: AbortSignal, job: Job) -> Callable[[], None]:
        spawn = self.spawner()
        return signal.add_listener(lambda: spawn(job))

    async def call(self, rpc: str, request: Message) -> Any:
        """Makes a unary call that is safe to repeat."""
        return await self.call_until(rpc, request, self.timeout)

    async def call_until(self, rpc: str, request: Message, timeout: float | None) -> Any:
        retries = Retries(self, self.reconnect)
        while True:
            try:
                return await self.call_once(rpc, request, timeout)
            except errors.Unavailable as error:
                await retries.pause(error)

    async def together(self, jobs: Sequence[Callable[[], Awaitable[None]]], stop: AbortController) -> None:
        """Runs jobs at once and waits for all. If one raises or the caller leaves, `stop` is aborted."""
        failures: list[BaseException] = []
        spawn = self.spawner()

        def start(job: Callable[[], Awaitable[None]]) -> AbortSignal:
            done = AbortController()

            async def run() -> None:
                try:
                    await job()
                except Exception as error:
                    failures.append(error)
                    stop.abort()
                finally:
                    done.abort()

            spawn(run)
            return done.signal

        running: list[AbortSignal] = []
        try:
            running.extend(map(start, jobs))
            for done in running:
                await self.wait(done)
        except BaseException:
            stop.abort()
            with self.shield():
                for done in running:
                    await self.wait(done)
            raise
        if failures:
            raise failures[0]


class Retries:
    """Paces attempts to reach the server, for `window` seconds from the first failure."""

    def __init__(self, connection: Connection, window: float, *give_up: AbortSignal) -> None:
        self._connection = connection
        self._window = window
        self._give_up = (connection.closing.signal, *give_up)
        self.reset()

    def reset(self) -> None:
        self._end: float | None = None
        self._delay = 0.02

    async def pause(self, error: errors.Unavailable) -> None:
        """Waits before the next attempt, or raises `error` if there is to be none."""
        now = time.monotonic()
        self._end = self._end or now + self._window
        delay = min(self._delay * random.uniform(0.5, 1), self._end - now)
        self._delay = min(2 * self._delay, 1)
        if delay <= 0 or await self._connection.wait(AbortSignal.any(self._give_up), delay):
            raise error


def translate(error: Any) -> errors.RunControlError:
    """The typed form of an RpcError, from either flavour of gRPC."""
    details = dict(tuple(error.trailing_metadata() or ())).get("grpc-status-details-bin")
    return errors.from_status(error.code().name, error.details() or "", details)


class BaseClient:
    _connection_type: ClassVar[Callable[..., Connection]]

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | Callable[[], str] | None = None,
        tls: Tls | bool = False,
        allow_plaintext_token: bool = False,
        timeout: float = 60,
        reconnect: float = 0,
        metadata: Mapping[str, str] | None = None,
        channel_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Makes a client. It connects on first use.

        Args:
            address: `host:port`, or any gRPC target.
            token: A bearer token, or a function that gives the current one for each call.
            tls: True trusts the public authorities. `Tls` names others, or a client certificate.
            allow_plaintext_token: Sends the token without TLS to another machine, as through a sidecar.
            timeout: The deadline in seconds of calls that neither start a run nor stream.
            reconnect: For how many seconds to retry when the server is unavailable.
            metadata: Headers for every call.
            channel_options: gRPC channel arguments.
        """
        # gRPC would take a bare port, or a URL of a scheme that it lacks, for the name of a host.
        if re.fullmatch(r":?\d*|(https?|grpcs?)://.*", address):
            raise ValueError(f"the address must be host:port, not {address!r}")
        if not (timeout > 0 and reconnect >= 0):
            raise ValueError("timeout must be more than 0, and reconnect must not be negative")
        tls = Tls() if tls is True else tls
        local = is_loopback(address)
        if token is not None and not (tls or local or allow_plaintext_token):
            raise ValueError(
                f"refusing to send a token in clear text to {address}: use TLS, or allow a plaintext token"
            )

        options: dict[str, Any] = dict(_CHANNEL_OPTIONS)
        if local:  # gRPC would send even loopback traffic, token and all, through $http_proxy.
            options["grpc.enable_http_proxy"] = 0
        if tls and tls.server_name:
            options["grpc.ssl_target_name_override"] = tls.server_name

        fixed = to_headers(metadata)
        if isinstance(token, str):
            fixed.append(authorization(token))
        self._connection = type(self)._connection_type(
            address=address,
            credentials=tls.credentials() if tls else None,
            options=list({**options, **(channel_options or {})}.items()),
            headers=lambda: [*fixed, authorization(token())] if callable(token) else fixed,
            renews_token=callable(token),
            timeout=min(timeout, LONGEST_WAIT),
            reconnect=reconnect,
        )


def to_headers(metadata: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """gRPC fails a call with a bad header as INTERNAL, which would pass for a broken connection."""
    headers = [(key.lower(), value) for key, value in (metadata or {}).items()]
    for key, value in headers:
        if not re.fullmatch(r"[a-z0-9_.-]+", key):
            raise ValueError(f"{key!r} cannot be the name of a header")
        if not key.endswith("-bin") and not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f"the header {key} must be printable ASCII")
    return headers
