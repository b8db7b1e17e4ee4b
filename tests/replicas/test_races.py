"""Races that are forced, by holding one side's bytes on their way to or from the database."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.agents.scripted import script
from tests.harness import eventually, kind
from tests.replicas.conftest import AGENT, talking
from tests.robustness.cluster import replicas, serving

HANG = script(["say", "working"], ["hang"])
# Commands cannot be deleted from the mail. A sequence counts the attempts, since it is not rolled back.
STICKY_MAIL = """
CREATE SEQUENCE attempts;
CREATE TABLE replies AS SELECT 0 AS count;
CREATE FUNCTION count_mail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'DELETE' THEN PERFORM nextval('attempts'); RAISE data_exception; END IF;
    UPDATE replies SET count = count + 1;
    RETURN NEW;
END $$;
CREATE TRIGGER attempts BEFORE DELETE ON mail FOR EACH ROW WHEN (OLD.sender <> '')
    EXECUTE FUNCTION count_mail();
CREATE TRIGGER replies BEFORE INSERT ON mail FOR EACH ROW WHEN (NEW.sender = '' AND NEW.id <> 'probe')
    EXECUTE FUNCTION count_mail();
"""


def test_a_replica_that_reads_a_session_while_another_recovers_it_does_not_end_its_run_again(
    relayed, database, session
):
    slow, relay = relayed
    with replicas(1, AGENT, db=database.url) as (dead,):
        stream = talking(dead.api, session, HANG, on_disconnect=api.ON_DISCONNECT_CONTINUE)
    # It has read the summary, in which the run is active, when it asks for the run by the session's key.
    key = int(database.sql(f"SELECT key FROM sessions WHERE session_id = '{session}'")).to_bytes(8)
    relay.hold_when = lambda data: data.startswith((b"B", b"P")) and key in data
    database.sql(f"DELETE FROM replicas WHERE id = '{database.owner(session)}'")
    assert relay.holding.wait(30)
    with replicas(1, AGENT, db=database.url) as (quick,):
        assert quick.api.watch(session, stream.run_id).finish().failure.code == "SERVER_LOST"
        quick.server.stop()
    relay.release.set()
    last = slow.api.run(session, "again")
    whole = slow.api.watch(session)
    whole.until(lambda event: event == last.events[-1])
    assert [kind(event) for event in whole.events].count("run_ended") == 2
    assert "Traceback" not in slow.server.log


def test_a_forwarded_command_is_dropped_by_a_replica_that_has_lost_its_lease_since(
    relayed, database, there, session
):
    former, relay = relayed
    talking(former.api, session, HANG)
    lease = database.owner(session)
    # Only the row of mail has the session's id in a message of protobuf's, behind its length.
    relay.hold_when = lambda data: (
        data.startswith(b"2") and bytes([0x12, len(session)]) + session.encode() in data
    )
    deleting = there.stub.DeleteSession.future(api.DeleteSessionRequest(session_id=session))
    assert relay.holding.wait(30)
    database.sql(f"DELETE FROM replicas WHERE id = '{lease}'")
    deleting.result()
    eventually(lambda: "has lost its lease" in former.server.log and serving(former.api))
    there.run(session, "anew")
    relay.release.set()
    # Mail is read in order, so the stale command has been begun when this one is answered.
    talking(former.api, f"{session}-next", HANG)
    assert there.Cancel(session_id=f"{session}-next").stopped
    former.api.run(session, "more")
    assert [message.text for message in there.messages(session)][::2] == ["anew", "more"]


def test_a_forwarded_command_that_is_read_again_is_carried_out_once(here, there, database, session):
    stream = talking(here, session, HANG)
    database.sql(STICKY_MAIL)
    try:
        there.ReleaseQueue(session_id=session)
        eventually(lambda: int(database.sql("SELECT last_value FROM attempts")) > 5)
        assert database.sql("SELECT count FROM replies") == "1"
    finally:
        database.sql("DROP FUNCTION count_mail CASCADE")
    assert there.Cancel(session_id=session).run == stream.finish()


# The server's streams are behind for good: it holds back every token that it may, and says so in a file.
ALWAYS_BEHIND = """
import os, pathlib
from runcontrol_server.control.streams.permits import WritePermits
WritePermits.defer = lambda self, action: pathlib.Path(os.environ["HELD"]).touch() or True
"""


def test_tokens_that_are_held_back_are_stored_before_their_run_ends(tmp_path, session):
    go, held = tmp_path / "go", tmp_path / "held"
    (tmp_path / "sitecustomize.py").write_text(ALWAYS_BEHIND)
    with replicas(1, AGENT, env={"PYTHONPATH": str(tmp_path), "HELD": str(held)}) as (replica,):
        steps = ["say", "first "], ["pid"], ["wait_for", str(go)], ["say", "last"], ["hang"]
        stream = replica.api.start(session, script(*steps))
        worker = int(stream.until("custom").custom.value_json)
        held.unlink(missing_ok=True)
        go.touch()
        eventually(held.exists)
        replica.kill_worker(worker)
        assert stream.finish().status == pb.RUN_STATUS_FAILED
        assert stream.text == "first last"
