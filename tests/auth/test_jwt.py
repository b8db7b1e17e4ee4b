import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from runcontrol import Client, errors
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.edges.auth.jwks import KeyFile
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, replace, startup_error, token_of, write_callers
from tests.harness import eventually, free_port

ISSUER, AUDIENCE = "https://issuer.test/", "runcontrol"
CHECKS = "--jwt-issuer", ISSUER, "--jwt-audience", AUDIENCE
SERVICES = "--jwt-user-claim", "none"
KEYS = {
    "rsa": ("RS256", rsa.generate_private_key(65537, 2048)),
    "ec": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "ed": ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    "next": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "shared": ("HS256", b"s" * 32),
}


def key_set(*names):
    def public(name):
        algorithm, key = KEYS[name]
        jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(key if name == "shared" else key.public_key(), True)
        return {**jwk, "kid": name}

    return json.dumps({"keys": [public(name) for name in names]})


def mint(key="rsa", kid=None, **claims):
    """A claim of None is left out."""
    usual = {
        "iss": ISSUER,
        "aud": AUDIENCE,
        "sub": "svc",
        "tenant": "acme",
        "scope": "openid runcontrol:write",
    }
    claims = {**usual, "exp": time.time() + 600, **claims}
    algorithm, secret = KEYS.get(key, ("none", None))
    headers = {} if kid == "" else {"kid": kid or key}
    return jwt.encode(
        {name: value for name, value in claims.items() if value is not None}, secret, algorithm, headers
    )


class Issuer(ThreadingHTTPServer):
    def __init__(self, *keys):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/keys"
        self.body, self.fetches = key_set(*keys), 0
        self.asked, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.fetches += 1
            self.server.asked.set()
            self.server.may_answer.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.body.encode())


@pytest.fixture(scope="module")
def server(serve_agents, tmp_path_factory):
    callers = write_callers(tmp_path_factory.mktemp("auth") / "callers.toml", listed={"tenant": "acme"})
    with Issuer("rsa", "ec", "ed", "shared") as issuer:
        yield serve_agents(
            SCRIPTED, "--jwks", issuer.url, *CHECKS, *SERVICES, "--auth-file", callers, "--http", "0"
        )


def call(server, token, action=lambda client: client.run("hi").run):
    with Client(server.address, token=token) as client:
        return action(client)


@pytest.mark.parametrize(("key", "kid"), [("rsa", None), ("ec", None), ("ed", None), ("ec", "")])
def test_a_services_jwt_gives_a_name_a_tenant_and_a_user(server, key, kid):
    def stop_own_run(client):
        with client.stream(script(["hang"])) as stream:
            return stream.cancel().run

    run = call(server, mint(key, kid, aud=["other", AUDIENCE], user_id="alice"), stop_own_run)
    assert (run.stop.requested_by, run.user_id) == ("svc", "alice")
    assert (
        call(server, token_of("listed"), lambda client: client.get_session(run.session_id)).user_id == "alice"
    )
    for other in mint(tenant="other"), mint(user_id="bob"):
        with pytest.raises(errors.NotFound):
            call(server, other, lambda client: client.get_session(run.session_id))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"exp": 1}, "expired"),
        ({"exp": None}, '"exp"'),
        ({"nbf": 2**33}, "not yet valid"),
        ({"iss": ISSUER[:-1]}, "issuer"),
        ({"iss": None}, '"iss"'),
        ({"aud": "other"}, '"aud"'),
        ({"aud": "other", "client_id": AUDIENCE}, '"aud"'),
        ({"aud": None, "client_id": "other"}, '"aud"'),
        ({"aud": None}, '"aud"'),
        ({"sub": None}, '"sub"'),
        ({"sub": "a\nb"}, "'sub'"),
        ({"tenant": None}, "'tenant'"),
        ({"tenant": ""}, "'tenant'"),
        ({"tenant": ["acme"]}, "'tenant'"),
        ({"user_id": ""}, "'user_id'"),
        ({"user_id": "\ud800"}, "'user_id'"),
        ({"key": "next", "kid": "ec"}, "keys has signed"),
        ({"key": "next"}, "keys has signed"),
        ({"key": "unsigned", "kid": "rsa"}, "keys has signed"),
        ({"key": "shared", "kid": ""}, "keys has signed"),
        ({"key": "shared", "kid": "rsa"}, "keys has signed"),
    ],
    ids=ascii,
)
def test_a_jwt_with_anything_wrong_is_refused(server, changes, cause):
    with pytest.raises(errors.Unauthenticated, match=cause):
        call(server, mint(**changes))


def test_a_jwt_that_was_let_in_still_expires(server):
    def is_refused():
        try:
            return not call(server, token, Client.list_agents)
        except errors.Unauthenticated as error:
            return "expired" in str(error)

    # Of the 30 s that clocks may differ by, a second or two are left.
    token = mint(exp=time.time() - 28)
    eventually(is_refused)


