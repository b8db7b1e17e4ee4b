import base64
import json
import queue
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import AGENTS, new_id

AGENT = f"{AGENTS / 'scripted.py'}:agent"
DETACHED = {"on_disconnect": api.ON_DISCONNECT_CONTINUE}
SECRET = "whsec_" + base64.b64encode(b"a secret for the tests, 32 bytes").decode()


class Follower:
    """A WatchEndings call that has got through."""

    def __init__(self, connection, **fields):
        self.call = connection.WatchEndings(**fields)
        self.cursor = next(self.call).cursor
        self.endings = []

    def until(self, run_id):
        """Reads on to that run, and gives the ids of all the runs so far."""
        while run_id not in (ids := [ending.run.run_id for ending in self.endings]):
            self.read()
        return ids

    def read(self):
        response = next(self.call)
        self.endings += response.endings
        self.cursor = response.cursor


def ended_since(connection, **fields):
    """The runs that a stream gives before one that is started now."""
    follower = Follower(connection, **fields)
    follower.until(last := connection.run(new_id(), "last").run_id)
    follower.call.cancel()
    return [ending.run for ending in follower.endings if ending.run.run_id != last]


def ids(runs):
    return [run.run_id for run in runs]


class Backend:
    """Receives webhooks. `answers` has, by run id, a function that gives the status and headers."""

    def __init__(self, status=204, certificate=None):
        self.answers, self.deliveries, self._arrivals = {}, [], queue.SimpleQueue()
        backend = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                event = json.loads(body)
                run_id = event["data"]["run_id"]
                headers = {name.lower(): value for name, value in self.headers.items()}
                answer = backend.answers.get(run_id, lambda: (status, {}))
                delivery = SimpleNamespace(path=self.path, headers=headers, body=body, run_id=run_id, **event)
                backend.deliveries.append(delivery)
                backend._arrivals.put(None)
                code, extra = answer()
                self.send_response(code)
                for name, value in {"content-length": "0", **extra}.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        scheme = "https" if certificate else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.server_port}/hook?token=in-the-address"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def of(self, run_id):
        return [delivery for delivery in self.deliveries if delivery.run_id == run_id]

    def wait_for(self, run_id, attempts=1):
        while len(found := self.of(run_id)) < attempts:
            self._arrivals.get(timeout=60)
        return found[attempts - 1]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
