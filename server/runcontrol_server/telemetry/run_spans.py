"""One span for each run, from its acceptance to its end.

Its id is chosen at the start and stored with the run, and the span is made from the ended record. So it
is sent even if the worker is killed, or the run is ended by another replica than the one that accepted it.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.telemetry import export, facts

_W3C = TraceContextTextMapPropagator()
_SCOPE = InstrumentationScope("runcontrol")
# The key in `RunRecord.trace` of the caller's traceparent, once the run's own has taken its place.
_CALLER = "caller"


def _span_context(carrier: Mapping[str, str]) -> trace.SpanContext:
    return trace.get_current_span(_W3C.extract(carrier)).get_span_context()


def _ours(known: Mapping[str, str | int]) -> dict[str, str | int]:
    return {f"runcontrol.{key}": value for key, value in known.items()}


def _attributes(tenant: str, run: pb.Run) -> dict[str, Any]:
    """Those that are not `runcontrol.*` follow OpenTelemetry's conventions for invoking an agent."""
    return {
        **_ours(facts.of(tenant, run)),
        "runcontrol.input_tokens": run.usage.input_tokens,
        "runcontrol.output_tokens": run.usage.output_tokens,
        "gen_ai.operation.name": "invoke_agent",
        # This is who provides the agent. One run can use the models of several providers.
        "gen_ai.provider.name": "runcontrol",
        "gen_ai.agent.name": run.agent,
        "gen_ai.conversation.id": run.session_id,
        "gen_ai.usage.input_tokens": run.usage.input_tokens,
        "gen_ai.usage.output_tokens": run.usage.output_tokens,
        **({"error.type": run.failure.code} if run.status == pb.RUN_STATUS_FAILED else {}),
    }


class RunSpans:
    def __init__(self, destination: str) -> None:
        self._provider, self._processor = export.pipeline(destination)
        self._tracer = self._provider.get_tracer(_SCOPE.name)

    def begin(self, callers_context: Mapping[str, str]) -> Mapping[str, str]:
        # This span is never ended or sent. It only provides the ids and the sampler's decision.
        span = self._tracer.start_span("run", _W3C.extract(callers_context), trace.SpanKind.SERVER)
        carrier = {_CALLER: callers_context.get("traceparent", "")}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        return carrier

    def mark(self, record: stored.RunRecord, name: str, known: Mapping[str, str | int]) -> None:
        """Sends a moment of the run as a span under its own, which another replica may be the one to send."""
        if _CALLER in record.trace:
            self._tracer.start_span(name, _W3C.extract(dict(record.trace)), attributes=_ours(known)).end()

    def end(self, tenant: str, record: stored.RunRecord) -> None:
        run, carrier = record.run, dict(record.trace)
        if _CALLER not in carrier or not (own := _span_context(carrier)).trace_flags.sampled:
            return
        started = [Event("started", timestamp=run.start_time.ToNanoseconds())] if record.depth else []
        failed = run.status == pb.RUN_STATUS_FAILED
        span = ReadableSpan(
            f"run {run.agent}",
            own,
            _span_context({"traceparent": carrier[_CALLER]}) if carrier[_CALLER] else None,
            self._provider.resource,
            _attributes(tenant, run),
            started,
            kind=trace.SpanKind.SERVER,
            status=trace.Status(trace.StatusCode.ERROR if failed else trace.StatusCode.UNSET),
            start_time=run.create_time.ToNanoseconds(),
            end_time=run.end_time.ToNanoseconds(),
            instrumentation_scope=_SCOPE,
        )
        self._processor.on_end(span)

    async def close(self) -> None:
        await asyncio.to_thread(export.flush, self._provider)
