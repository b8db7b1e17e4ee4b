import asyncio
import base64
import os
import signal
import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.edges.webhook.receiver import Receiver
from runcontrol_server.edges.webhook.sender import delay_after
from tests.agents.scripted import script
from tests.auth.support import Authority, replace, startup_error
from tests.endings.support import AGENT, DETACHED, SECRET, Backend, Follower, ended_since, ids
from tests.harness import eventually, free_port, new_id, refused
from tests.ledger.commands import fails
from tests.robustness.cluster import replicas
from tests.telemetry.support import records


@pytest.fixture(scope="module")
def backend():
    with closing(Backend()) as backend:
        yield backend


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    (file := tmp_path_factory.mktemp("webhook") / "secrets").write_text(f"{SECRET}\r\n")
    return file


@pytest.fixture(scope="module")
def metrics():
    return free_port()


@pytest.fixture(scope="module")
def replica(backend, secrets, metrics):
    options = "--webhook", backend.url, "--webhook-secret-file", secrets, "--metrics", metrics
    with replicas(1, AGENT, *options) as (replica,):
        yield replica


@pytest.fixture
def secure(tmp_path):
    authority = Authority(tmp_path)
    with closing(Backend(certificate=authority.issue_server())) as backend:
        yield backend, str(authority.ca)


def receiver(url, secret_file):
    return Receiver(SimpleNamespace(webhook=url, webhook_secret_file=secret_file, trust_network=False))


def sql(replica, statement):
    with closing(sqlite3.connect(replica.server.db, timeout=30)) as connection, connection:
        return connection.execute(statement).fetchall()


def drained(replica):
    return eventually(lambda: not sql(replica, "SELECT * FROM deliveries"))


def run_with(replica, backend, answer, session=None):
    backend.answers[run_id := new_id()] = answer
    replica.api.run(session or new_id(), "hi", run_id=run_id)
    return run_id


def test_a_delivery_is_signed_and_names_the_run_without_quoting_it(replica, backend, session):
    steps = script(["say", "private"], ["output", "private"])
    run = replica.api.run(session, steps, user_id="ada", labels={"job": 'é"7'}).run
    delivery = backend.wait_for(run.run_id)
    assert delivery.headers["content-type"] == "application/json"
    assert Webhook(SECRET).verify(delivery.body, delivery.headers) == {
        "type": "run.completed",
        "timestamp": run.end_time.ToJsonString(),
        "data": {
            "tenant": "", "session_id": session, "run_id": run.run_id, "agent": "agent", "user_id": "ada",
            "status": "completed", "labels": {"job": "é\"7"}, "session_deleted": False,
        },
    }  # fmt: skip
    failed = backend.wait_for(replica.api.run(session, script(["fail"])).run_id)
    assert (failed.type, failed.data["failure_code"]) == ("run.failed", "AGENT_ERROR")
    replica.api.start(session, script(["say", "x"], ["hang"])).until("text_delta")
    stopped = backend.wait_for(replica.api.Cancel(session_id=session, reason="private").run.run_id)
    assert (stopped.type, stopped.data["stop_cause"]) == ("run.cancelled", "requested")
    asks = backend.wait_for(replica.api.run(session, script(["gate", os.devnull])).run_id)
    assert (asks.type, asks.data.keys()) == ("run.input_required", delivery.data.keys())
    assert not any(b"private" in each.body for each in backend.deliveries)


