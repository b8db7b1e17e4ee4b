import os
import re
import ssl
import subprocess
import sys

import click
import grpc
import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed448, rsa
from grpc_health.v1 import health_pb2, health_pb2_grpc

from runcontrol import Client, Tls, errors
from runcontrol_server.commands.serve import serve
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings
from runcontrol_server.edges.auth.authenticator import Authenticator
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, Authority, replace, startup_error, token_of, write_callers
from tests.harness import eventually, require

SPIFFE_ID = "spiffe://cluster.test/ns/shop/sa/checkout"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


def tls_options(cert, key, client_ca=None):
    return "--tls-cert", cert, "--tls-key", key, *(["--tls-client-ca", client_ca] if client_ca else [])


@pytest.fixture(scope="module")
def mutual(serve_agents, authority):
    options = tls_options(*authority.issue_server(), authority.ca)
    return serve_agents(SCRIPTED, *options, "--http", "0", "--health", "0")


def over_grpc(server, ca, pair=(None, None), token=None):
    """The name that the server knows the caller by."""
    fresh = {"grpc.use_local_subchannel_pool": 1}
    tls = Tls(ca=ca, cert=pair[0], key=pair[1])
    with (
        Client(server.address, tls=tls, token=token, channel_options=fresh) as client,
        client.stream(script(["hang"])) as stream,
    ):
        return stream.cancel().run.stop.requested_by


def over_http(server, ca, pair=None, token=None):
    context = ssl.create_default_context(cafile=ca)
    if pair:
        context.load_cert_chain(*pair)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    url = f"{server.http}/runcontrol.v1.RunControl"
    with httpx.Client(base_url=url, verify=context, headers=headers, trust_env=False, timeout=60) as http:
        answer = http.post("ExecuteRun", json={"start": {"input": {"text": "hi"}}})
        if answer.status_code == 401:
            raise errors.Unauthenticated(answer.text)
        run = answer.json()["run"]
        rewind = http.post("Rewind", json={"sessionId": run["sessionId"], "beforeRunId": run["runId"]})
        return rewind.json()["rewound"].get("requestedBy", "")


either_edge = pytest.mark.parametrize("name_of", [over_grpc, over_http])
NO_CONNECTION = errors.Unavailable, httpx.TransportError


@either_edge
def test_a_certificate_names_its_caller(mutual, authority, name_of):
    uri, dns = x509.UniformResourceIdentifier(SPIFFE_ID), x509.DNSName("checkout.test")
    for others, name in ([dns, uri], SPIFFE_ID), ([dns], "checkout.test"), ([], "common"):
        assert name_of(mutual, authority.ca, authority.issue("common", *others)) == name


@either_edge
def test_mutual_tls_lets_in_only_the_authoritys_clients(mutual, authority, tmp_path, name_of):
    with pytest.raises(NO_CONNECTION):
        name_of(mutual, authority.ca)
    with pytest.raises(NO_CONNECTION):
        name_of(mutual, authority.ca, Authority(tmp_path).issue("stranger"))


def test_clear_text_reaches_only_the_health_address(mutual):
    address = re.search(r"Health checks are also at ([\d.:]+)", mutual.log)[1]
    with grpc.insecure_channel(address) as channel:
        for service in "", "liveness":
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
    for target, code in (address, "UNIMPLEMENTED"), (mutual.address, "UNAVAILABLE"):
        with grpc.insecure_channel(target) as channel, pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/runcontrol.v1.RunControl/ListAgents")(b"")
        assert caught.value.code().name == code
    with pytest.raises(httpx.TransportError):
        httpx.get(mutual.http.replace("https:", "http:"), trust_env=False)


def test_the_commands_use_mutual_tls(mutual, authority):
    cert, key = authority.issue("operator")
    options = "--address", mutual.address, "--ca", authority.ca, "--client-cert", cert, "--client-key", key
    command = [sys.executable, "-m", "runcontrol", "run", "hi", *options]
    assert subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL).strip() == "echo: hi"


def test_with_an_auth_file_a_certificate_must_be_listed_or_bring_a_token(serve_agents, authority, tmp_path):
    callers = write_callers(tmp_path / "callers.toml", checkout={"certificate": SPIFFE_ID}, alice={})
    options = tls_options(*authority.issue_server(), authority.ca)
    server = serve_agents(SCRIPTED, *options, "--auth-file", callers, "--http", "0")
    listed, unlisted = authority.issue("a", x509.UniformResourceIdentifier(SPIFFE_ID)), authority.issue("b")
    for name_of in over_grpc, over_http:
        assert name_of(server, authority.ca, listed) == "checkout"
        for pair in listed, unlisted:
            assert name_of(server, authority.ca, pair, token_of("alice")) == "alice"
        for pair, token in (unlisted, None), (listed, token_of("unknown")), (unlisted, SPIFFE_ID):
            with pytest.raises(errors.Unauthenticated):
                name_of(server, authority.ca, pair, token)


def test_tls_alone_carries_tokens(serve_agents, authority, tmp_path):
    callers = write_callers(tmp_path / "callers.toml", alice={}, checkout={"certificate": "checkout"})
    server = serve_agents(
        SCRIPTED, *tls_options(*authority.issue_server()), "--auth-file", callers, "--http", "0"
    )
    for name_of in over_grpc, over_http:
        assert name_of(server, authority.ca, token=token_of("alice")) == "alice"
        # Nothing vouches for a certificate here.
        with pytest.raises(errors.Unauthenticated):
            name_of(server, authority.ca, Authority(tmp_path).issue("checkout"))


