"""No cluster runs here, so this plays the kubelet: the manifest's variables, probes and signal."""

import re
import signal

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runcontrol import Client, Tls
from runcontrol_server.commands.serve import serve
from runcontrol_server.worker import wire
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, Authority, token_of, write_callers
from tests.harness import ROOT, eventually

EXAMPLES = ROOT / "examples" / "kubernetes"
POD = next(yaml.safe_load_all((EXAMPLES / "base/runcontrol.yaml").read_text()))["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
ENV = {variable["name"]: variable.get("value") for variable in CONTAINER["env"]}


def test_every_variable_is_an_option():
    files = [ROOT / "Dockerfile", *EXAMPLES.rglob("*.yaml")]
    used = {name for path in files for name in re.findall(r"RUNCONTROL_[A-Z_]+", path.read_text())}
    assert used > ENV.keys()
    assert used <= {parameter.envvar for parameter in serve.params}


def test_the_pod_outlasts_the_drain():
    sleep = float(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    needed = sleep + float(ENV["RUNCONTROL_DRAIN"]) + wire.SHIELD + wire.CLEAN_UP
    assert needed < POD["terminationGracePeriodSeconds"]


def test_the_sidecar_ends_with_the_server_rather_than_after_a_fixed_time():
    patch = yaml.safe_load((EXAMPLES / "istio/sidecar.yaml").read_text())
    annotations = patch["spec"]["template"]["metadata"]["annotations"]
    assert annotations["sidecar.istio.io/nativeSidecar"] == "true"
    assert "terminationDrainDuration" not in str(annotations)


def test_a_draining_pod_is_alive_but_not_ready(serve_agents, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue_server()
    mounted = {
        "tls.crt": cert,
        "tls.key": key,
        "callers.toml": write_callers(tmp_path / "callers.toml", app={}),
    }
    env = {
        name: "0" if value.startswith("0.0.0.0:") else str(mounted.get(value.rpartition("/")[2], value))
        for name, value in ENV.items()
        if value
    }
    server = serve_agents(SCRIPTED, env=env)
    channel = grpc.insecure_channel(re.search(r"Health checks are also at ([\d.:]+)", server.log)[1])

    def passing():
        results = []
        for name in "startupProbe", "livenessProbe", "readinessProbe":
            probe = CONTAINER[name]["grpc"]
            assert ENV["RUNCONTROL_HEALTH"].endswith(f":{probe['port']}")
            asked = health_pb2.HealthCheckRequest(service=probe.get("service"))
            answer = health_pb2_grpc.HealthStub(channel).Check(asked)
            results.append(answer.status == answer.SERVING)
        return results

    with (
        channel,
        Client(server.address, tls=Tls(ca=authority.ca), token=token_of("app")) as client,
        client.stream(script(["wait_for", str(tmp_path / "gate")], ["say", "done"])) as stream,
    ):
        assert passing() == [True, True, True]
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: passing() == [True, True, False])
        (tmp_path / "gate").touch()
        assert stream.wait().text == "done"
    assert server.process.wait() == 0
