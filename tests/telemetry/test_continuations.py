"""What the log, the spans and the metrics say of a run that went on."""

import httpx

from runcontrol import Client
from tests.client import agents
from tests.client.support import Gate
from tests.telemetry.support import Collector, attributes, records

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_a_run_that_went_on_is_one_run_with_a_continuation(serve_agents, tmp_path):
    gate, traced = Gate(tmp_path / "gate"), {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    with Collector() as collector:
        server = serve_agents(
            f"{agents.__file__}:builder", "--metrics", "0", "--otlp-endpoint", collector.url
        )
        with (
            Client(server.address, metadata=traced) as client,
            client.stream(gate.text, on_crash="continue", settings={"read_only": True}) as stream,
        ):
            gate.kill_builder()
            gate.open()
            stream.wait()
        run, continued = collector.wait_for(TRACE_ID, "run builder", "continued")
    assert continued.parent_span_id == run.span_id and attributes(run)["runcontrol.continuations"] == 1
    assert attributes(continued)["runcontrol.cause"] == "worker_lost"

    first, last = records(server, logger="runcontrol.runs", run_id=stream.run_id, trace_id=TRACE_ID)
    assert (first["message"], first["cause"]) == ("Run continued", "worker_lost")
    assert (last["message"], last["status"], last["continuations"]) == ("Run ended", "completed", 1)

    metrics = httpx.get(records(server)[0]["message"].removeprefix("Metrics are at "), trust_env=False).text
    for cause, number in ("worker_lost", 1), ("handed_over", 0), ("server_lost", 0):
        assert f'runcontrol_continuations_total{{agent="builder",cause="{cause}"}} {number}.0' in metrics
