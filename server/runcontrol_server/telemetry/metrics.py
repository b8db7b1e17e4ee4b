"""Prometheus metrics. No label holds a caller's text, so the number of series is bounded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import cannot_listen
from runcontrol_server.contract.settings import Listen
from runcontrol_server.telemetry import facts

_QUICK = 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 15
_LONG = 0.01, 0.1, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900, 3600
_FINAL = "completed", "input_required", "cancelled", "failed"


class _Workers(Collector):
    def __init__(self, count: Callable[[], Mapping[str, int]]) -> None:
        self._count = count

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("runcontrol_workers", "Worker processes.", labels=["state"])
        for state, number in self._count().items():
            family.add_metric([state], number)
        yield family


class Metrics:
    """The four functions are called in the thread that serves a scrape."""

    def __init__(
        self,
        active: Callable[[], int],
        queued: Callable[[], int],
        waiting: Callable[[], int],
        workers: Callable[[], Mapping[str, int]],
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, "runcontrol", registry=registry)

        def histogram(name: str, help: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, help, labels, "runcontrol", registry=registry, buckets=buckets)

        self._runs = counter("runs", "Runs that have ended.", "agent", "status")
        self._failures = counter("run_failures", "Runs that have failed.", "agent", "code")
        self._stops = counter("stops", "Runs that were stopped.", "cause", "method")
        self.continuations = counter("continuations", "Times that a run went on here.", "agent", "cause")
        self._tokens = counter("tokens", "Model tokens of ended runs.", "agent", "kind")
        self._run_seconds = histogram("run_seconds", "From a run's start to its end.", _LONG, "agent")
        self.cancel_seconds = histogram("cancel_seconds", "Cancel calls that stopped something.", _QUICK)
        self.commit_seconds = histogram("commit_seconds", "Commits to the ledger.", _QUICK)
        self.commit_failures = counter("commit_failures", "Commits that the database failed.")
        self.refusals = counter("refusals", "Calls that ended with an error.", "reason")
        self.worker_deaths = counter("worker_deaths", "Workers that died without being killed.")
        self.webhook_attempts = counter("webhook_attempts", "Attempts to deliver the webhook.", "outcome")
        self.webhook_backlog = Gauge(
            "runcontrol_webhook_backlog", "Deliveries that this replica has yet to make.", registry=registry
        )
        Gauge("runcontrol_active_runs", "Runs under way here.", registry=registry).set_function(active)
        Gauge("runcontrol_queue_depth", "Runs queued behind those.", registry=registry).set_function(queued)
        Gauge(
            "runcontrol_runs_without_worker", "Runs that wait for a worker.", registry=registry
        ).set_function(waiting)
        registry.register(_Workers(workers))
        ProcessCollector(registry=registry)

    def expect(self, agents: Iterable[str]) -> None:
        """A series that first appears at 1 shows no increase, so an alert would miss the first failure."""
        for agent in agents:
            for status in _FINAL:
                self._runs.labels(agent, status)
            for cause in facts.CONTINUE_CAUSES.values():
                self.continuations.labels(agent, cause)

    def run_ended(self, run: pb.Run) -> None:
        self._runs.labels(run.agent, facts.STATUSES[run.status]).inc()
        if run.status == pb.RUN_STATUS_CANCELLED:
            self._stops.labels(facts.CAUSES[run.stop.cause], facts.METHODS[run.stop.method]).inc()
        elif run.status == pb.RUN_STATUS_FAILED:
            self._failures.labels(run.agent, run.failure.code).inc()
        if run.HasField("start_time"):
            self._run_seconds.labels(run.agent).observe(facts.seconds(run))
        for kind, tokens in ("input", run.usage.input_tokens), ("output", run.usage.output_tokens):
            if tokens:
                self._tokens.labels(run.agent, kind).inc(tokens)

    @contextmanager
    def served(self, address: Listen) -> Iterator[Listen]:
        try:
            server, _ = start_http_server(address.port, address.host, self._registry)
        except OSError:
            raise cannot_listen(str(address)) from None
        try:
            yield replace(address, port=server.server_port)
        finally:
            server.shutdown()
            server.server_close()