def test_new_files_take_effect_without_a_restart_or_a_lost_run(serve_agents, tmp_path):
    old, new = Authority(tmp_path), Authority(tmp_path)
    files = [tmp_path / name for name in ("tls.crt", "tls.key", "clients.crt")]

    def install(authority):
        for path, source in zip(files, [*authority.issue_server(), authority.ca], strict=True):
            replace(path, source.read_text())

    def connects(name_of, server_ca, client_authority):
        try:
            return name_of(server, server_ca.ca, client_authority.issue("client")) == "client"
        except NO_CONNECTION:
            return False

    install(old)
    server = serve_agents(SCRIPTED, *tls_options(*files), "--http", "0")
    cert, key = old.issue("client")
    release = tmp_path / "release"
    with (
        Client(server.address, tls=Tls(ca=old.ca, cert=cert, key=key)) as client,
        client.stream(script(["wait_for", str(release)], ["say", "done"])) as stream,
    ):
        install(new)
        eventually(lambda: connects(over_grpc, new, new))
        assert connects(over_http, new, new)
        assert not connects(over_grpc, new, old) and not connects(over_http, new, old)
        release.touch()
        assert stream.wait().text == "done"


def authenticator_for(*arguments):
    return Authenticator(
        Settings(**serve.make_context("serve", [SCRIPTED, *map(os.fspath, arguments)]).params)
    )


def test_another_machine_is_served_only_with_both_tls_and_authentication(authority, tmp_path):
    pair, anywhere = authority.issue_server(), Listen("0.0.0.0", 50051)
    tokens = "--auth-file", write_callers(tmp_path / "callers.toml", alice={})
    for options in (
        (*tls_options(*pair), *tokens),
        tls_options(*pair, authority.ca),
        (*tokens, "--trust-network"),
    ):
        authenticator_for(*options).check_address(anywhere)
    for options, cause in (tls_options(*pair), "Anyone who can reach"), (tokens, "in clear text"):
        with pytest.raises(StartupError, match=cause):
            authenticator_for(*options).check_address(anywhere)
    with pytest.raises(StartupError, match="https://"):
        authenticator_for("--jwks", "http://issuer.test/keys", "--jwt-issuer", "a", "--jwt-audience", "b")


def test_unusable_files_are_named(authority, tmp_path):
    (cert, key), (_, other_key) = authority.issue_server(), authority.issue_server()
    for options, cause in (
        (tls_options(cert, other_key), "not the certificate's"),
        (tls_options(key, cert), "not a PEM certificate"),
        (tls_options(cert, key, key), "--tls-client-ca has no"),
        (tls_options(*authority.issue("a", passphrase=b"secret")), "encrypted"),
        (("--tls-cert", cert), "needs both"),
        (tls_options(cert, cert), "--tls-key has no PEM private key"),
        (tls_options(*authority.issue("a", key=ec.generate_private_key(ec.SECP256K1()))), "secp256k1"),
        (tls_options(*authority.issue("a", key=ed448.Ed448PrivateKey.generate())), "Ed448"),
        (tls_options(*authority.issue("a", key=rsa.generate_private_key(65537, 1024))), "too short"),
    ):
        with pytest.raises(StartupError, match=cause):
            authenticator_for(*options)
    assert "needs both" in startup_error(tmp_path, "--tls-client-ca", cert)


def test_an_rsa_pss_key_is_named(tmp_path):
    request = "req -x509 -nodes -subj /CN=a -newkey rsa-pss -keyout a.key -out a.crt"
    subprocess.run([require("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
    assert "gRPC cannot use the certificate's kind of key (RSA-PSS)" in startup_error(
        tmp_path, *tls_options("a.crt", "a.key")
    )


def test_a_certificate_that_clients_will_refuse_is_logged(authority, caplog):
    authenticator_for(
        *tls_options(*authority.issue("a", key=ec.generate_private_key(ec.SECP521R1()), seconds=-1))
    )
    assert "key is secp521r1" in caplog.text and "valid only from" in caplog.text


def test_files_with_a_byte_order_mark_and_crlf_work_on_both_sides(serve_agents, tmp_path):
    authority = Authority(tmp_path)
    ours, theirs = authority.issue_server(), authority.issue("client")
    for path in authority.ca, *ours, *theirs:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    server = serve_agents(SCRIPTED, *tls_options(*ours, authority.ca), "--http", "0")
    for name_of in over_grpc, over_http:
        assert name_of(server, authority.ca, theirs) == "client"


def test_a_client_names_its_own_unusable_files(authority):
    cert, key = authority.issue("client")
    for tls, cause in (
        (Tls(ca=key), "ca is not a certificate"),
        (Tls(cert=key, key=cert), "key is not a private key"),
        (Tls(cert=cert, key=authority.issue("a", passphrase=b"secret")[1]), "encrypted"),
    ):
        with pytest.raises(ValueError, match=cause):
            Client(tls=tls)


def test_a_file_may_be_named_from_the_home_folder(authority, monkeypatch):
    cert, key = authority.issue_server()
    monkeypatch.setenv("HOME", str(cert.parent))
    assert authenticator_for(f"--tls-cert=~/{cert.name}", f"--tls-key=~/{key.name}").tls


def test_a_key_given_in_place_of_its_path_is_not_quoted(authority):
    cert, key = authority.issue_server()
    with pytest.raises(click.BadParameter, match=r"^give the path of a file, not its contents$"):
        authenticator_for(*tls_options(cert, key.read_text()))
