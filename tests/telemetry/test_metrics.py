import os
import signal
import socket

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runcontrol.v1.run_control_pb2 import ON_BUSY_ENQUEUE
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, startup_error
from tests.harness import Api, eventually, refused
from tests.telemetry.support import records


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(SCRIPTED, "--metrics", "0")


@pytest.fixture(scope="module")
def api(server):
    return Api(server.address)


@pytest.fixture(scope="module")
def scrape(server):
    url = records(server)[0]["message"].removeprefix("Metrics are at ")
    with httpx.Client(trust_env=False) as http:
        yield lambda: {
            " ".join([sample.name.removeprefix("runcontrol_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(http.get(url).text)
            for sample in family.samples
        }


@pytest.fixture
def growth(scrape):
    before = scrape()
    return lambda: {name: value - before.get(name, 0) for name, value in scrape().items()}


def test_runs_are_counted_by_status(api, session, scrape, growth):
    assert "runs_total agent failed" in scrape()
    for steps in ["spend", 7, 3], ["say", "hi"], ["fail"], ["ask"]:
        api.run(session, script(steps))
    refused(api.GetRun, session_id=session, run_id="none")
    expected = {
        "runs_total agent completed": 2,
        "runs_total agent failed": 1,
        "runs_total agent input_required": 1,
        "runs_total agent cancelled": 0,
        "run_failures_total agent AGENT_ERROR": 1,
        "run_seconds_count agent": 4,
        "tokens_total agent input": 7,
        "tokens_total agent output": 3,
        "refusals_total RUN_NOT_FOUND": 1,
        "commit_failures_total": 0,
    }
    grown = growth()
    assert {name: grown[name] for name in expected} == expected
    assert grown["commit_seconds_count"] >= 8 and grown["commit_seconds_sum"] > 0


def test_queues_stops_and_cancels_are_measured(api, session, scrape, growth):
    active = api.start(session, script(["say", "hi"], ["hang"]))
    active.until("text_delta")
    queued = [api.start(session, "hi", on_busy=ON_BUSY_ENQUEUE) for _ in range(2)]
    for stream in queued:
        stream.until("run_accepted")
    now = scrape()
    assert (now["active_runs"], now["queue_depth"]) == (1, 2)
    eventually(lambda: (scrape()["workers busy"], scrape()["workers idle"]) == (1, 1))

    for stream in *queued, active, active:
        api.Cancel(session_id=session, run_id=stream.run_id)
    api.run(session, script(["hang"]), limits={"timeout": {"seconds": 1}})
    grown, now = growth(), scrape()
    assert grown["stops_total requested not_started"] == 2
    assert grown["stops_total requested cooperative"] == grown["stops_total timeout cooperative"] == 1
    assert grown["cancel_seconds_count"] == 3 and grown["cancel_seconds_sum"] > 0
    assert now["active_runs"] == now["queue_depth"] == 0


def test_a_dead_worker_is_counted(api, session, growth):
    stream = api.start(session, script(["pid"], ["hang"]))
    os.kill(int(stream.until("custom").custom.value_json), signal.SIGKILL)
    stream.finish()
    assert growth()["worker_deaths_total"] == growth()["run_failures_total agent WORKER_LOST"] == 1


def test_a_taken_address_stops_start_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is taken" in startup_error(tmp_path, "--metrics", taken.getsockname()[1])


def test_unless_configured_nothing_is_served_sent_or_even_imported(serve_agents, session):
    server = serve_agents(SCRIPTED, env={"PYTHONPROFILEIMPORTTIME": "1"})
    Api(server.address).run(session, "hi")
    main = psutil.Process(server.process.pid)
    ports = {
        connection.laddr.port
        for each in (main, *main.children(True))
        for connection in each.net_connections()
    }
    assert ports == {int(server.address.rpartition(":")[2])}
    assert "runcontrol_server.telemetry.worker" in server.log
    for library in "opentelemetry", "prometheus_client", "jwt", "cryptography":
        assert f" {library}\n" not in server.log
