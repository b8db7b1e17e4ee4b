"""What the tests share: outside programs, a scratch PostgreSQL, and a thin wrapper of the generated stub."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from uuid import uuid4

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol.v1.run_control_pb2_grpc import RunControlStub

ROOT = Path(__file__).parent.parent
AGENTS = ROOT / "tests" / "agents"
YES, NO = {"approved": True}, {"approved": False}


def require(program, *folders):
    """The program's path. Without it a test is skipped, except in CI, which installs them all."""
    path = shutil.which(program, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def new_id():
    return uuid4().hex[:12]


def eventually(condition, seconds=30):
    """For what gives no event to wait on, such as a file or a process. Gives the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Postgres:
    """A scratch server. It refuses to run as root, so root runs it as nobody."""

    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self.bin = Path(require("initdb", *debian)).resolve().parent
        self.folder = Path(tempfile.mkdtemp(prefix="runcontrol-pg-"))
        self.port = free_port()
        # The `user` of subprocess makes it fork in full, and gRPC's fork handlers can then abort the child.
        self._as_user = ["setpriv", "--reuid=nobody"] if os.geteuid() == 0 else []
        if self._as_user:
            shutil.chown(self.folder, "nobody")
        self._run("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self.start()

    def _run(self, program, *arguments):
        command = [*self._as_user, self.bin / program, *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c max_connections=200"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def url(self, database="postgres"):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def sql(self, url, statement):
        return self._run("psql", url, "-XAtc", statement).stdout.strip()

    def new_database(self):
        name = f"ledger_{new_id()}"
        self.sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


def kind(event):
    return event.WhichOneof("kind")


def error_info(error):
    status = status_pb2.Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    info = error_details_pb2.ErrorInfo()
    status.details[0].Unpack(info)
    return info


def refused(call, *arguments, **options):
    """The ErrorInfo of a call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        result = call(*arguments, **options)
        if isinstance(result, Stream):
            result.finish()
    return error_info(caught.value)


class Stream:
    """A StartRun or Watch call, and the events that it has given so far."""

    def __init__(self, call, session_id, run_id):
        self.call, self.session_id, self.run_id = call, session_id, run_id
        self.events = []
        self._seen = 0

    def until(self, wanted):
        """Reads on to the next event of that kind, or for which `wanted` is true."""
        matches = wanted if callable(wanted) else lambda event: kind(event) == wanted
        while True:
            for event in self.events[self._seen :]:
                self._seen += 1
                if matches(event):
                    return event
            response = next(self.call, None)
            assert response is not None, f"the stream ended first: {self.events[-1:]}"
            self.events += response.events

    def finish(self):
        """Reads to the end, and gives the ended Run."""
        for response in self.call:
            self.events += response.events
        return self.events[-1].run_ended

    def of(self, wanted):
        return [getattr(event, wanted) for event in self.events if kind(event) == wanted]

    @property
    def text(self):
        return "".join(delta.text for delta in self.of("text_delta") if not delta.reasoning)


class Api:
    """The generated stub, with less typing. Other RPCs are `api.GetRun(session_id=..., run_id=...)`."""

    def __init__(self, address, agent=""):
        self.channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self.stub = RunControlStub(self.channel)
        self.agent = agent
        self._open_calls = set()

    def __getattr__(self, method):
        return lambda **fields: getattr(self.stub, method)(self.request(method, **fields))

    @staticmethod
    def request(method, **fields):
        return getattr(api, f"{method}Request")(**fields)

    def start(self, session_id, text="", *, deadline=None, **fields):
        """Fields of `Input` and of `StartRunRequest` are both taken."""
        given = {
            name: fields.pop(name) for name in list(fields) if name in pb.Input.DESCRIPTOR.fields_by_name
        }
        fields = {"run_id": new_id(), "agent": self.agent, **fields}
        request = api.StartRunRequest(session_id=session_id, input=pb.Input(text=text, **given), **fields)
        # gRPC cancels a call when it is collected, which would stop the run at some arbitrary moment.
        call = self.stub.StartRun(request, timeout=deadline)
        self._open_calls.add(call)
        call.add_done_callback(self._open_calls.discard)
        return Stream(call, session_id, request.run_id)

    def run(self, session_id, text="", **fields):
        """A finished `Stream`, with the ended Run as `run`."""
        stream = self.start(session_id, text, **fields)
        stream.run = stream.finish()
        return stream

    def watch(self, session_id, run_id="", after=0):
        return Stream(
            self.Watch(session_id=session_id, run_id=run_id, after_sequence=after), session_id, run_id
        )

    def session(self, session_id):
        return self.GetSession(session_id=session_id).session

    def state(self, session_id):
        return json.loads(self.session(session_id).state_json)

    def messages(self, session_id, **fields):
        found, token = [], ""
        while True:
            page = self.ListMessages(session_id=session_id, page_token=token, **fields)
            found += page.messages
            if not (token := page.next_page_token):
                return found

    def blob(self, session_id, blob_id):
        return b"".join(part.data for part in self.ReadBlob(session_id=session_id, blob_id=blob_id))


def health(api):
    return health_pb2_grpc.HealthStub(api.channel).Check(health_pb2.HealthCheckRequest()).status


def answer(interrupt, payload):
    return pb.ResumeEntry(
        interrupt_id=interrupt.id, status=pb.RESUME_STATUS_RESOLVED, payload_json=json.dumps(payload)
    )


def decline(interrupt):
    return pb.ResumeEntry(interrupt_id=interrupt.id, status=pb.RESUME_STATUS_CANCELLED)
