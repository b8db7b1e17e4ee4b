"""Puts a server together, runs it, and takes it apart."""

import asyncio
import logging
import resource
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.limits import MIB
from runcontrol_server.contract.settings import Settings
from runcontrol_server.control.budget import Budgets
from runcontrol_server.control.drain import drain
from runcontrol_server.control.replica import Policy, Replica
from runcontrol_server.control.routing import Router
from runcontrol_server.control.service import Service
from runcontrol_server.control.streams.presence import Presences
from runcontrol_server.control.upkeep import Upkeep
from runcontrol_server.control.workspaces import Workspaces, rules_of
from runcontrol_server.edges.auth.authenticator import Authenticator
from runcontrol_server.edges.grpc.edge import GrpcEdge
from runcontrol_server.ledger.database import LedgerFailed
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.supervisor.pool import Pool, PoolSettings
from runcontrol_server.system import allocator, garbage
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer, variables
from runcontrol_server.worker import wire

if TYPE_CHECKING:
    from runcontrol_server.edges.web.edge import HttpEdge
    from runcontrol_server.edges.webhook.sender import Sender
    from runcontrol_server.supervisor.reloading import Reloader

log = logging.getLogger("runcontrol")

_STREAMING = {
    "auto": api.STREAMING_UNSPECIFIED,
    "tokens": api.STREAMING_TOKENS,
    "messages": api.STREAMING_MESSAGES,
}


def _policy(settings: Settings) -> Policy:
    limits = api.Limits(
        max_tokens=settings.max_tokens,
        max_tool_calls=settings.max_tool_calls,
        max_cost_usd=settings.max_cost_usd,
    )
    limits.timeout.FromTimedelta(timedelta(seconds=settings.timeout))
    return Policy(
        limits,
        settings.max_active_runs,
        settings.max_queue,
        settings.heartbeat,
        settings.session_idle,
        _STREAMING[settings.streaming],
        frozenset(settings.user_setting),
        settings.user_history,
        settings.undo_timeout,
        settings.keep_endings,
    )


def _pool(settings: Settings) -> Pool:
    config = wire.Config(
        targets=list(settings.targets),
        isolated=settings.isolation == "process",
        prices=dict(settings.price),
        options={"workspaces": str(settings.workspaces or ""), "adk_memory": settings.adk_memory},
        otlp_endpoint=settings.otlp_endpoint,
    )
    run_memory = settings.max_run_memory and settings.max_run_memory * MIB
    return Pool(
        config, PoolSettings(settings.workers, settings.max_workers, run_memory, settings.max_tenant_runs)
    )


def _http_edge(
    service: Service, authenticator: Authenticator, budgets: Budgets, settings: Settings
) -> "HttpEdge | None":
    if not settings.http:
        return None
    try:
        from runcontrol_server.edges.web.edge import HttpEdge

        return HttpEdge(service, authenticator, budgets, settings.http, settings)
    except ModuleNotFoundError as error:
        raise StartupError(f"--http needs {error.name}: pip install 'runcontrol[http]'") from None


def _reloader(settings: Settings, pool: Pool) -> "Reloader | None":
    if not settings.reload:
        return None
    from runcontrol_server.supervisor.reloading import Reloader

    return Reloader(pool, list(settings.targets), settings.workspaces)


def _webhook(settings: Settings, replica: Replica, stack: AsyncExitStack) -> "Sender | None":
    if not settings.webhook:
        if settings.webhook_secret_file:
            raise StartupError("--webhook-secret-file needs --webhook")
        return None
    from runcontrol_server.edges.webhook.receiver import Receiver
    from runcontrol_server.edges.webhook.sender import Sender

    receiver = Receiver(settings)
    stack.push_async_callback(receiver.close)
    return Sender(replica, receiver)


async def _follow_endings(replica: Replica, webhook: "Sender | None", stack: AsyncExitStack) -> None:
    """Comes before recovery, which ends runs."""
    try:
        await replica.endings.start()
        stack.callback(replica.endings.close)
        if webhook:
            await webhook.start()
            stack.push_async_callback(webhook.close)
    except LedgerFailed as error:
        raise StartupError(f"The ledger cannot be written: {error}") from None


def _observe(settings: Settings, replica: Replica, stack: AsyncExitStack) -> None:
    if settings.metrics:
        from runcontrol_server.telemetry.metrics import Metrics

        observer.metrics = Metrics(
            active=lambda: len(replica.running),
            queued=lambda: sum(len(driver.session.queue) for driver in list(replica.running)),
            waiting=lambda: replica.pool.claims.without_worker,
            workers=replica.pool.census,
        )
        address = stack.enter_context(observer.metrics.served(settings.metrics))
        log.info("Metrics are at http://%s/metrics", address)
    if settings.otlp_endpoint:
        from runcontrol_server.telemetry.run_spans import RunSpans

        spans = observer.spans = RunSpans(settings.otlp_endpoint)
        stack.push_async_callback(lambda: asyncio.gather(spans.close(), replica.pool.dismiss()))


async def serve(settings: Settings) -> None:
    """Returns after a SIGTERM or SIGINT, once the runs are drained. A second signal cuts the drain short."""
    settings = replace(settings, otlp_endpoint=variables.destination(settings.otlp_endpoint))
    authenticator = Authenticator(settings)
    folder_rules = rules_of(settings)
    for address in filter(None, (settings.listen, settings.http)):
        authenticator.check_address(address)
    # Each connection takes a descriptor, and the usual soft limit is 1,024.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(authenticator)
        ledger = await Ledger.open(settings.db)
        stack.push_async_callback(ledger.close)
        pool = _pool(settings)
        pool.shares.has_tenants = authenticator.has_tenants
        stack.push_async_callback(pool.close)
        workspaces = Workspaces(settings, folder_rules, ledger) if folder_rules else None
        replica = Replica(ledger, pool, _policy(settings), workspaces)
        _observe(settings, replica, stack)
        router = Router(replica)
        presences = Presences(router)
        upkeep = Upkeep(router, presences)
        stack.callback(upkeep.close)
        upkeep.hold_lease()
        service = Service(router, presences)
        budgets = Budgets(settings.max_in_flight * MIB)
        edge = GrpcEdge(service, authenticator, budgets, settings)
        http = _http_edge(service, authenticator, budgets, settings)
        webhook = _webhook(settings, replica, stack)
        reloader = _reloader(settings, pool)
        await pool.start()
        if observer.metrics:
            observer.metrics.expect(pool.agents)
        await _follow_endings(replica, webhook, stack)
        await upkeep.start()
        if reloader:
            stack.callback(spawn(reloader.watch()).cancel)
        if workspaces:
            stack.callback(spawn(workspaces.sweep_forever()).cancel)

        leave, hurry = asyncio.Event(), asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: (hurry if leave.is_set() else leave).set()
            )
        await edge.set_health(True)
        await edge.start()
        stack.push_async_callback(edge.stop)
        addresses = str(replace(settings.listen, port=edge.port))
        if http:
            await http.start()
            stack.push_async_callback(http.stop)
            addresses += f" and {http.url}"
        garbage.settle()
        allocator.give_back_large_blocks()
        print(f"Serving {', '.join(pool.agents)} on {addresses}", flush=True)

        healthy = True
        while not leave.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(leave.wait(), 0.1)
            if healthy != (healthy := upkeep.healthy and not leave.is_set()):
                if http:
                    http.healthy = healthy
                await edge.set_health(healthy)
        log.info("Draining %d runs for up to %g s", len(replica.running), settings.drain)
        await drain(replica, presences, settings.drain, hurry)
