"""Each issuer's tokens, with the options that docs/authentication.md gives for it."""

import re
import shlex

import pytest

from runcontrol import Client, errors
from runcontrol_server.testing import Server
from tests.auth.support import SCRIPTED, replace
from tests.auth.test_jwt import CHECKS, call, key_set, mint
from tests.harness import ROOT


@pytest.fixture
def documented(tmp_path):
    """Gives a server for the section of that name, and a function that makes a token of its issuer."""

    def serve(heading):
        page = (ROOT / "docs/authentication.md").read_text()
        command = re.search(rf"### {heading}\n.*?runcontrol serve agents (.*?)```", page, re.DOTALL)[1]
        options = shlex.split(command.replace("\\\n", ""))
        options[options.index("--jwks") + 1] = replace(tmp_path / "keys.json", key_set("rsa"))
        issuer = options[options.index("--jwt-issuer") + 1]
        return Server(SCRIPTED, *options), lambda **claims: mint(
            **{"iss": issuer, "tenant": None, "scope": None, **claims}
        )

    return serve


def rights(server, token):
    try:
        return f"writes as {call(server, token).user_id or 'a service'}"
    except errors.PermissionDenied:
        return call(server, token, Client.list_agents) and "reads"
    except errors.Unauthenticated:
        return "refused"


def assert_private(server, owner, other):
    session_id = call(server, owner).session_id
    assert call(server, owner, lambda client: client.get_session(session_id))
    with pytest.raises(errors.NotFound):
        call(server, other, lambda client: client.get_session(session_id))


def test_kubernetes_service_accounts(documented):
    server, token = documented("Kubernetes")

    def of(namespace, name):
        pod = {"namespace": namespace, "serviceaccount": {"name": name, "uid": "1"}}
        subject = f"system:serviceaccount:{namespace}:{name}"
        return token(sub=subject, aud=["runcontrol"], **{"kubernetes.io": pod})

    with server:
        assert rights(server, of("shop", "checkout")) == "writes as a service"
        assert rights(server, of("shop", "dashboard")) == "reads"
        assert rights(server, of("other", "checkout")) == "refused"


def test_google_id_tokens(documented):
    server, token = documented("Google")

    def of(email, verified=True):
        return token(
            sub="1127", azp="1127", aud="https://agents.example.com", email=email, email_verified=verified
        )

    with server:
        assert rights(server, of("checkout@shop.iam.gserviceaccount.com")) == "writes as a service"
        assert rights(server, of("checkout@shop.iam.gserviceaccount.com", False)) == "refused"
        assert rights(server, of("anyone@other.iam.gserviceaccount.com")) == "refused"


def test_auth0_permissions_and_end_users_who_differ_only_in_their_subject(documented):
    server, token = documented("Auth0")

    def of(user, *permissions):
        audiences = ["https://agents.example.com", "https://shop.eu.auth0.com/userinfo"]
        return token(sub=user, aud=audiences, scope="openid", org_id="org_1", permissions=permissions)

    with server:
        assert rights(server, of("auth0|a", "read:agents", "write:agents")) == "writes as auth0|a"
        assert rights(server, of("auth0|a", "read:agents")) == "reads"
        assert rights(server, of("auth0|a")) == "refused"
        assert_private(server, of("auth0|a", "write:agents"), of("auth0|b", "write:agents"))


def test_keycloak_roles(documented):
    server, token = documented("Keycloak")

    def of(realm, **clients):
        access = {name: {"roles": roles} for name, roles in clients.items()}
        return token(
            sub="f1", aud=["runcontrol", "account"], realm_access={"roles": realm}, resource_access=access
        )

    with server:
        assert rights(server, of([], runcontrol=["write"])) == "writes as f1"
        assert rights(server, of(["auditor"])) == "reads"
        assert rights(server, of(["write"], other=["write"])) == "refused"


def test_cognito_access_tokens(documented):
    server, token = documented("Cognito")

    def of(*groups, client_id="1example23456789"):
        claims = {"cognito:groups": groups or None, "scope": "aws.cognito.signin.user.admin"}
        return token(sub="a1", aud=None, client_id=client_id, token_use="access", **claims)

    with server:
        assert rights(server, of("staff", "agents")) == "writes as a1"
        assert rights(server, of()) == "reads"
        assert rights(server, of("agents", client_id="another")) == "refused"


def test_claims_that_are_booleans_or_integers(tmp_path):
    keys = replace(tmp_path / "keys.json", key_set("rsa"))
    rules = "--jwt-writer", "admin=true", "--jwt-reader", "groups=42"
    with Server(SCRIPTED, "--jwks", keys, *CHECKS, *rules) as server:
        assert rights(server, mint(admin=True)) == "writes as svc"
        assert rights(server, mint(admin=False, groups=[7, 42])) == "reads"
        assert rights(server, mint(admin=1, groups=[7])) == "refused"
