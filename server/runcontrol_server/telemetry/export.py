"""Sends spans by OTLP over HTTP. The standard OTEL_* variables set headers, sampling and the resource."""

import os
import threading
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import Status

from runcontrol_server.telemetry import logs

# A worker can be killed at any time, so it must not sit on spans for long.
_DELAY_MILLISECONDS = 200
_EXCEPTION_TEXT = "exception.message", "exception.stacktrace"


def _without_exception_text(span: ReadableSpan) -> ReadableSpan:
    if not (span.events or span.status.description):
        return span
    events = [
        Event(
            event.name,
            {key: value for key, value in (event.attributes or {}).items() if key not in _EXCEPTION_TEXT},
            event.timestamp,
        )
        for event in span.events
    ]
    return ReadableSpan(
        span.name, span.context, span.parent, span.resource, span.attributes, events, span.links, span.kind,
        status=Status(span.status.status_code), start_time=span.start_time, end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )  # fmt: skip


class _RedactingExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_without_exception_text(span) for span in spans])


def pipeline(endpoint: str) -> tuple[TracerProvider, BatchSpanProcessor]:
    url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    exporter = (OTLPSpanExporter if logs.shows_content() else _RedactingExporter)(url)
    processor = BatchSpanProcessor(exporter, schedule_delay_millis=_DELAY_MILLISECONDS)
    service = OTELResourceDetector().detect().attributes.get(SERVICE_NAME, "runcontrol")
    resource = Resource.create({SERVICE_NAME: service, "process.pid": os.getpid()})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider, processor


def flush(provider: TracerProvider, seconds: float = 2) -> None:
    """Sends the last spans. A dead collector cannot hold up the exit."""
    sender = threading.Thread(target=provider.force_flush, daemon=True)
    sender.start()
    sender.join(seconds)
