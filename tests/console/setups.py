"""The ways in which the console is deployed. Its tests are spread over them."""

import re
import subprocess
from contextlib import ExitStack, closing, contextmanager

import grpc
import httpx

from runcontrol.v1.run_control_pb2_grpc import RunControlStub
from runcontrol_server.testing import Server
from tests.auth.test_jwt import CHECKS, SERVICES, key_set, mint
from tests.harness import ROOT, Api, Postgres, eventually, free_port, require

# One server on SQLite; the same with JWTs; two PostgreSQL replicas, which HAProxy gives each call in turn.
SETUPS = "sqlite", "jwt", "replicas"

HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    retry-on conn-failure
    option redispatch 1

frontend console
    bind 127.0.0.1:{port}
    default_backend console

backend console
    balance roundrobin
    server one {one}
    server two {two}
"""


class Bearer(
    grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor, grpc.StreamStreamClientInterceptor
):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def intercept_unary_unary(self, proceed, details, request):
        return proceed(details._replace(metadata=self._metadata), request)

    intercept_unary_stream = intercept_stream_stream = intercept_unary_unary


def token_for(name, **claims):
    return mint(sub=name, **{"exp": 2**32, **claims})


class Deployment:
    def __init__(self, servers, http, token=""):
        self.servers, self.http, self.token = servers, http, token

    def api(self, agent="", token=""):
        api = Api(self.servers[0].address, agent)
        if self.token:
            api.stub = RunControlStub(grpc.intercept_channel(api.channel, Bearer(token or self.token)))
        return api


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def proxy(folder, servers):
    port = free_port()
    one, two = (server.http.removeprefix("http://") for server in servers)
    (config := folder / "haproxy.cfg").write_text(HAPROXY.format(port=port, one=one, two=two))
    with subprocess.Popen([require("haproxy", "/usr/sbin"), "-db", "-f", config]) as process:
        try:
            eventually(lambda: answers(f"http://127.0.0.1:{port}"))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def deploy(setup, arguments, folder):
    with ExitStack() as stack:

        def serve(*options, db=""):
            options = *arguments, *options, "--http", f"127.0.0.1:{free_port()}"
            return stack.enter_context(Server(*options, db=db, env={"PYTHONPATH": str(ROOT)}))

        if setup == "replicas":
            db = stack.enter_context(closing(Postgres())).new_database()
            servers = [serve(db=db), serve(db=db)]
            deployment = Deployment(servers, stack.enter_context(proxy(folder, servers)))
        elif setup == "jwt":
            (keys := folder / "keys.json").write_text(key_set("rsa"))
            server = serve("--jwks", keys, *CHECKS, *SERVICES)
            deployment = Deployment([server], server.http, token_for("operator"))
        else:
            server = serve()
            deployment = Deployment([server], server.http)
        yield deployment
        for server in deployment.servers:
            assert not re.search("A call failed|Exception in ASGI", server.log), server.log
