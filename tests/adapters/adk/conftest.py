"""What is particular to ADK. tests/conformance has what every adapter shares."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.testing import Server
from tests.conformance.script import script
from tests.conformance.talk import (
    Talk,
    call,
)
from tests.harness import AGENTS, ROOT, Api, new_id
from tests.providers import StandIn

APPS = (
    *("solo", "careful", "plugged", "discreet", "team", "pipeline", "parallel", "loop", "resumable"),
    *("graph", "compacting", "mcp", "planner"),
)
# Agents on real clients. The first six are one agent on each of ADK's.
CLIENTS = ("gemini", "interactions", "claude", "litellm_claude", "litellm", "responses")
ON_PROVIDERS = (*CLIENTS, "masked", "logged", "cached", "long_cached", "recovering", "dynamic", "delegating")
STEPPING = (
    "sequence",
    "delegation",
    "flow",
    "custom",
    "charging",
    "fickle",
    "acting",
    "asking",
    "questioning",
)
TOKENS = {"streaming": api.STREAMING_TOKENS}
ASKS = pb.RUN_STATUS_INPUT_REQUIRED
TOKEN = "token-" + new_id()


class TokenEndpoint(BaseHTTPRequestHandler):
    """An OAuth server's token URL."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"access_token": TOKEN, "token_type": "Bearer"}).encode())

    def log_message(self, *_):
        pass


class ReportedCalls:
    """A run's calls to an `Actor`, which reports each prompt in the run's own stream."""

    def __init__(self, stream):
        self._stream = stream

    def end(self):
        """The stream holds no other run's calls."""

    def reports(self):
        return [json.loads(event.value_json) for event in self._stream.of("custom") if event.name == "prompt"]


class ActorTalk(Talk):
    def follow(self, start, text=""):
        stream = start()
        stream.model_calls = ReportedCalls(stream)
        return stream


@pytest.fixture(scope="package")
def stand_in():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture(scope="package")
def env(stand_in):
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenEndpoint) as oauth:
        threading.Thread(target=oauth.serve_forever, args=[0.05], daemon=True).start()
        yield {
            **stand_in.env(),
            "PYTHONPATH": str(ROOT),
            "ADK_TEST_ENDPOINT": f"http://127.0.0.1:{oauth.server_port}",
            "AUTHLIB_INSECURE_TRANSPORT": "1",
        }
        oauth.shutdown()


@pytest.fixture(scope="package")
def server(env, tmp_path_factory):
    memory = f"sqlite:///{tmp_path_factory.mktemp('adk') / 'memory.db'}"
    targets = [f"{AGENTS}/adk/apps.py:{name}" for name in APPS]
    targets += [f"{AGENTS}/adk/on_providers.py:{name}" for name in ON_PROVIDERS]
    targets += [f"{AGENTS}/adk/stepping.py:{name}" for name in STEPPING]
    folders = AGENTS / "adk/folders", ROOT / "examples/adk"
    with Server(*targets, *folders, "--adk-memory", memory, env=env) as server:
        yield server


@pytest.fixture
def talk_to(server):
    return lambda agent: ActorTalk(Api(server.address, agent), player=None)


@pytest.fixture
def solo(talk_to):
    return talk_to("solo")


def scripts(**by_agent):
    return json.dumps({"scripts": by_agent})


def result_of(talk, tool, fields=None, /, **args):
    (result,) = talk.run(script([call(tool, **args)]), **fields or {}).of("tool_result")
    return json.loads(result.result_json)


def speeches(talk):
    return [
        (said.author, said.text) for said in talk.messages() if said.role == pb.ROLE_ASSISTANT and said.text
    ]
