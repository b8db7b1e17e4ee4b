"""A small ledger with every kind of row.

`python -m tests.ledger.sample` saves one of the current format under formats/, with what the API showed
of it. Run it once for each new format, and never replace the files of a released one.
"""

import gzip
import hashlib
import json
import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.ledger.database import FORMAT
from tests.agents.scripted import script
from tests.endings.support import SECRET, Backend
from tests.harness import ROOT, answer
from tests.robustness.cluster import replicas

FORMATS = Path(__file__).parent / "formats"
# The sessions that nothing happens to when a server starts.
AT_REST = ["empty", "talk", "forked", "waiting", "held"]


def serving(db, *arguments, **env):
    target = f"{Path(__file__).parent / 'agent.py'}:agent"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return replicas(1, target, *arguments, db=db, env={"PYTHONPATH": path, **env})


def _begin(connection, session, run_id, text, until="text_delta", **fields):
    stream = connection.start(session, text, run_id=run_id, **fields)
    stream.until(until)
    return stream


def _talk(connection):
    def run(run_id, *steps, **fields):
        return connection.run("talk", script(*steps) if steps else "", run_id=run_id, **fields).run

    connection.CreateSession(session_id="talk", user_id="ada", state_json='{"plan": "free", "exact": 1.10}')
    run(
        "first",
        ["think", "hmm"], ["say", "héllo ", 3], ["tool", "look", {"found": 1}], ["spend", 3, 4],
        ["set", "user:name", "Ada"], ["set", "app:visits", 1], ["set", "nothing", None], ["output", [1]],
        ["save", "notes", "one"], ["save", "user:photo", "shared"], ["save", "large", "x", 2**20 + 5],
        files=[{"name": "in.txt", "media_type": "text/plain", "data": b"input"}],
        labels={"team": "a"},
    )  # fmt: skip
    run("second", ["large_tool", 2**20], ["save", "notes", "two"], ["remove", "nothing"], ["delete", "large"])
    run("undone", ["set", "plan", "paid"], ["save", "notes", "three"], ["tool", "pay", 1])
    connection.Rewind(session_id="talk", before_run_id="undone", request_id="undo")
    run("failed", ["say", "half"], ["fail", True])
    cut = _begin(connection, "talk", "cut", script(["tool", "slow", 1, ["hang"]]), "tool_call")
    connection.Cancel(session_id="talk", request_id="stop")
    cut.finish()
    (interrupt,) = run("asks", ["gate", os.devnull]).interrupts
    run("approves", resume=[answer(interrupt, {"approved": True})])
    run("declined", ["gate", os.devnull])
    connection.Cancel(session_id="talk")
    run("last", ["say", "bye"])


def populate(connection):
    """Gives the calls that keep the sessions "active" and "stopping" busy."""
    hang, enqueue = (
        script(["say", "working"], ["hang"]),
        {"on_busy": api.ON_BUSY_ENQUEUE, "until": "run_accepted"},
    )
    stays = {"on_disconnect": api.ON_DISCONNECT_CONTINUE}
    connection.CreateSession(session_id="empty")
    _talk(connection)
    connection.ForkSession(session_id="talk", new_session_id="forked")
    connection.run(
        "deleted", script(["set", "app:left", "behind"], ["save", "user:kept", "x"]), user_id="ada"
    )
    connection.DeleteSession(session_id="deleted")
    connection.run("waiting", script(["gate", os.devnull]), run_id="asks")

    calls = [_begin(connection, "held", "stopped", hang)]
    calls += [
        _begin(connection, "held", run_id, run_id, **enqueue, **stays) for run_id in ("dropped", "queued")
    ]
    connection.Cancel(session_id="held", run_id="dropped")
    connection.Cancel(session_id="held")

    calls.append(
        _begin(connection, "active", "lost", script(["tool", "pay", 1, ["hang"]]), "tool_call", **stays)
    )
    calls.append(_begin(connection, "active", "impatient", "never", **enqueue))
    calls.append(_begin(connection, "active", "queued", "next", **enqueue, **stays))
    calls.append(_begin(connection, "stopping", "stopped", hang))
    cancel = api.CancelRequest(session_id="stopping", rewind=True, grace={"seconds": 3600})
    pending = connection.stub.Cancel.future(cancel)
    calls[-1].until("run_stopping")
    return [*calls, pending]


def view(connection, session_id):
    """All that the API shows of a session."""
    session, watcher = connection.session(session_id), connection.watch(session_id)
    if session.last_sequence:
        watcher.until(lambda event: event.sequence == session.last_sequence)
    watcher.call.cancel()
    blobs = [
        *session.artifacts,
        *watcher.of("artifact_saved"),
        *(file for accepted in watcher.of("run_accepted") for file in accepted.files),
        *(result.result_blob for result in watcher.of("tool_result") if result.result_blob.blob_id),
    ]
    runs = connection.ListRuns(session_id=session_id, include_rewound=True).runs
    return {
        "session": MessageToDict(session),
        "runs": [*map(MessageToDict, runs)],
        "messages": [*map(MessageToDict, connection.messages(session_id))],
        "events": [*map(MessageToDict, watcher.events)],
        "blobs": {
            blob.blob_id: hashlib.sha256(connection.blob(session_id, blob.blob_id)).hexdigest()
            for blob in blobs
        },
    }


def views(connection):
    return {session_id: view(connection, session_id) for session_id in AT_REST}


def make(db):
    """Leaves the ledger as a crash does. Gives the views of its sessions."""
    with (
        closing(Backend(status=500)) as backend,
        serving(db, "--webhook", backend.url, RUNCONTROL_WEBHOOK_SECRET=SECRET) as (replica,),
    ):
        calls = populate(replica.api)
        backend.wait_for("last")
        # A search brings the index up to date.
        replica.api.SearchSessions(query="bye")
        seen = views(replica.api)
    del calls
    return seen


def main():
    FORMATS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "ledger.db")
        seen = make(db)
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (FORMATS / f"{FORMAT}.db.gz").write_bytes(gzip.compress(db.read_bytes(), mtime=0))
    (FORMATS / f"{FORMAT}.json.gz").write_bytes(gzip.compress(json.dumps(seen).encode(), mtime=0))


if __name__ == "__main__":
    main()
