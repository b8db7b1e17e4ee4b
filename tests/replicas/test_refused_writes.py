"""The ledger refuses writes for a while, just as a tool returns."""

import time

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.harness import YES, answer, eventually, refused
from tests.replicas.conftest import AGENT
from tests.robustness.cluster import replicas, serving


@pytest.fixture(scope="module")
def sqlite():
    with replicas(1, AGENT) as (replica,):
        yield replica.api, replica


@pytest.fixture(scope="module")
def postgresql(database):
    with replicas(1, AGENT, db=database.url) as (replica,):
        yield replica.api, database


@pytest.mark.parametrize(
    ("back_end", "fault", "seconds"),
    [
        ("sqlite", "full_disk", 0.3),
        ("sqlite", "full_disk", 3),
        ("sqlite", "locked", 3),
        ("postgresql", "io_error", 0.3),
        ("postgresql", "full_disk", 3),
        ("postgresql", "read_only", 0.3),
        ("postgresql", "locked", 3),
    ],
)
def test_a_tools_result_is_stored_when_it_can_be(request, session, tmp_path, back_end, fault, seconds):
    api, ledger = request.getfixturevalue(back_end)
    go, returned = tmp_path / "go", tmp_path / "returned"
    pay = ["tool", "pay", "paid", ["wait_for", str(go)]]
    asked = api.run(session, script(["gate", str(tmp_path / "notes"), pay, ["note", str(returned)]]))
    stream = api.start(session, resume=[answer(asked.run.interrupts[0], YES)])
    stream.until(lambda event: event.tool_call.name == "pay")
    with getattr(ledger, fault)():
        over = time.monotonic() + seconds
        go.touch()
        eventually(lambda: not serving(api))
        while time.monotonic() < over:
            assert not serving(api)
            time.sleep(0.1)
    assert stream.finish().status == pb.RUN_STATUS_COMPLETED
    assert [result.outcome for result in stream.of("tool_result")] == [pb.TOOL_OUTCOME_SUCCEEDED] * 2
    assert returned.read_text() == "done\n"
    eventually(lambda: serving(api))


@pytest.mark.parametrize("back_end", ["sqlite", "postgresql"])
def test_health_follows_the_disk_of_a_server_that_has_no_calls(request, back_end):
    api, ledger = request.getfixturevalue(back_end)
    with ledger.full_disk():
        eventually(lambda: not serving(api))
    eventually(lambda: serving(api))


def test_health_stays_off_while_a_full_disk_takes_only_small_rows(postgresql, session):
    """As on a real one, where leases go on being renewed in pages that their table already has."""
    api, database = postgresql
    database.sql("""
        CREATE FUNCTION grow() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE 'could not extend file' USING ERRCODE = 'disk_full'; END $$;
        CREATE TRIGGER grow BEFORE INSERT ON batches EXECUTE FUNCTION grow();
        CREATE TRIGGER grow BEFORE INSERT ON mail FOR EACH ROW WHEN (length(NEW.data) > 8192)
            EXECUTE FUNCTION grow();
    """)
    try:
        assert refused(api.start, session, "hi").reason == "LEDGER_FAILED"
        over = time.monotonic() + 1
        while time.monotonic() < over:
            assert not serving(api)
            time.sleep(0.1)
    finally:
        database.sql("DROP TRIGGER grow ON batches")
        database.sql("DROP FUNCTION grow CASCADE")
    eventually(lambda: serving(api))
