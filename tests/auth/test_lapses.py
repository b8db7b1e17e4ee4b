"""Calls that outlast their credential, and sign-ins that keep failing."""

import json
import ssl
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest

from runcontrol import Client, Tls, errors
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.testing import Server
from tests.agents.scripted import script
from tests.auth.support import SCRIPTED, Authority, replace, token_of, write_callers
from tests.auth.test_jwt import CHECKS, SERVICES, key_set, mint
from tests.auth.test_tls import tls_options
from tests.core.floods import PREFIX, Callers, agui, execute, frame, start
from tests.harness import eventually, new_id

HANG = script(["emit", "hanging"], ["hang"])
TENANT = {"tenant": "acme"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lapses")
    callers = write_callers(
        folder / "callers.toml", alice=TENANT, removed=TENANT, moved=TENANT, demoted=TENANT
    )
    return callers, replace(folder / "keys.json", key_set("rsa", "ec"))


@pytest.fixture(scope="module")
def server(serve_agents, files):
    options = "--auth-file", files[0], "--jwks", files[1], *CHECKS, *SERVICES
    return serve_agents(SCRIPTED, *options, "--http", "0", "--isolation", "shared")


def open_calls(callers, token, blob, stack):
    """Every kind of lasting call. Gives the sessions with a run, and functions that give each call's end."""
    headers, sessions, ends = {"authorization": f"Bearer {token}"}, [], []

    def session():
        sessions.append(new_id())
        return sessions[-1]

    def over_grpc(method, request):
        call = callers.stream(method, request, headers)
        call.initial_metadata()

        def end():
            with pytest.raises(grpc.RpcError) as caught:
                list(call)
            return caught.value.code().name

        ends.append(end)

    def over_http(*request, code):
        connection = callers.post(*request, headers)
        stack.callback(connection.close)
        ends.append(lambda: code(connection.getresponse().read()).upper())

    def last_frame(data):
        return json.loads(data[data.rindex(b'{"error"') :])["error"]["code"]

    def last_event(data):
        return json.loads(data.rpartition(b"data: ")[2])["code"]

    for method, request in ("Watch", api.WatchRequest(session_id=blob.session_id)), ("ReadBlob", blob):
        over_grpc(method, request)
        over_http(method, frame(request), "connect+proto", code=last_frame)
    over_grpc("StartRun", start(text=HANG, session_id=session()))
    over_http("StartRun", frame(start(text=HANG, session_id=session())), "connect+proto", code=last_frame)
    future = callers.call("ExecuteRun", execute(text=HANG, session_id=session()), headers)
    ends.append(lambda: future.code().name)
    body = execute(text=HANG, session_id=session())
    over_http("ExecuteRun", body, "proto", code=lambda data: json.loads(data)["code"])
    body = agui(session(), {"id": "m", "role": "user", "content": HANG})
    over_http("/agui/agent", body, "json", code=last_event)
    return sessions, ends


def test_every_lasting_call_ends_with_its_credential_and_its_run_is_disconnected(server, files):
    callers = Callers(server)
    blob = callers.blob(12)
    with Client(server.address, token=token_of("alice")) as client, ExitStack() as stack:

        def runs():
            return [run for run in client.list_runs() if run.session_id in sessions]

        kept = stack.enter_context(client.stream(HANG))
        # Of the 30 s that clocks may differ by, a few are left.
        tokens = mint(exp=time.time() - 26), mint("ec"), *map(token_of, ("removed", "moved", "demoted"))
        opened = [open_calls(callers, token, blob, stack) for token in tokens]
        sessions = [session for sessions, _ in opened for session in sessions]
        eventually(lambda: len(runs()) == len(sessions))
        write_callers(
            files[0], alice=TENANT, moved={"tenant": "other"}, demoted={**TENANT, "read_only": True}
        )
        replace(files[1], key_set("rsa"))

        # Nothing is read until the runs have ended, so the blobs are still on their way.
        eventually(lambda: all(run.HasField("end_time") for run in runs()))
        assert {run.stop.cause for run in runs()} == {pb.STOP_CAUSE_DISCONNECTED}
        assert Counter(end() for _, ends in opened for end in ends) == {"UNAUTHENTICATED": 9 * len(tokens)}
        assert kept.cancel().stopped
    assert "failed" not in server.log and "ASGI" not in server.log


def test_a_certificate_that_expires_ends_its_streams_and_starts_no_more(tmp_path):
    authority = Authority(tmp_path)
    with Server(SCRIPTED, *tls_options(*authority.issue_server(), authority.ca), "--http", "0") as server:
        cert, key = authority.issue("client", seconds=3)
        context = ssl.create_default_context(cafile=authority.ca)
        context.load_cert_chain(cert, key)
        body = agui(new_id(), {"id": "m", "role": "user", "content": HANG})
        with (
            Client(server.address, tls=Tls(ca=authority.ca, cert=cert, key=key)) as client,
            httpx.Client(verify=context, trust_env=False, timeout=60) as http,
        ):
            watch = client.watch(client.run("hi").run.session_id)
            next(watch)
            events = http.post(
                f"{server.http}/agui/agent", content=body, headers={"content-type": "application/json"}
            )
            assert "certificate has expired" in events.text
            for call in lambda: list(watch), client.list_agents:
                with pytest.raises(errors.Unauthenticated, match="certificate has expired"):
                    call()


def test_failed_sign_ins_are_limited_and_good_ones_from_the_same_address_are_not(server):
    callers, wrong = Callers(server), {"authorization": f"Bearer {token_of('guess')}"}
    codes = callers.grpc_flood(limits.FAILED_SIGN_INS + 100, "ListAgents", b"", wrong)
    assert codes.keys() == {"UNAUTHENTICATED", "RESOURCE_EXHAUSTED"}
    assert "Too many sign-ins from 127.0.0.1" in server.log
    with ThreadPoolExecutor(1) as threads:
        guesses = threads.submit(callers.http_flood, 50, f"{PREFIX}/ListAgents", b"", "proto", wrong)
        # This token has never been seen, and an expired one is no guess.
        for token, status in (token_of("alice"), 200), (mint(sub="new"), 200), (mint(exp=1), 401):
            assert callers.status("ListAgents", b"", headers={"authorization": f"Bearer {token}"}) == status
        assert guesses.result()[429]
