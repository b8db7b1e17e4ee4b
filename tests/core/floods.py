"""Many large requests or slow readers at once, against a server of one's own.

`python -m tests.core.floods [TIMES [NAME...]]` gives the server's peak memory in each, under a limit of 1 GiB
for the server with its workers. TIMES multiplies the number of callers.
"""

import base64
import gzip
import json
import re
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, token_of, write_callers
from tests.cgroup import memory_limit
from tests.harness import new_id

MIB = 1 << 20
PREFIX = "/runcontrol.v1.RunControl"
SIGNED_IN = {"authorization": f"Bearer {token_of('alice')}"}


def serve(folder, *options):
    callers = write_callers(Path(folder, "callers.toml"), alice={})
    return Server(SCRIPTED, "--auth-file", callers, "--http", "0", "--isolation", "shared", *options)


def peak(server):
    """In MiB, since it was last asked."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


def start(size=0, text="hi", **fields):
    files = [pb.File(name="a.bin", data=bytes(size))] if size else []
    return api.StartRunRequest(input=pb.Input(text=text, files=files), **fields)


def execute(size=0, **fields):
    return api.ExecuteRunRequest(start=start(size, **fields)).SerializeToString()


class Callers:
    def __init__(self, server):
        self.server = server
        # Without probing, a stream that is not read soon stalls, and this process stays small.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
        self.channel = grpc.insecure_channel(server.address, options)

    def call(self, method, data, headers=SIGNED_IN, **options):
        path = method if "/" in method else f"{PREFIX}/{method}"
        return self.channel.unary_unary(path).future(data, metadata=list(headers.items()), **options)

    def stream(self, method, request, headers=SIGNED_IN):
        invoke = self.channel.unary_stream(f"{PREFIX}/{method}")
        return invoke(request.SerializeToString(), metadata=list(headers.items()))

    def run(self, *steps, **fields):
        data = self.call("ExecuteRun", execute(text=script(*steps), **fields)).result()
        return api.ExecuteRunResponse.FromString(data).run

    def post(self, path, body, kind="proto", headers=SIGNED_IN, length=None):
        """The connection, with its response unread. With `length`, the body is left unfinished."""
        connection = HTTPConnection(urlsplit(self.server.http).netloc)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        given = {"content-type": f"application/{kind}", "content-length": length or len(body), **headers}
        connection.request("POST", path if "/" in path else f"{PREFIX}/{path}", body, given)
        return connection

    def status(self, *arguments, **options):
        connection = self.post(*arguments, **options)
        with connection.sock, connection.getresponse() as response:
            while response.read(MIB):
                pass
            return response.status

    def grpc_flood(self, count, method, data, *arguments, **options):
        calls = [self.call(method, data, *arguments, **options) for _ in range(count)]
        return Counter(call.code().name for call in calls)

    def http_flood(self, count, path, body, *arguments):
        """`body` may be a function that gives each its own."""
        with ThreadPoolExecutor(count) as threads:
            bodies = body if callable(body) else lambda: body
            return Counter(threads.map(lambda _: self.status(path, bodies(), *arguments), range(count)))

    def small_calls(self):
        """They raise if they are refused. Gives the seconds that a Cancel took."""
        session_id = self.run(["say", "hi"]).session_id
        began = time.monotonic()
        self.call("Cancel", api.CancelRequest(session_id=session_id).SerializeToString()).result()
        seconds = time.monotonic() - began
        self.call("/grpc.health.v1.Health/Check", b"", {}).result()
        assert self.status("Cancel", json.dumps({"sessionId": session_id}), "json") == 200
        return seconds

    def blob(self, mebibytes):
        session_id = self.run(["save", "a", "x", mebibytes * MIB]).session_id
        data = self.call("GetSession", api.GetSessionRequest(session_id=session_id).SerializeToString())
        (blob,) = api.GetSessionResponse.FromString(data.result()).session.artifacts
        return api.ReadBlobRequest(session_id=session_id, blob_id=blob.blob_id)

    def conversation(self, mebibytes):
        return self.run(*[["say_long", "x", MIB], ["end_message"]] * mebibytes).session_id

    @contextmanager
    def unread(self, count, edge, method, request):
        """Streams that nobody reads."""
        with ExitStack() as stack:
            streams = []
            for _ in range(count):
                if edge == "grpc":
                    streams.append(self.stream(method, request))
                    stack.callback(streams[-1].cancel)
                    continue
                if edge == "connect":
                    streams.append(self.post(method, frame(request), "connect+proto"))
                else:
                    streams.append(self.post("/agui/agent", request, "json"))
                stack.callback(streams[-1].close)
            yield streams


def frame(request):
    return struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString()


def agui(thread_id, *messages):
    return json.dumps({"threadId": thread_id, "runId": new_id(), "messages": messages}).encode()


def agui_upload(size):
    """A function that gives a body for a new thread, as pieces that share their bulk."""
    source = {"type": "data", "value": base64.b64encode(bytes(size)).decode(), "mimeType": "application/pdf"}
    message = {"id": "m", "role": "user", "content": [{"type": "document", "source": source}]}
    rest = agui("", message).removeprefix(b'{"threadId": "')

    class Body(list):
        def __len__(self):
            return sum(map(len, self))

    return lambda: Body([b'{"threadId": "' + new_id().encode(), rest])


def _floods(callers, times):
    size, many, few = 31 * MIB, 30 * times, 8 * times
    as_json = {"start": {"input": {"files": [{"data": base64.b64encode(bytes(size)).decode()}]}}}

    def readers(edge, method, request):
        with callers.unread(many, edge, method, request):
            time.sleep(5)
            return ""

    def stalled():
        with ExitStack() as stack:
            for _ in range(many):
                stack.callback(callers.post("ExecuteRun", b"x", length=size).close)
            time.sleep(1)
            return callers.http_flood(1, "ExecuteRun", execute(MIB))

    def replay():
        return api.WatchRequest(session_id=callers.conversation(20))

    grpc_flood, http_flood = callers.grpc_flood, callers.http_flood
    waits, zipped = {"runcontrol-large-request": "1"}, {"content-encoding": "gzip"}
    return {
        "grpc-strangers": lambda: grpc_flood(many, "ExecuteRun", execute(size), {}),
        "grpc-health": lambda: grpc_flood(many, "/grpc.health.v1.Health/Check", execute(size), {}),
        "grpc-uploads": lambda: grpc_flood(few, "ExecuteRun", execute(size)),
        "grpc-uploads-that-wait": lambda: grpc_flood(few, "ExecuteRun", execute(size), SIGNED_IN | waits),
        "grpc-gzip": lambda: grpc_flood(few, "ExecuteRun", execute(size), compression=grpc.Compression.Gzip),
        "grpc-oversized": lambda: grpc_flood(8, "ExecuteRun", execute(10 * size)),
        "connect-strangers": lambda: http_flood(many, "ExecuteRun", execute(size), "proto", {}),
        "connect-uploads": lambda: http_flood(few, "ExecuteRun", execute(size)),
        "connect-json": lambda: http_flood(few, "ExecuteRun", json.dumps(as_json).encode(), "json"),
        "connect-gzip": lambda: http_flood(
            few, "ExecuteRun", gzip.compress(execute(size)), "proto", SIGNED_IN | zipped
        ),
        "connect-stalled": stalled,
        "agui-uploads": lambda: http_flood(few, "/agui/agent", agui_upload(size), "json"),
        "grpc-blobs": lambda: readers("grpc", "ReadBlob", callers.blob(30)),
        "grpc-replays": lambda: readers("grpc", "Watch", replay()),
        "connect-blobs": lambda: readers("connect", "ReadBlob", callers.blob(30)),
        "connect-replays": lambda: readers("connect", "Watch", replay()),
        "agui-snapshots": lambda: readers("agui", "", agui(callers.conversation(20))),
    }


def _small_calls(address, http):
    return Callers(SimpleNamespace(address=address, http=http)).small_calls()


def main(times="1", *names):
    for name in names or _floods(Callers, 0):
        with tempfile.TemporaryDirectory() as folder, memory_limit(1024) as cgroup:
            with cgroup.entered():
                server = serve(folder)
            # The bystander has a process of its own, or it would wait for the flood's client.
            bystander = ProcessPoolExecutor(1, get_context("spawn"))
            with server, bystander, ThreadPoolExecutor() as threads:
                flood = threads.submit(_floods(Callers(server), int(times))[name])
                cancels = [0]
                while not flood.done():
                    cancels.append(bystander.submit(_small_calls, server.address, server.http).result())
                    time.sleep(0.1)
                assert not cgroup.kills_by_the_kernel
                print(f"{name}: {peak(server)} MiB, slowest Cancel {max(cancels):.2f} s", flood.result())


if __name__ == "__main__":
    main(*sys.argv[1:])