def test_deliveries_that_are_refused_or_hang_hold_up_no_other(replica, backend, metrics, session):
    go = threading.Event()
    hanging = run_with(replica, backend, lambda: (go.wait(), (204, {}))[1])
    moved = run_with(replica, backend, lambda: (307, {"location": "/elsewhere"}), session)
    backend.wait_for(hanging)
    backend.wait_for(replica.api.run(new_id(), "hi").run_id)
    go.set()
    first, second = backend.wait_for(moved), backend.wait_for(moved, 2)
    assert (first.headers["webhook-id"], first.body) == (second.headers["webhook-id"], second.body)
    Webhook(SECRET).verify(second.body, second.headers)
    assert {each.path for each in backend.deliveries} == {"/hook?token=in-the-address"}

    logged = eventually(lambda: records(replica.server, run_id=moved, attempt=2))[0]
    assert (logged["why"], logged["webhook_id"]) == (
        "status 307, and redirects are not followed", first.headers["webhook-id"],
    )  # fmt: skip
    assert "in-the-address" not in replica.server.log and SECRET[6:] not in replica.server.log

    def scrape():
        return httpx.get(f"http://127.0.0.1:{metrics}/metrics", trust_env=False).text

    eventually(lambda: "runcontrol_webhook_backlog 1.0" in scrape())
    assert 'runcontrol_webhook_attempts_total{outcome="failed"} 0.0' not in scrape()
    assert 'runcontrol_webhook_attempts_total{outcome="given_up"} 0.0' in scrape()

    # A delivery whose row is damaged is due at once.
    del backend.answers[moved]
    sql(replica, "UPDATE deliveries SET checksum = 0")
    drained(replica)


def test_a_run_that_a_deletion_stops_is_delivered_without_what_was_erased(replica, backend, session):
    backend.answers[run_id := new_id()] = lambda: (
        204 if backend.of(run_id)[-1].data["session_deleted"] else 500,
        {},
    )
    steps = script(["say", "x"], ["hang"])
    replica.api.start(session, steps, run_id=run_id, user_id="ada", labels={"a": "b"}).until("text_delta")
    replica.api.DeleteSession(session_id=session)
    (delivery,) = eventually(lambda: [each for each in backend.of(run_id) if each.data["session_deleted"]])
    assert Webhook(SECRET).verify(delivery.body, delivery.headers)["data"] == {
        "tenant": "", "session_id": session, "run_id": run_id, "agent": "agent", "user_id": "",
        "status": "cancelled", "labels": {}, "session_deleted": True, "stop_cause": "unspecified",
    }  # fmt: skip
    assert len({each.headers["webhook-id"] for each in backend.of(run_id)}) == 1


def test_a_crash_loses_no_delivery_and_repeats_none_that_was_settled(replica, backend):
    backend.wait_for(settled := replica.api.run(new_id(), "hi").run_id)
    drained(replica)
    go = threading.Event()
    backend.wait_for(cut_off := run_with(replica, backend, lambda: (go.wait(), (204, {}))[1]))
    lost = replica.api.start(new_id(), script(["tool", "pay", 1, ["hang"]]), **DETACHED)
    lost.until("tool_call")
    replica.kill()
    go.set()
    replica.start()
    backend.wait_for(cut_off, 2)
    assert backend.wait_for(lost.run_id).data["failure_code"] == "SERVER_LOST"
    assert len(backend.of(settled)) == 1


def test_secrets_rotate_while_it_runs(replica, backend, secrets):
    new = "whsec_" + base64.b64encode(os.urandom(24)).decode()

    def signed_with(count):
        delivery = backend.wait_for(replica.api.run(new_id(), "hi").run_id)
        return delivery if len(delivery.headers["webhook-signature"].split()) == count else None

    replace(secrets, f"{new}\n{SECRET}\n")
    both = eventually(lambda: signed_with(2))
    assert Webhook(new).verify(both.body, both.headers) == Webhook(SECRET).verify(both.body, both.headers)
    replace(secrets, new)
    last = eventually(lambda: signed_with(1))
    Webhook(new).verify(last.body, last.headers)
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(last.body, last.headers)


def test_a_damaged_ending_is_an_error_that_can_be_stepped_over(replica, backend, session):
    cursor = Follower(replica.api).cursor
    backend.wait_for(run_with(replica, backend, lambda: (500, {}), session))
    sql(replica, "UPDATE endings SET checksum = checksum + 1 WHERE id = (SELECT max(id) FROM endings)")
    after = replica.api.run(new_id(), "hi").run_id
    error = refused(ended_since, replica.api, cursor=cursor)
    assert error.reason == "SESSION_DAMAGED"
    assert ids(ended_since(replica.api, cursor=error.metadata["cursor"]))[0] == after
    assert f"In session '{session}': wrong checksums in the table endings" in fails(
        "verify", "--db", replica.server.db
    )
    eventually(lambda: records(replica.server, message="Webhook delivery given up"))
    drained(replica)


