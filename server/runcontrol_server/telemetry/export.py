"""Sends spans by OTLP. The SDK itself reads the OTEL_* variables for headers, sampling and the resource."""

import os
import threading
from collections.abc import Sequence

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Status

from runcontrol_server.telemetry import logs, variables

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


class _RedactingExporter(SpanExporter):
    def __init__(self, inner: SpanExporter) -> None:
        self._inner = inner

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._inner.export([_without_exception_text(span) for span in spans])

    def shutdown(self) -> None:
        self._inner.shutdown()


def _exporter(destination: str) -> SpanExporter:
    if not destination.startswith(variables.GRPC):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

        return by_http.OTLPSpanExporter(destination)
    import grpc
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

    url = destination.removeprefix(variables.GRPC)
    # Left to itself, this exporter fails on the standard value "none".
    gzip = variables.exporter_setting("COMPRESSION").lower() == "gzip"
    return by_grpc.OTLPSpanExporter(
        url,
        insecure=url.lower().startswith("http:"),
        compression=grpc.Compression.Gzip if gzip else grpc.Compression.NoCompression,
    )


def pipeline(destination: str) -> tuple[TracerProvider, BatchSpanProcessor]:
    """A process that will fork workers must not call this, since a gRPC channel does not survive a fork."""
    exporter = _exporter(destination)
    processor = BatchSpanProcessor(
        exporter if logs.shows_content() else _RedactingExporter(exporter),
        schedule_delay_millis=None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else _DELAY_MILLISECONDS,
    )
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
