"""Where the core reports. As with logging, there is one for the process, and what is off costs one test."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry import facts, trace_context

if TYPE_CHECKING:
    from runcontrol_server.telemetry.metrics import Metrics
    from runcontrol_server.telemetry.run_spans import RunSpans

log = logging.getLogger("runcontrol.runs")

metrics: "Metrics | None" = None
spans: "RunSpans | None" = None


def trace_of_run(callers: Mapping[str, str]) -> Mapping[str, str]:
    """The context under which a new run's agent makes its spans."""
    return spans.begin(callers) if spans else callers


def run_ended(tenant: str, record: stored.RunRecord) -> None:
    """Called once the end is durable, by the one replica that stored it."""
    if log.isEnabledFor(logging.INFO):
        more = {"seconds": round(facts.seconds(record.run), 3)}
        trace_id = trace_context.trace_id(record.trace)
        log.info("Run ended", extra={**facts.of(tenant, record.run), **more, "trace_id": trace_id})
    if metrics:
        metrics.run_ended(record.run)
    if spans:
        spans.end(tenant, record)


def run_continued(tenant: str, record: stored.RunRecord, cause: "pb.ContinueCause.ValueType") -> None:
    """Called once RunContinued is durable, by the replica at which the run goes on."""
    why = facts.CONTINUE_CAUSES[cause]
    known = {**facts.of(tenant, record.run), "cause": why}
    log.info("Run continued", extra={**known, "trace_id": trace_context.trace_id(record.trace)})
    if metrics:
        metrics.continuations.labels(record.run.agent, why).inc()
    if spans:
        spans.mark(record, "continued", known)


def committed(seconds: float, failed: bool) -> None:
    if metrics:
        metrics.commit_seconds.observe(seconds)
        if failed:
            metrics.commit_failures.inc()


def cancelled(seconds: float) -> None:
    if metrics:
        metrics.cancel_seconds.observe(seconds)


def refused(reason: str, message: str) -> None:
    # Other messages can quote the request.
    log.debug("Call refused", extra={"reason": reason, "why": message if reason == "UNAUTHENTICATED" else ""})
    if metrics:
        metrics.refusals.labels(reason).inc()


def worker_died() -> None:
    if metrics:
        metrics.worker_deaths.inc()


def webhook_expected() -> None:
    """A series that first appears at 1 shows no increase."""
    if metrics:
        for outcome in "delivered", "failed", "given_up":
            metrics.webhook_attempts.labels(outcome)


def webhook_attempted(outcome: str) -> None:
    if metrics:
        metrics.webhook_attempts.labels(outcome).inc()


def webhook_backlog(deliveries: int) -> None:
    if metrics:
        metrics.webhook_backlog.set(deliveries)
