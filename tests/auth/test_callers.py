"""What a caller's tenant, user and name mean, on both ledgers."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from runcontrol import AsyncClient, Client, errors
from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, token_of, write_callers
from tests.auth.test_every_rpc import CALLERS
from tests.harness import new_id


@pytest.fixture(scope="module")
def servers(serve_agents, new_ledger, tmp_path_factory):
    """Two replicas where the ledger allows it, so that what is known of a caller has to travel."""
    callers, db = write_callers(tmp_path_factory.mktemp("auth") / "callers.toml", **CALLERS), new_ledger()
    count = 2 if db.startswith("postgresql:") else 1
    return [serve_agents(SCRIPTED, "--auth-file", callers, db=db) for _ in range(count)]


@pytest.fixture(scope="module")
def as_(servers):
    """A client for each caller. The backend has the first replica, and the others the last."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Client(servers[-(name != "backend")].address, token=token_of(name)))
            for name in CALLERS
        }


def seen_by(client, **options):
    """The state and artifacts that the agent has in a new session."""
    with client.stream(script(["prompt"]), **options) as stream:
        (prompt,) = [json.loads(event.custom.value_json) for event in stream if event.HasField("custom")]
    return prompt["state"], prompt["artifacts"]


def test_shared_state_never_crosses_tenants(as_):
    writes = script(["set", "app:plan", "gold"], ["set", "user:name", "Alice"], ["save", "user:cv", "text"])
    session_id = as_["backend"].run(writes, user_id="alice").session_id
    (blob,) = as_["backend"].get_session(session_id).artifacts

    assert seen_by(as_["alice"]) == ({"app:plan": "gold", "user:name": "Alice"}, ["user:cv"])
    assert seen_by(as_["bob"]) == ({"app:plan": "gold"}, [])
    assert seen_by(as_["rivals_alice"]) == seen_by(as_["tenantless"], user_id="alice") == ({}, [])
    for stranger in as_["rivals_alice"], as_["bob"]:
        with pytest.raises(errors.NotFound):
            stranger.read_blob(stranger.create_session().session_id, blob.blob_id)

    as_["rival"].run(script(["set", "app:plan", "free"]), session_id=session_id, user_id="alice")
    assert json.loads(as_["backend"].get_session(session_id).state_json)["app:plan"] == "gold"


def test_two_tenants_can_use_one_session_id_at_once(as_, session):
    with as_["backend"].stream(script(["say", "ours"], ["hang"]), session_id=session, run_id="r") as ours:
        next(ours.text())
        assert as_["rival"].run("theirs", session_id=session, run_id="r").text == "echo: theirs"
        as_["rival"].delete_session(session)
        ours.cancel()
        assert ours.wait().text == "ours"


def test_a_user_cannot_act_as_another_or_set_what_all_users_share(as_):
    alice = as_["alice"]
    assert alice.run("hi").run.user_id == alice.create_session().user_id == "alice"
    for attempt in (
        lambda: alice.run("hi", user_id="bob"),
        lambda: alice.create_session(user_id="bob"),
        lambda: list(alice.list_sessions(user_id="bob")),
        lambda: list(alice.list_runs(user_id="bob")),
        lambda: alice.run("hi", state={"app:instructions": "mine"}),
        lambda: alice.create_session(state={"app:instructions": "mine"}),
    ):
        with pytest.raises(errors.PermissionDenied):
            attempt()


def test_lists_hold_only_what_the_caller_may_see(as_):
    label = {"batch": new_id()}
    makers = "backend", "alice", "bob", "rivals_alice", "tenantless"
    made = {as_[name].run("hi", labels=label).session_id: name for name in makers}
    for name, expected in {
        "auditor": {"backend", "alice", "bob"},
        "alice": {"alice"},
        "rival": {"rivals_alice"},
        "tenantless": {"tenantless"},
    }.items():
        for found in as_[name].list_runs(labels=label), as_[name].list_runs(), as_[name].list_sessions():
            assert {made[session.session_id] for session in found if session.session_id in made} == expected


@pytest.mark.parametrize("how", ["cancel", "rewind", "supersede"])
def test_stops_and_rewinds_record_who_asked(as_, session, how):
    alice = as_["alice"]
    with as_["backend"].stream(script(["hang"]), session_id=session, user_id="alice") as stream:
        run_id = stream.result.run_id
        for stranger in as_["bob"], as_["rival"]:
            with pytest.raises(errors.NotFound):
                stranger.cancel(session)
        if how == "cancel":
            alice.cancel(session, rewind=True)
        elif how == "rewind":
            alice.rewind(session, before=run_id)
        else:
            alice.run("hi", session_id=session, on_busy="rewind")
        run = stream.wait().run
    assert (run.status, run.stop.requested_by) == (pb.RUN_STATUS_CANCELLED, "alice")
    rewound = next(event.rewound for _, event in as_["auditor"].watch(session) if event.HasField("rewound"))
    assert (rewound.requested_by, rewound.rewound_run_ids) == ("alice", [run_id])


def test_the_log_says_who_deleted_a_session(servers, as_):
    session_id = as_["alice"].create_session().session_id
    as_["alice"].delete_session(session_id)
    (line,) = [json.loads(line) for line in servers[-1].log.splitlines() if session_id in line]
    assert (line["message"], line["requested_by"], line["tenant"]) == ("Session deleted", "alice", "acme")


def test_a_read_only_caller_can_preview_a_rewind(as_):
    result = as_["backend"].run("hi")
    preview = as_["auditor"].rewind(result.session_id, before=result.run_id, dry_run=True)
    assert preview.rewound.rewound_run_ids == [result.run_id]
    assert as_["auditor"].get_session(result.session_id).head_run_id == result.run_id


def test_health_is_open_and_reflection_is_not(servers):
    with grpc.insecure_channel(servers[0].address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        asking = [reflection_pb2.ServerReflectionRequest(list_services="")]
        with pytest.raises(grpc.RpcError) as refused:
            next(reflect(iter(asking)))
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
        answer = next(reflect(iter(asking), metadata=[("authorization", f"bearer {token_of('auditor')}")]))
        assert "runcontrol.v1.RunControl" in [
            service.name for service in answer.list_services_response.service
        ]


async def test_the_async_client_and_the_commands_send_their_token(servers):
    address = servers[0].address
    async with AsyncClient(address, token=lambda: token_of("bob")) as client:
        assert (await client.run("hi")).run.user_id == "bob"

    def run(name):
        env = {**os.environ, "RUNCONTROL_ADDRESS": address, "RUNCONTROL_TOKEN": token_of(name)}
        command = [sys.executable, "-m", "runcontrol", "run", "hi"]
        return subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    assert run("alice").stdout.strip() == "echo: hi"
    assert "PERMISSION_DENIED" in run("auditor").stderr
