"""A real standby is promoted."""

import time
from contextlib import closing, suppress

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.harness import eventually, refused
from tests.relay import Relay
from tests.replicas.conftest import AGENT, talking, worker_of
from tests.robustness.cluster import Database, cannot_act, replicas, serving
from tests.robustness.postgres import Pair
from tests.robustness.trial import damage


@pytest.fixture(scope="module")
def servers():
    with closing(Pair()) as servers:
        yield servers


@pytest.fixture(scope="module")
def database(servers):
    return Database(servers)


def work(path, go):
    """It is in the middle of its words and tools for as long as the file `go` is missing."""
    steps = [
        [["say", "word ", 10, 0.005], ["tool", "pay", number, ["note", path, number]]] for number in range(20)
    ]
    return script(["pid"], *(step for pair in steps for step in pair), ["wait_for", go], ["say", "end"])


@pytest.mark.parametrize("seconds", [2, 6])
def test_every_run_completes_through_a_fail_over(pair, servers, database, tmp_path, seconds):
    servers.add_standby()
    go, leases = tmp_path / "go", database.leases()
    streams = [
        pair[number % 2].api.start(f"{seconds}-{number}", work(str(tmp_path / str(number)), str(go)))
        for number in range(6)
    ]
    for stream in streams:
        stream.until("text_delta")
    with servers.failing_over():
        over = time.monotonic() + seconds
        late = pair[0].api.start(f"{seconds}-late", "hello")
        eventually(lambda: not any(serving(replica.api) for replica in pair))
        if seconds > 4:
            eventually(lambda: all(cannot_act(worker_of(stream)) for stream in streams))
        time.sleep(max(over - time.monotonic(), 0))
    go.touch()
    for number, stream in enumerate(streams):
        assert stream.finish().status == pb.RUN_STATUS_COMPLETED
        assert stream.text == "word " * 200 + "end"
        assert (tmp_path / str(number)).read_text().split() == [str(call) for call in range(20)]
        stored = pair[1 - number % 2].api.watch(stream.session_id, stream.run_id)
        assert (stored.finish(), stored.events) == (stream.events[-1].run_ended, stream.events)
    assert late.finish().status == pb.RUN_STATUS_COMPLETED
    eventually(lambda: all(serving(replica.api) for replica in pair))
    assert database.leases() == leases


def test_an_address_that_leads_to_a_standby_for_a_while_costs_no_run(servers, database, session, tmp_path):
    servers.add_standby()
    primary, go = f"127.0.0.1:{servers.port}", tmp_path / "go"
    with (
        Relay(primary) as relay,
        replicas(1, AGENT, db=servers.url(database.name).replace(primary, relay.address)) as (replica,),
    ):
        stream = talking(replica.api, session, script(["say", "a"], ["wait_for", str(go)], ["say", "b"]))
        relay.lead_to(f"127.0.0.1:{servers.standby.port}")
        relay.cut()
        go.touch()
        eventually(lambda: not serving(replica.api))
        tried = relay.connections
        eventually(lambda: relay.connections > tried + 10)
        assert not serving(replica.api)
        relay.lead_to(primary)
        assert (stream.finish().status, stream.text) == (pb.RUN_STATUS_COMPLETED, "ab")
        eventually(lambda: serving(replica.api))
        replica.server.stop()
    servers.fail_over(0)


def test_a_first_host_that_never_answers_is_passed_over(servers, database, session):
    primary = f"127.0.0.1:{servers.port}"
    with Relay(primary) as silent:
        silent.deaf = True
        url = servers.url(database.name).replace(primary, f"{silent.address},{primary}")
        with replicas(1, AGENT, db=f"{url}?connect_timeout=0") as (replica,):
            assert replica.api.run(session, "hello").text == "echo: hello"
            replica.server.stop()


def test_a_standby_that_lacks_the_last_commits_leaves_no_gap_and_no_wedged_replica(pair, servers, database):
    writer, reader = (replica.api for replica in pair)
    writer.run("idle", "kept"), writer.run("watched", "kept")
    talking(reader, "active")
    other_lease = database.owner("active")
    kept = reader.Cancel(session_id="active").session.last_sequence
    servers.add_standby(synchronous=False)
    servers.standby.stop("fast")
    writer.run("idle", "lost")
    watcher, last = reader.watch("watched"), writer.run("watched", "lost").events[-1]
    watcher.until(lambda event: event == last)
    hanging = talking(writer, "active", script(["pid"], ["say", "lost"], ["hang"]))
    # The other replica has read the turn that will be lost, and is about to store its own after it.
    with database.locked(f"SELECT FROM commits WHERE replica = '{other_lease}' FOR UPDATE"):
        following = reader.start("idle", "after", run_id="after")
        eventually(lambda: database.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
        with servers.failing_over():
            servers.primary.start()
    assert refused(hanging.finish).reason == refused(watcher.finish).reason == "LEDGER_FAILED"
    eventually(lambda: cannot_act(worker_of(hanging)))
    assert "The database has lost commits" in pair[0].server.log
    with suppress(grpc.RpcError):
        following.finish()
    eventually(lambda: serving(writer) and serving(reader))
    assert reader.run("idle", "after", run_id="after").text == "echo: after"
    assert writer.run("idle", "last").text == "echo: last"
    assert [message.text for message in writer.messages("idle")][::2] == ["kept", "after", "last"]
    assert writer.run("active", "anew").events[0].sequence == kept + 1
    assert damage(database.url) == []
