import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.harness import eventually

AGENT = f"{Path(__file__).with_name('agents.py')}:agent"
PRIVATE = "my-pin-is-4711"


def records(server, **fields):
    """Fails on a line that is not a JSON record."""
    lines = server.log.split("\n")[:-1]
    parsed = [json.loads(line) for line in lines if not line.startswith("Serving ")]
    return [record for record in parsed if fields.items() <= record.items()]


def attributes(holder):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
        for attribute in holder.attributes
    }


class Collector(ThreadingHTTPServer):
    """An OTLP receiver, over HTTP at `url` and over gRPC at `grpc_address`."""

    def __init__(self, path="/v1/traces"):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.path, self.requests, self.headers = path, [], []
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self.shutdown()
        self.server_close()

    def Export(self, request, context):
        self.headers.append(dict(context.invocation_metadata()))
        self.requests.append(request)
        return ExportTraceServiceResponse()

    def all_spans(self, trace_id):
        return [
            span
            for request in list(self.requests)
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace_id
        ]

    def spans(self, trace_id):
        return {span.name: span for span in self.all_spans(trace_id)}

    def wait_for(self, trace_id, *names):
        eventually(lambda: self.spans(trace_id).keys() >= set(names))
        return [self.spans(trace_id)[name] for name in names]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == self.server.path:
                self.server.headers.append(self.headers)
                self.server.requests.append(ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass
