"""TLS and tokens, against a gRPC server that reports what reached it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from runcontrol import Client, Tls, errors
from runcontrol.security import is_loopback
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.client.support import self_signed
from tests.harness import free_port


@contextlib.contextmanager
def mirror(credentials=None):
    def list_agents(request, context):
        headers = dict(context.invocation_metadata())
        if "authorization" not in headers:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no token")
        (peer,) = context.auth_context().get("x509_common_name", [b""])
        return api.ListAgentsResponse(agents=[api.Agent(name=peer, description=headers["authorization"])])

    def start_run(request, context):
        headers = dict(context.invocation_metadata())
        yield api.StartRunResponse(events=[pb.Event(sequence=1, run_ended=pb.Run(labels=headers))])

    server = grpc.server(ThreadPoolExecutor(2))
    handlers = {
        "ListAgents": grpc.unary_unary_rpc_method_handler(
            list_agents, None, lambda message: message.SerializeToString()
        ),
        "StartRun": grpc.unary_stream_rpc_method_handler(
            start_run, None, lambda message: message.SerializeToString()
        ),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("runcontrol.v1.RunControl", handlers)]
    )
    address = "127.0.0.1:0"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@pytest.fixture(scope="module")
def mutual(tmp_path_factory):
    """The address of a server that demands a certificate, and the settings that it accepts."""
    folder = tmp_path_factory.mktemp("certificates")
    (ca, server_key), (cert, key) = self_signed(folder, "server.test"), self_signed(folder, "caller.test")
    credentials = grpc.ssl_server_credentials(
        [(server_key.read_bytes(), ca.read_bytes())], cert.read_bytes(), True
    )
    with mirror(credentials) as address:
        yield address, {"ca": ca, "cert": cert, "key": key, "server_name": "server.test"}


def test_mutual_tls_carries_the_certificate_and_the_current_token(connect, mutual):
    address, settings = mutual
    client = connect(address, tls=Tls(**settings), token=iter(["one", "two"]).__next__)
    seen = [(agent.name, agent.description) for _ in range(2) for agent in client.list_agents()]
    assert seen == [("caller.test", "Bearer one"), ("caller.test", "Bearer two")]
    with pytest.raises(errors.Unauthenticated):
        connect(address, tls=Tls(**settings)).list_agents()


@pytest.mark.parametrize("change", [{"ca": None}, {"server_name": "other.test"}, {"cert": None, "key": None}])
def test_either_side_refuses_a_peer_that_it_cannot_verify(connect, mutual, change):
    address, settings = mutual
    with pytest.raises(errors.Unavailable):
        connect(address, tls=Tls(**settings | change), token="t").list_agents()


def test_the_command_takes_tls_and_its_token_from_the_environment(cli, mutual):
    address, settings = mutual
    done = cli(
        "agents",
        RUNCONTROL_ADDRESS=address,
        RUNCONTROL_TOKEN="secret\n",
        RUNCONTROL_CA=str(settings["ca"]),
        RUNCONTROL_CLIENT_CERT=str(settings["cert"]),
        RUNCONTROL_CLIENT_KEY=str(settings["key"]),
        RUNCONTROL_SERVER_NAME="server.test",
    )
    assert done.stdout.splitlines()[1].split() == ["caller.test", "no", "no", "Bearer", "secret"]


def test_a_stream_carries_the_token_and_both_kinds_of_metadata(connect):
    with mirror() as address:
        client = connect(address, token="t", metadata={"X-Team": "a"})
        headers = client.run("hi", metadata={"traceparent": "b"}).run.labels
    assert (headers["authorization"], headers["x-team"], headers["traceparent"]) == ("Bearer t", "a", "b")


@pytest.mark.parametrize("metadata", [{"x user": "a"}, {"x-user": "José"}, {"x-key": "hunter2\n"}])
def test_a_header_that_cannot_be_sent_is_not_taken_for_an_absent_server(client, metadata):
    with pytest.raises(ValueError, match="header") as caught:
        client.run("hi", agent="echo", metadata=metadata)
    assert "hunter2" not in str(caught.value)


def test_a_token_for_loopback_never_goes_through_a_proxy(cli):
    with mirror() as address:
        proxy = f"http://127.0.0.1:{free_port()}"
        cli("agents", "--address", address, "--token", "t", grpc_proxy=proxy, no_grpc_proxy="", no_proxy="")


def test_a_token_does_not_go_to_another_machine_in_clear_text_unless_allowed():
    # A client connects on first use, so nothing here is sent.
    with pytest.raises(ValueError, match="clear text"):
        Client("server.invalid:50051", token="t")
    Client("server.invalid:50051", token="t", allow_plaintext_token=True).close()
    Client("server.invalid:50051", token="t", tls=True).close()


def test_only_addresses_certain_to_be_local_count_as_loopback():
    local = ["localhost:1", "127.0.0.1:1", "127.8.0.1", "[::1]:1", "dns:///localhost:1", "unix:/tmp/s"]
    other = [
        "localhost.invalid:1",
        "127.0.0.1.invalid:1",
        "0.0.0.0:1",
        "192.0.2.1:1",
        "dns://192.0.2.1/localhost:1",
        "ipv4:127.0.0.1:1,192.0.2.1:1",
        "localhost:1@server.invalid",
    ]
    assert list(filter(is_loopback, local + other)) == local


def test_a_malformed_token_is_refused_without_being_quoted():
    with pytest.raises(ValueError, match="token") as caught:
        Client(token="hunter2\r\nx: y")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("address", ["", "50051", ":50051", "http://localhost:1", "grpc://localhost:1"])
def test_a_bare_port_or_a_url_is_not_taken_for_a_host(address):
    with pytest.raises(ValueError, match="host:port"):
        Client(address)
