"""Serves HTTP with uvicorn, on the server's own event loop."""

import asyncio
import socket
from dataclasses import replace

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import BaseRoute, Mount, Route, WebSocketRoute
from starlette.types import ASGIApp

from runcontrol_server.contract.errors import cannot_listen
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk.live import LARGEST_MESSAGE, LiveEndpoint
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.http.admission import Admit
from runcontrol_server.edges.http.checks import RequestChecks
from runcontrol_server.edges.http.connection import Connection, notice_vanished_peers
from runcontrol_server.edges.web.routes import public_routes, routes
from runcontrol_server.system.tasks import spawn


def _application(
    service: Service, admit: Middleware, own: list[BaseRoute], hosts: list[str], settings: Settings
) -> ASGIApp:
    private = Mount("", routes=routes(service, settings), middleware=[admit])
    app = Starlette(routes=[*own, *public_routes(), private])
    origins = settings.allow_origin
    shared = CORSMiddleware(
        app, origins, ("GET", "POST", "PATCH", "DELETE"), allow_headers=("*",), allow_private_network=True
    )
    return RequestChecks(shared, hosts, origins)


class HttpEdge:
    def __init__(
        self,
        service: Service,
        authenticator: Authenticator,
        budgets: Budgets,
        address: Listen,
        settings: Settings,
    ) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server((address.host, address.port), family=family)
        except (OSError, TypeError):
            raise cannot_listen(str(address)) from None
        notice_vanished_peers(self._socket)
        scheme = "https" if authenticator.tls else "http"
        self.url = f"{scheme}://{replace(address, port=self._socket.getsockname()[1])}"
        self.healthy = True
        hosts = [address.host, *settings.allow_host]
        admit = Middleware(Admit, authenticator, budgets)
        health = [Route("/healthz", self._health), Route("/health", self._health_as_adk)]
        live = WebSocketRoute("/{path:path}", LiveEndpoint(service, authenticator, budgets, settings))
        config = uvicorn.Config(
            _application(service, admit, [*health, live], hosts, settings),
            http=Connection,
            ws="websockets-sansio",
            ws_max_size=LARGEST_MESSAGE,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
        config.load()
        config.ssl = authenticator.tls.http_context() if authenticator.tls else None
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def _health(self, request: Request) -> PlainTextResponse:
        return PlainTextResponse("SERVING") if self.healthy else PlainTextResponse("NOT_SERVING", 503)

    async def _health_as_adk(self, request: Request) -> JSONResponse:
        return (
            JSONResponse({"status": "ok"}) if self.healthy else JSONResponse({"status": "not serving"}, 503)
        )

    async def start(self) -> None:
        # `Server.serve` would replace the server's own handlers of SIGTERM and SIGINT.
        await self._server.startup([self._socket])
        self._ticks = spawn(self._server.main_loop())

    async def stop(self) -> None:
        """Runs are drained first, so this waits only for the last responses to go out."""
        self._ticks.cancel()
        closing = spawn(self._server.shutdown([self._socket]))
        await asyncio.wait([closing], timeout=0.5)
        # A stream such as Watch never ends by itself. Its handler ends when the connection does.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([closing], timeout=0.5)