def test_a_delivery_is_given_up_in_the_end_and_agents_never_see_the_secret(tmp_path, secure):
    backend, authority = secure
    (tmp_path / "spy.py").write_text("import os\ndef agent(run): return str(os.environ)")
    env = {"RUNCONTROL_WEBHOOK_SECRET": SECRET, "RUNCONTROL_WEBHOOK": backend.url, "SSL_CERT_FILE": authority}
    with replicas(1, f"{tmp_path}/spy.py:agent", "--keep-endings", "600", env=env) as (replica,):
        said = replica.api.run(new_id(), "hi").text
        assert "RUNCONTROL_WORKERS" in said and "RUNCONTROL_WEBHOOK" not in said
        run_id = run_with(replica, backend, lambda: (429, {"retry-after": "3000"}))
        (logged,) = eventually(lambda: records(replica.server, message="Webhook delivery given up"))
        assert (logged["run_id"], logged["why"], logged["level"]) == (run_id, "status 429", "ERROR")
        drained(replica)
        assert replica.server.stop(signal.SIGTERM) == 0
        assert not records(replica.server, logger="asyncio")


async def test_nothing_is_sent_to_a_stranger_or_in_clear_text_to_another_machine(secure, secrets):
    backend, _ = secure
    untrusted = receiver(backend.url, secrets)
    assert "certificate verify failed" in (await untrusted.post("msg_1", b"{}")).why
    await untrusted.close()
    assert backend.deliveries == []
    # Making a receiver opens no connection.
    with pytest.raises(StartupError, match="needs https://"):
        receiver("http://backend.invalid/", secrets)


@pytest.mark.parametrize("proxy", ["http://ada:p%40ss@127.0.0.1:{}", "127.0.0.1:{}"])
async def test_a_proxy_is_heeded_as_people_name_it(secrets, monkeypatch, proxy):
    requests = []

    async def refuse(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    url = "https://backend.invalid:8443/hook"
    async with await asyncio.start_server(refuse, "127.0.0.1") as server:
        monkeypatch.setenv("https_proxy", proxy.format(server.sockets[0].getsockname()[1]))
        monkeypatch.setenv("no_proxy", "other.invalid")
        proxied = receiver(url, secrets)
        assert (await proxied.post("msg_1", b"{}")).why == "status 407 from the proxy"
        await proxied.close()
    assert requests[0].startswith("CONNECT backend.invalid:8443 ")
    assert (base64.b64encode(b"ada:p@ss").decode() in requests[0]) == ("ada" in proxy)
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1")
    with pytest.raises(StartupError, match="HTTPS_PROXY"):
        receiver(url, secrets)
    # Making a receiver opens no connection.
    monkeypatch.setenv("no_proxy", "other.invalid, backend.invalid:8443")
    await receiver(url, secrets).close()


def test_delays_grow_to_an_hour_and_heed_the_receiver():
    for failures, longest in enumerate([1, 4, 16, 64, 256, 1024, 3600, 3600], 1):
        assert 0.8 * longest <= delay_after(failures, 0) <= longest
    assert (delay_after(1, 90), delay_after(1, float("inf"))) == (90, 3600)
    assert delay_after(10**6, -5) <= 3600


def test_a_webhook_that_cannot_work_stops_the_start(tmp_path, secrets):
    (file := tmp_path / "secret").write_text("hunter2")
    said = startup_error(tmp_path, "--webhook", "http://127.0.0.1:1/", "--webhook-secret-file", file)
    assert "24 to 64 random bytes" in said and "hunter2" not in said
    with pytest.raises(StartupError, match="needs a secret"):
        receiver("http://127.0.0.1:1/", None)
    with pytest.raises(StartupError, match="no valid host and port"):
        receiver("http://127.0.0.1:99999/", secrets)
