"""Telemetry in a worker. OpenTelemetry is imported only when it is needed."""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial

from runcontrol_server.agent.scope import scopes
from runcontrol_server.telemetry import logs, trace_context

_trace_id: ContextVar[str] = ContextVar("runcontrol_trace_id", default="")
_flushes: list[Callable[[float], None]] = []


def _run_fields() -> dict[str, str]:
    if not ((scope := scopes.current()) and (run := scope.run)):
        return {}
    fields = {"session_id": run.session_id, "run_id": run.run_id, "tenant": run.tenant}
    return {name: value for name, value in {**fields, "trace_id": _trace_id.get()}.items() if value}


def start(destination: str) -> None:
    """Call it after the agents are imported: a tracer provider that they have set up is kept."""
    logs.run_fields = _run_fields
    if not destination:
        return
    from opentelemetry import trace

    from runcontrol_server.telemetry import export

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        # By default ADK puts whole prompts and tool arguments into its spans.
        os.environ.setdefault("ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS", "false")
        provider, _ = export.pipeline(destination)
        trace.set_tracer_provider(provider)
        _flushes.append(partial(export.flush, provider))


def flush(seconds: float) -> None:
    """Sends the spans that have ended, before the worker does."""
    for step in _flushes:
        step(seconds)


def continue_trace(carrier: Mapping[str, str]) -> None:
    """For the rest of the current task, and what it starts."""
    from opentelemetry import context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context.attach(TraceContextTextMapPropagator().extract(dict(carrier)))
    _trace_id.set(trace_context.trace_id(carrier))
