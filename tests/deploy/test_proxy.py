"""Two PostgreSQL replicas behind HAProxy, configured as the manual says."""

import re
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runcontrol import Client
from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED
from tests.harness import ROOT, Api, eventually, free_port, new_id, require
from tests.telemetry.support import records

IDLE_SECONDS = 2


def manual(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]


@contextmanager
def haproxy(folder, replicas, idle_seconds=60):
    """Gives its address."""
    port = free_port()
    config = manual("haproxy").replace(":50050", f":{port}").replace(" 60s", f" {idle_seconds}s")
    for number, replica in enumerate(replicas, 1):
        config = config.replace(
            f"replica-{number}:50051 port 8080", f"{replica.address} port {replica.http.rpartition(':')[2]}"
        )
    (folder / "haproxy.cfg").write_text(config)
    with subprocess.Popen([require("haproxy", "/usr/sbin"), "-db", "-f", folder / "haproxy.cfg"]) as process:
        try:
            with Client(f"127.0.0.1:{port}", reconnect=60) as client:
                client.list_agents()
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def replicas(serve_agents, postgres):
    db = postgres.new_database()
    return [
        serve_agents(SCRIPTED, "--heartbeat", "0.2", "--drain", "60", "--http", free_port(), db=db)
        for _ in range(2)
    ]


@pytest.fixture(scope="module")
def proxy(replicas, tmp_path_factory):
    with haproxy(tmp_path_factory.mktemp("proxy"), replicas) as address:
        yield address


def ended_on(replica):
    return {record["run_id"] for record in records(replica, message="Run ended")}


def test_a_clients_cancel_passes_through(proxy, replicas):
    api = Api(proxy)
    dropped, named = streams = [api.start(new_id(), script(["say", "hi"], ["hang"])) for _ in range(2)]
    for stream in streams:
        stream.until("text_delta")
    dropped.call.cancel()
    assert api.watch(dropped.session_id, dropped.run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert api.Cancel(session_id=named.session_id).stopped
    assert named.finish().stop.cause == pb.STOP_CAUSE_REQUESTED
    assert all(len(ended_on(replica) & {dropped.run_id, named.run_id}) == 1 for replica in replicas)


def test_a_quiet_run_outlives_the_idle_timeout(replicas, tmp_path):
    quiet = script(["sleep", IDLE_SECONDS + 1], ["say", "done"])
    with haproxy(tmp_path, replicas, IDLE_SECONDS) as proxy, ThreadPoolExecutor() as threads:
        whole = threads.submit(Api(proxy).ExecuteRun, start={"input": {"text": quiet}})
        streamed = threads.submit(Api(proxy).run, new_id(), quiet)
        # A stream with no heartbeats shows that the timeout is in force.
        with grpc.insecure_channel(proxy) as channel, pytest.raises(grpc.RpcError) as cut:
            list(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60))
    assert cut.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
    assert streamed.result().text == whole.result().messages[0].text == "done"


def is_draining(replica):
    return httpx.get(f"{replica.http}/healthz", trust_env=False).status_code == 503


def test_a_rolling_restart_loses_no_run_that_fits_the_drain(proxy, replicas, tmp_path):
    effects, finished, done = tmp_path / "effects", [], threading.Event()

    def keep_running():
        with Client(proxy, reconnect=60) as client:
            while not done.is_set():
                mark = new_id()
                result = client.run(script(["note", str(effects), mark], ["say", ".", 4, 0.05]))
                finished.append((mark, result.run.status, result.text, result.run_id))

    def serves_the_load(replica):
        before = len(finished)
        eventually(lambda: ended_on(replica) & {turn[-1] for turn in finished[before:]})

    with ThreadPoolExecutor() as threads:
        load = [threads.submit(keep_running) for _ in range(4)]
        try:
            for replica, other in replicas, replicas[::-1]:
                serves_the_load(replica)
                # These callers do not retry, so their streams must never break.
                gate, api = tmp_path / new_id(), Api(proxy)
                held = [
                    api.start(new_id(), script(["say", "a"], ["wait_for", str(gate)], ["say", "b"]))
                    for _ in range(24)
                ]
                for stream in held:
                    stream.until("text_delta")
                replica.process.send_signal(signal.SIGTERM)
                eventually(lambda: is_draining(replica))  # noqa: B023
                serves_the_load(other)
                gate.touch()
                assert {(stream.finish().status, stream.text) for stream in held} == {
                    (pb.RUN_STATUS_COMPLETED, "ab")
                }
                assert replica.process.wait() == 0
                assert ended_on(replica) & {stream.run_id for stream in held}
                replica.start()
                serves_the_load(replica)
        finally:
            done.set()
    for thread in load:
        thread.result()
    assert {turn[1:3] for turn in finished} == {(pb.RUN_STATUS_COMPLETED, "....")}
    assert Counter(effects.read_text().split()) == Counter(turn[0] for turn in finished)
