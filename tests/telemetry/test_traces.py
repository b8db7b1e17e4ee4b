import json
import secrets

import httpx
import pytest

from runcontrol import Client, errors
from tests.conformance.player import Player
from tests.harness import ROOT, Api, eventually, free_port
from tests.providers import MODELS
from tests.telemetry.support import AGENT, PRIVATE, Collector, attributes, records

PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(serve_agents, collector):
    return serve_agents(AGENT, "--otlp-endpoint", collector.url, "--http", "0")


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def trace_id():
    return secrets.token_hex(16)


def traced(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "tracestate": "vendor=1"}


def test_an_agents_span_nests_under_the_run_and_that_under_the_caller(server, client, collector, trace_id):
    result = client.run(f"hello {PRIVATE}", metadata=traced(trace_id))
    run, own = collector.wait_for(trace_id, "run agent", "answer")
    assert (run.parent_span_id.hex(), own.parent_span_id, own.trace_state) == (
        PARENT,
        run.span_id,
        "vendor=1",
    )
    assert (
        run.start_time_unix_nano
        <= own.start_time_unix_nano
        <= own.end_time_unix_nano
        <= run.end_time_unix_nano
    )
    ids = {"session_id": result.session_id, "run_id": result.run_id, "status": "completed"}
    assert attributes(run).items() >= {f"runcontrol.{name}": value for name, value in ids.items()}.items()
    assert {name: value for name, value in attributes(run).items() if not name.startswith("runcontrol.")} == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "runcontrol",
        "gen_ai.agent.name": "agent",
        "gen_ai.conversation.id": result.session_id,
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 5,
    }
    assert attributes(collector.requests[0].resource_spans[0].resource)["service.name"] == "runcontrol"
    assert records(server, trace_id=trace_id, **ids)


def test_http_calls_are_traced_too(server, collector, trace_id):
    url = f"{server.http}/runcontrol.v1.RunControl/ExecuteRun"
    httpx.post(url, json={"start": {"input": {"text": "hi"}}}, headers=traced(trace_id), trust_env=False)
    assert collector.wait_for(trace_id, "run agent", "answer")[0].parent_span_id.hex() == PARENT


@pytest.mark.parametrize("header", [None, "nonsense", f"00-{'0' * 32}-{PARENT}-01"])
def test_a_run_without_a_usable_traceparent_begins_a_trace(client, collector, header):
    result = client.run("hi", metadata={"traceparent": header} if header else None)
    run, own = collector.wait_for(json.loads(result.text), "run agent", "answer")
    assert (run.parent_span_id, own.parent_span_id) == (b"", run.span_id)


def test_a_caller_that_does_not_sample_gets_no_spans(client, collector, trace_id):
    assert json.loads(client.run("hi", metadata=traced(trace_id, "00")).text) == trace_id
    collector.wait_for(json.loads(client.run("hi").text), "run agent", "answer")
    assert not collector.spans(trace_id)


def test_a_failure_is_marked_without_the_exceptions_text(server, client, collector, trace_id):
    with pytest.raises(errors.RunFailed):
        client.run(f"raise {PRIVATE}", metadata=traced(trace_id))
    run, own = collector.wait_for(trace_id, "run agent", "look up")
    assert run.status.code == own.status.code == run.status.STATUS_CODE_ERROR
    assert attributes(run)["runcontrol.failure"] == attributes(run)["error.type"] == "AGENT_ERROR"
    assert attributes(own.events[0])["exception.type"] == "LookupError"
    assert PRIVATE not in str(collector.requests)
    assert records(server, trace_id=trace_id, message="The agent failed")


def test_a_killed_run_has_its_span_and_a_queued_run_its_own_trace(client, collector, session, trace_id):
    queued_trace = secrets.token_hex(16)
    with client.stream("block", session_id=session, metadata=traced(trace_id)) as blocked:
        next(blocked.text())
        with client.stream(
            "hi", session_id=session, on_busy="enqueue", metadata=traced(queued_trace)
        ) as queued:
            blocked.cancel()
            client.release_queue(session)
            assert json.loads(queued.wait().text) == queued_trace
    assert attributes(collector.wait_for(trace_id, "run agent")[0])["runcontrol.method"] == "killed"


def test_the_spans_of_a_crash_and_of_the_last_run_before_a_shutdown_arrive(serve_agents, collector, trace_id):
    server = serve_agents(AGENT, "--otlp-endpoint", f"{collector.url}/v1/traces")
    with Client(server.address) as client:
        with client.stream("hang", metadata=traced(trace_id), on_disconnect="continue") as stream:
            next(stream.text())
        server.process.kill()
        server.process.wait()
    server.start()
    last = json.loads(Api(server.address).run("last", "hi").text)
    assert server.stop() == 0
    assert attributes(collector.spans(trace_id)["run agent"])["runcontrol.failure"] == "SERVER_LOST"
    assert collector.spans(last).keys() == {"run agent", "answer"}
    assert not records(server, logger="runcontrol.pool")


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_with_tracing_off_the_callers_trace_still_reaches_the_agent(serve_agents, trace_id, off):
    with Collector() as collector:
        server = serve_agents(AGENT, "--otlp-endpoint", collector.url, env=off)
        with Client(server.address) as client:
            assert json.loads(client.run("hi", metadata=traced(trace_id)).text) == trace_id
        server.stop()
    assert records(server, trace_id=trace_id, message="Run ended")
    assert not collector.requests


def test_a_dead_collector_holds_up_neither_runs_nor_the_exit(serve_agents, session):
    server = serve_agents(AGENT, "--otlp-endpoint", f"http://127.0.0.1:{free_port()}")
    assert Api(server.address).run(session, "hi").text
    eventually(lambda: records(server, level="WARNING"))
    assert server.stop() == 0


def test_adks_own_spans_nest_under_the_run_and_hold_no_prompt(serve_agents, collector, trace_id):
    replies = [[["call", "remember", {"key": "pin", "value": PRIVATE}]], [["say", PRIVATE]]]
    with Player() as player:
        kit = f"{ROOT}/tests/conformance/kits/adk.py:agent"
        server = serve_agents(kit, "--otlp-endpoint", collector.url, env=player.env())
        with Client(server.address) as client:
            assert client.run(json.dumps(replies), metadata=traced(trace_id)).text == PRIVATE
            with pytest.raises(errors.RunFailed):
                client.run(json.dumps([[["say", PRIVATE], ["fail"]]]))
    server.stop()
    collector.wait_for(
        trace_id,
        "run agent",
        "invoke_agent agent",
        f"generate_content {MODELS['gemini']}",
        "execute_tool remember",
    )
    by_id = {span.span_id: span for span in collector.all_spans(trace_id)}
    for span in by_id.values():
        while span.name != "run agent":
            span = by_id[span.parent_span_id]
        assert span.parent_span_id.hex() == PARENT
    assert PRIVATE not in f"{collector.requests} {server.log}"
