"""A ledger that any release wrote opens whole, and its sessions go on."""

import asyncio
import gzip
import json
import re
import sqlite3
from contextlib import closing

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.database import FORMAT
from runcontrol_server.ledger.ledger import Ledger
from tests.agents.scripted import script
from tests.harness import answer
from tests.ledger import sample
from tests.ledger.commands import succeeds


async def upgrade(path):
    await (await Ledger.open(str(path))).close()


def schema(path):
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        return {name: re.sub(r"(--.*|\s)+", " ", text) for name, text in rows}


@pytest.fixture(params=range(1, FORMAT + 1))
def saved(request, tmp_path):
    path, seen = tmp_path / "saved.db", (sample.FORMATS / f"{request.param}.json.gz").read_bytes()
    path.write_bytes(gzip.decompress((sample.FORMATS / f"{request.param}.db.gz").read_bytes()))
    asyncio.run(upgrade(path))
    return path, json.loads(gzip.decompress(seen))


def test_its_schema_becomes_that_of_a_new_ledger(saved, tmp_path):
    """It fails when a released migration is edited rather than followed by another."""
    asyncio.run(upgrade(tmp_path / "new.db"))
    assert schema(saved[0]) == schema(tmp_path / "new.db")


def test_it_opens_whole_and_its_sessions_go_on(saved, new_ledger):
    db, seen = saved
    if (location := new_ledger()).startswith("postgresql:"):
        succeeds("copy", location, "--db", db)
        db = location
    succeeds("verify", "--db", db)
    with sample.serving(db) as (replica,):
        api = replica.api
        assert sample.views(api) == seen
        assert [run.session_id for run in api.ListRuns(labels={"team": "a"}).runs] == ["forked", "talk"]

        assert api.watch("active", "lost").finish().failure.code == "SERVER_LOST"
        assert api.watch("active", "impatient").finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED
        assert api.watch("active", "queued").finish().status == pb.RUN_STATUS_COMPLETED
        assert api.watch("stopping").until("rewound").rewound.rewound_run_ids == ["stopped"]
        api.ReleaseQueue(session_id="held")
        assert api.watch("held", "queued").finish().status == pb.RUN_STATUS_COMPLETED
        (interrupt,) = api.session("waiting").open_interrupts
        (result,) = api.run("waiting", resume=[answer(interrupt, {"approved": True})]).of("tool_result")
        assert result.outcome == pb.TOOL_OUTCOME_SUCCEEDED

        # Old requests are still known by their ids.
        assert api.Cancel(session_id="talk", request_id="stop").run.run_id == "cut"
        assert api.run("talk", script(["say", "bye"]), run_id="last").run.previous_run_id == "declined"

        api.Rewind(session_id="talk", to_run_id="undone")
        going_on = api.run("talk", script(["prompt"], ["load", "notes", 0], ["set", "plan", "new"]))
        records, prompt, loaded = (json.loads(event.value_json) for event in going_on.of("custom"))
        assert records == ["first began", "", "second began", "", "undone began", ""]
        shared = {"user:name": "Ada", "app:visits": 1, "app:left": "behind"}
        assert prompt["state"] == {"plan": "paid", "exact": 1.1, **shared}
        assert (prompt["artifacts"], loaded) == (["notes", "user:kept", "user:photo"], "one")
        assert api.state("talk")["plan"] == "new"
    succeeds("verify", "--db", db)