def test_http_takes_the_same_jwts_and_refuses_malformed_ones(server):
    deep = jwt.utils.base64url_encode(b"[" * 9000)
    tokens = mint().encode(), b"..", b"a.b.c", b"\xff.\xfe.\xfd", deep + b".e30.", b"a." * 10_000
    with httpx.Client(base_url=f"{server.http}/runcontrol.v1.RunControl", trust_env=False) as http:
        answers = [
            http.post("ListAgents", json={}, headers={"authorization": b"Bearer " + token})
            for token in tokens
        ]
    assert [answer.status_code for answer in answers] == [200, 401, 401, 401, 401, 401]


def test_a_long_jwt_works_every_time(server):
    token = mint(groups=["g" * 40] * 250)
    assert all(call(server, token, Client.list_agents) for _ in range(20))


def test_a_jwt_is_read_only_without_the_write_scope(server):
    for scope in None, "openid", "runcontrol:writer":
        assert call(server, mint(scope=scope), Client.list_agents)
        with pytest.raises(errors.PermissionDenied):
            call(server, mint(scope=scope))
    for claim in "scp", "roles":
        assert call(server, mint(scope=None, **{claim: ["runcontrol:write"]})).run_id


def test_a_new_key_is_fetched_once_while_other_calls_go_on(serve_agents):
    with Issuer("ec") as issuer, ThreadPoolExecutor(20) as threads:
        server = serve_agents(SCRIPTED, "--jwks", issuer.url, *CHECKS)
        issuer.body = key_set("next")
        issuer.may_answer.clear()
        issuer.asked.clear()
        waiting = [threads.submit(call, server, mint("next")) for _ in range(3)]
        assert issuer.asked.wait(30)
        old = mint("ec")
        assert call(server, old).run_id
        issuer.may_answer.set()
        assert all(future.result().run_id for future in waiting)
        with pytest.raises(errors.Unauthenticated, match="withdrawn"):
            call(server, old)
        assert issuer.fetches == 2

        # A stranger's unknown keys neither flood the issuer nor shut out the holder of a new one.
        issuer.body = key_set("next", "ed")
        strangers = [threads.submit(call, server, mint("ec", f"unknown-{n}")) for n in range(20)]
        assert call(server, mint("ed")).run_id
        assert all(isinstance(future.exception(), errors.Unauthenticated) for future in strangers)
        assert issuer.fetches == 3


def test_the_last_keys_hold_while_the_issuer_is_broken(serve_agents):
    with Issuer("ec") as issuer:
        server = serve_agents(SCRIPTED, "--jwks", issuer.url, *CHECKS)
        issuer.body = "<html>"
        with pytest.raises(errors.Unauthenticated):
            call(server, mint("next"))
    assert call(server, mint("ec")).run_id
    assert "the answer is not JSON" in server.log


def test_claims_can_be_named_and_a_files_last_key_can_be_withdrawn(serve_agents, tmp_path):
    claims = "--jwt-tenant-claim", "none", "--jwt-user-claim", "email", "--jwt-write-scope", "chat"
    keys = replace(tmp_path / "keys.json", key_set("rsa"))
    server = serve_agents(SCRIPTED, "--jwks", keys, *CHECKS, *claims)
    assert call(server, mint(tenant=None, email="a@example.com", scope="chat")).user_id == "a@example.com"
    with pytest.raises(errors.Unauthenticated, match="'email'"):
        call(server, mint(scope="chat"))
    with pytest.raises(errors.Unauthenticated, match="'email'"):
        call(server, mint(email="a@example.com", email_verified=False))
    with Client(server.address, token=mint(email="a@example.com", scope="chat")) as client:
        watch = client.watch(client.run("hi").run.session_id)
        next(watch)
        replace(keys, key_set())
        with pytest.raises(errors.Unauthenticated, match="withdrawn"):
            list(watch)


def test_a_server_does_not_start_with_jwts_half_set_up(tmp_path):
    keys = replace(tmp_path / "keys.json", key_set("shared"))
    assert "need all of" in startup_error(tmp_path, "--jwks", keys, "--jwt-issuer", ISSUER)
    assert "no public key" in startup_error(tmp_path, "--jwks", keys, *CHECKS)
    assert "replaces" in startup_error(
        tmp_path, "--jwks", keys, *CHECKS, "--jwt-writer=a=b", "--jwt-write-scope=c"
    )
    for text, cause in (
        ("-----BEGIN", "not JSON"),
        ('{"jwks_uri": "https://issuer.test/keys"}', "its jwks_uri"),
    ):
        with pytest.raises(StartupError, match=cause):
            KeyFile(replace(keys, text))
    assert "refused" in startup_error(tmp_path, "--jwks", f"http://127.0.0.1:{free_port()}", *CHECKS)
