"""The gRPC server, with health checking and reflection."""

import asyncio
import logging
from dataclasses import replace

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import cannot_listen
from runcontrol_server.contract.settings import Settings
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.service import Service
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.auth.tls import Tls
from runcontrol_server.edges.common.rpcs import SERVICE, rpcs
from runcontrol_server.edges.grpc.handlers import Handlers
from runcontrol_server.edges.grpc.intake import Intake

log = logging.getLogger("runcontrol.edge")

_EVERY_PORT = {
    # Two servers must not share a port unnoticed.
    "grpc.so_reuseport": 0,
    # With probing, gRPC takes in megabytes of each request that nobody has asked it to read.
    "grpc.http2.bdp_probe": 0,
}
_PROBES = {**_EVERY_PORT, "grpc.max_receive_message_length": limits.KIB}
# A connection keeps the certificate that it began with, so clients are asked to renew theirs. Calls go on.
_MUTUAL_TLS = {"grpc.max_connection_age_ms": 5 * 60_000}
_OPTIONS = {
    **_EVERY_PORT,
    "grpc.max_receive_message_length": limits.MESSAGE,
    # Past 8 KiB, gRPC refuses a share of the calls at random, and a JWT with many groups is longer.
    "grpc.max_metadata_size": 32 * limits.KIB,
    # A client that is dropped for its pings would have its run cancelled.
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_permit_without_calls": 1,
    # A peer that vanishes is noticed within 20 s, and its runs are stopped.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # By default a burst of calls fails as a bare CANCELLED, and Cancel would be among them.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}
_REFLECTION = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)
# This health service is SERVING while the loop answers, since a restart cannot bring a database back.
_LIVENESS = "liveness"


def _bind(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    try:
        return (
            server.add_secure_port(address, tls.grpc_credentials())
            if tls
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        cause = "gRPC cannot use the files of --tls-cert, --tls-key or --tls-client-ca"
        raise (cannot_listen(address, cause) if tls else cannot_listen(address)) from None


class GrpcEdge:
    def __init__(
        self, service: Service, authenticator: Authenticator, budgets: Budgets, settings: Settings
    ) -> None:
        tls = authenticator.tls
        server = grpc.aio.server(
            options=list((_OPTIONS | (_MUTUAL_TLS if tls and tls.mutual else {})).items())
        )
        handlers = Handlers(authenticator, budgets, Intake(settings.max_in_flight * limits.MIB))
        methods = {rpc.name: handlers.of(rpc) for rpc in rpcs(service)}
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        # The two versions of reflection have the same messages.
        describe = {"ServerReflectionInfo": handlers.reflection(reflection.aio.ReflectionServicer(names))}
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(SERVICE.full_name, methods),
                *(grpc.method_handlers_generic_handler(name, describe) for name in _REFLECTION),
            ]
        )
        self.port = _bind(server, str(settings.listen), tls)
        self._servers = [server]
        # This one serves health alone and in clear text, for a prober that has no TLS or no certificate.
        if probes := settings.health:
            self._servers.append(grpc.aio.server(options=list(_PROBES.items())))
            port = _bind(self._servers[-1], str(probes), None)
            log.info("Health checks are also at %s", replace(probes, port=port))
        self._health = health.aio.HealthServicer()
        checks = grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers.health(self._health))
        for server in self._servers:
            server.add_generic_rpc_handlers([checks])

    async def start(self) -> None:
        await self._health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            await server.start()

    async def set_health(self, serving: bool) -> None:
        status = (
            health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        )
        for name in "", SERVICE.full_name:
            await self._health.set(name, status)

    async def stop(self) -> None:
        """Runs are drained first, so this waits only for the last responses to go out."""
        await asyncio.gather(*(server.stop(0.5) for server in self._servers))
