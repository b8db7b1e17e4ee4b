"""Blobs, records and histories travel in parts, so the server never holds a whole one."""

import json
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import ROOT, Api, refused
from tests.ledger.commands import succeeds

BULKY = f"{ROOT}/tests/ledger/bulky.py:agent"
MIB = 2**20


@pytest.fixture(scope="module")
def server(new_ledger):
    with Server(BULKY, db=new_ledger()) as server:
        yield server


def peak(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def read_elsewhere(api, session, text):
    """The answer of a turn in a fork, whose history no worker has in memory."""
    return json.loads(api.run(api.ForkSession(session_id=session).session.session_id, text).text)


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_of_an_active_run_give_each_message_once(server, session, newest_first):
    api = Api(server.address)
    api.run(session, "say 1")
    api.start(session, "interleave").until("custom")
    during = api.messages(session, page_size=2, newest_first=newest_first)
    api.Cancel(session_id=session)
    after = api.messages(session, newest_first=newest_first)
    assert [message.text for message in during] == [message.text for message in after] and len(after) == 11


@pytest.mark.parametrize("kind", ["blob", "record"])
def test_what_a_crash_cuts_in_half_is_ignored(server, session, kind):
    api = Api(server.address)
    crashed = api.run(session, f"half {kind}")
    assert crashed.run.failure.code == "WORKER_LOST"
    assert refused(api.blob, session, "0" * 32).reason == "BLOB_NOT_FOUND"
    api.run(session, "record 1")
    assert read_elsewhere(api, session, "sizes") == {"records": [MIB], "said": 0, "blob": None}
    succeeds("verify", "--db", server.db)


def test_records_that_threads_send_at_once_come_back_whole(server, session):
    api = Api(server.address)
    api.run(session, "threads")
    assert sorted(read_elsewhere(api, session, "digits")) == [[digit, 5 * MIB] for digit in "012"]


def test_a_history_of_more_runs_than_one_page_comes_back_whole(server, session):
    api = Api(server.address)
    for _ in range(260):
        api.run(session, "record 0")
    assert read_elsewhere(api, session, "sizes")["records"] == [0] * 260


def test_the_servers_memory_follows_no_blob_record_or_history(server, session):
    api = Api(server.address)
    api.start(session, "say 40 hang", on_disconnect="ON_DISCONNECT_CONTINUE").until("custom")
    server.stop(signal.SIGKILL)
    server.address = "127.0.0.1:0"
    server.start()
    api = Api(server.address)
    for text in "blob 40", "record 40":
        assert api.run(session, text).run.status == pb.RUN_STATUS_COMPLETED
    sizes = read_elsewhere(api, session, "sizes")
    assert sizes == {"records": [40 * MIB], "said": 40 * MIB, "blob": 40 * MIB}
    # A server that has done nothing takes 60 MiB, and SQLite's cache 16. One whole copy would take 40 more.
    assert peak(server) < 125 * MIB
