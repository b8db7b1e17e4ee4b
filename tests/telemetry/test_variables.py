"""The standard OTEL_* variables."""

import json
import os
import secrets
import signal

import pytest

from runcontrol import Client, errors
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.telemetry import variables
from tests.auth.support import startup_error
from tests.harness import eventually
from tests.telemetry.support import AGENT, PRIVATE, Collector, attributes
from tests.telemetry.test_traces import traced


def otel(**values):
    return {f"OTEL_{name}": value for name, value in values.items()}


def test_the_server_and_every_new_worker_send_by_grpc(serve_agents):
    with Collector(path=None) as collector:
        env = otel(
            EXPORTER_OTLP_PROTOCOL="grpc",
            EXPORTER_OTLP_ENDPOINT=collector.grpc_address,
            EXPORTER_OTLP_INSECURE="true",
            EXPORTER_OTLP_HEADERS="x-key=a%20b",
            EXPORTER_OTLP_COMPRESSION="none",
            EXPORTER_OTLP_TRACES_TIMEOUT="",
            SERVICE_NAME="shop",
            RESOURCE_ATTRIBUTES="team=eu",
        )
        server = serve_agents(AGENT, "--workers", "1", "--max-workers", "1", env=env)
        with Client(server.address) as client:
            for deaths in range(2):
                collector.wait_for(json.loads(client.run("hi").text), "run agent", "answer")
                worker, childs_status = json.loads(client.run("fork").text)
                assert childs_status == 0
                os.kill(worker, signal.SIGKILL)
                eventually(lambda deaths=deaths: server.log.count("A worker died") > deaths)
            with pytest.raises(errors.RunFailed):
                client.run(f"raise {PRIVATE}", metadata=traced(trace_id := secrets.token_hex(16)))
        assert server.stop() == 0
    assert "look up" in collector.spans(trace_id) and PRIVATE not in str(collector.requests)
    resources = [attributes(request.resource_spans[0].resource) for request in collector.requests]
    assert {(resource["service.name"], resource["team"]) for resource in resources} == {("shop", "eu")}
    assert len({resource["process.pid"] for resource in resources}) == 4
    assert {headers["x-key"] for headers in collector.headers} == {"a b"}


def test_the_variables_for_traces_win_and_the_sampler_decides(serve_agents):
    with Collector(path="/own/path") as collector:
        env = otel(
            EXPORTER_OTLP_PROTOCOL="grpc",
            EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
            EXPORTER_OTLP_ENDPOINT=collector.url,
            EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/own/path",
            EXPORTER_OTLP_HEADERS="x-key=general",
            EXPORTER_OTLP_TRACES_HEADERS="x-key=traces",
            TRACES_SAMPLER="parentbased_traceidratio",
            TRACES_SAMPLER_ARG="0",
        )
        server = serve_agents(AGENT, env=env)
        with Client(server.address) as client:
            unsampled = json.loads(client.run("hi").text)
            client.run("hi", metadata=traced(sampled := secrets.token_hex(16)))
        server.stop()
    assert (collector.spans(sampled).keys(), collector.spans(unsampled)) == ({"run agent", "answer"}, {})
    assert {headers["x-key"] for headers in collector.headers} == {"traces"}


def test_an_unsupported_value_stops_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    assert "OTEL_TRACES_EXPORTER='zipkin' is not supported" in startup_error(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    otel(
        SDK_DISABLED="1",
        TRACES_EXPORTER="otlp,console",
        EXPORTER_OTLP_PROTOCOL="http/json",
        EXPORTER_OTLP_TRACES_PROTOCOL="thrift",
        EXPORTER_OTLP_ENDPOINT="collector:4318",
        EXPORTER_OTLP_TRACES_ENDPOINT=f"http://user:{PRIVATE}@collector:port",
        EXPORTER_OTLP_HEADERS=f"Bearer {PRIVATE}",
        EXPORTER_OTLP_COMPRESSION="zstd",
        EXPORTER_OTLP_TIMEOUT="10s",
        EXPORTER_OTLP_CERTIFICATE="missing.pem",
        TRACES_SAMPLER="xray",
        TRACES_SAMPLER_ARG="50",
        RESOURCE_ATTRIBUTES="team",
        BSP_MAX_QUEUE_SIZE="0",
        BSP_MAX_EXPORT_BATCH_SIZE="4096",
    ).items(),
)
def test_an_unsupported_value_is_named_without_its_credentials(monkeypatch, name, value):
    usable = otel(TRACES_EXPORTER="otlp", TRACES_SAMPLER="traceidratio")
    monkeypatch.setattr(os, "environ", {**usable, name: value})
    with pytest.raises(StartupError, match=name) as caught:
        variables.destination("")
    assert PRIVATE not in str(caught.value)


@pytest.mark.parametrize(
    ("option", "env", "destination"),
    [
        ("", otel(SERVICE_NAME="shop", EXPORTER_OTLP_PROTOCOL="grpc"), ""),
        ("", otel(TRACES_EXPORTER="otlp"), "http://localhost:4318/v1/traces"),
        ("", otel(TRACES_EXPORTER="otlp", EXPORTER_OTLP_PROTOCOL="grpc"), "grpc+http://localhost:4317"),
        ("", otel(EXPORTER_OTLP_ENDPOINT="https://a/b/"), "https://a/b/v1/traces"),
        ("", otel(EXPORTER_OTLP_ENDPOINT="a:1", EXPORTER_OTLP_PROTOCOL="grpc"), "grpc+https://a:1"),
        ("http://a", otel(EXPORTER_OTLP_TRACES_ENDPOINT="http://b"), "http://a/v1/traces"),
    ],
)
def test_where_spans_are_to_go(monkeypatch, option, env, destination):
    monkeypatch.setattr(os, "environ", env)
    assert variables.destination(option) == destination
