"""What uvicorn does not tell an application about its connection: the client's certificate, and its pace."""

import asyncio
import socket
import ssl
from http import HTTPStatus

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from runcontrol_server.contract import limits
from runcontrol_server.control.call import Call

_KEY = "runcontrol.connection"
# A caller that has acknowledged nothing for so many seconds is gone, and its run counts as disconnected.
_LONGEST_SILENCE = 60


def notice_vanished_peers(listener: socket.socket) -> None:
    """Connections inherit this. By itself, TCP takes a quarter of an hour, or for ever if nothing is sent."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        listener.setsockopt(socket.IPPROTO_TCP, option, _LONGEST_SILENCE // 4)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _LONGEST_SILENCE * 1000)


class Connection(HttpToolsProtocol):
    # In PEM, if the TLS handshake has verified one.
    certificate = ""
    # The bytes that have come since the parser last had something for the application.
    _collected = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        tls = transport.get_extra_info("ssl_object")
        if tls and (certificate := tls.getpeercert(binary_form=True)):
            self.certificate = ssl.DER_cert_to_PEM_cert(certificate)
        # The original is shared by all connections. Each request gets a copy of this one.
        self.app_state = {**self.app_state, _KEY: self}

    def data_received(self, data: bytes) -> None:
        """The parser would collect headers and trailers of any size, before anyone is authenticated."""
        self._collected += len(data)
        super().data_received(data)
        if self._collected > limits.HTTP_HEADERS and not self.transport.is_closing():
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n\r\n".encode())
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._collected = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._collected = 0
        super().on_body(body)

    def peer(self) -> str:
        return "{}:{}".format(*self.client or ("", 0))

    async def sent(self, call: Call) -> None:
        """Waits until the client has taken nearly all that was written. A slow one may be dropped."""
        if self.flow.write_paused:
            call.pace.expect(self.transport.get_write_buffer_size(), self.transport.abort)
            try:
                await self.flow.drain()
            finally:
                call.pace.rest()


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"][_KEY]
    return connection
