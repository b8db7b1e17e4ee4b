"""Finished runs, written offline and then used through a server."""

import asyncio
import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger import backfill, rows
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.stored.v1.stored_pb2 import FinishedRun
from tests.harness import AGENTS, Api, refused
from tests.ledger.commands import succeeds

SECOND = 10**9
CALL = pb.ToolCall(tool_call_id="c", name="pay", args_json="{}")


def turn(name, **outcome):
    given = FinishedRun(input=pb.Input(text=name), run=pb.Run(run_id=name, **outcome), time=1000 * SECOND)
    given.items.add(message=pb.Message(role=pb.ROLE_ASSISTANT, text=name.upper()), time=1001 * SECOND)
    given.items.add(state={"set_json": json.dumps({"last": name, "user:last": name})})
    given.items.add(artifact={"file": {"name": name, "data": name.encode()}})
    given.items.add(record=b"x" * (2**20 if name == "large" else 1))
    given.contexts.extend(b"null" for _ in given.run.interrupts)
    return given


async def write(db):
    ledger = await Ledger.open(db)
    async with backfill.creating(ledger, rows.Address(rows.new_key(), "", "s", "scripted", "ann")) as new:
        new.set_initial_state({"last": "0", "first": "0"})
        for name in "a", "large", "b":
            await new.add(turn(name))
        await new.move_head(1)
        await new.add(turn("asks", interrupts=[pb.Interrupt(reason="tool_call", tool_call=CALL)]))
        assert not await ledger.session("", "s")
    more = await backfill.appending(ledger, await ledger.session("", "s"))
    yes = pb.ResumeEntry(status=pb.RESUME_STATUS_RESOLVED, payload_json='{"approved":true}')
    result = {"message": {"role": "ROLE_TOOL", "tool_result": {"tool_call_id": "c", "result_json": "1"}}}
    await more.add(FinishedRun(run={"run_id": "answers"}, input={"resume": [yes]}, items=[result]))
    await more.add(turn("failed", failure={"code": "AGENT_ERROR"}, usage={"input_tokens": 3}))
    await more.add(turn("stopped", stop={"cause": pb.STOP_CAUSE_REQUESTED}))
    await more.add(turn("waits", interrupts=[pb.Interrupt(reason="tool_call", tool_call=CALL)]))
    waiting = more.session.public.open_interrupts[0].id
    await more.add(FinishedRun(run={"run_id": "patch"}, items=[{"state": {"removed_keys": ["first"]}}]))
    await more.commit()
    with pytest.raises(ZeroDivisionError):
        async with backfill.creating(ledger, rows.Address(rows.new_key(), "", "lost", "scripted", "")) as new:
            await new.add(turn("large"))
            raise ZeroDivisionError
    await ledger.close()
    return waiting


def test_finished_runs_are_ordinary_runs(new_ledger, serve_agents):
    db = str(new_ledger())
    waiting = asyncio.run(write(db))
    succeeds("verify", "--db", db)
    with serve_agents(f"scripted={AGENTS}/scripted.py:agent", db=db) as server:
        api = Api(server.address)
        assert refused(api.session, "lost").reason == "SESSION_NOT_FOUND"
        runs = {run.run_id: run for run in api.ListRuns(session_id="s", include_rewound=True).runs}
        assert {name for name, run in runs.items() if run.rewound} == {"large", "b"}
        assert (runs["a"].start_time.seconds, runs["a"].end_time.seconds) == (1000, 1001)
        assert (runs["answers"].turn_run_id, runs["patch"].turn_run_id) == ("asks", "waits")
        assert (runs["failed"].status, runs["failed"].usage.input_tokens) == (pb.RUN_STATUS_FAILED, 3)
        assert runs["stopped"].status == pb.RUN_STATUS_CANCELLED
        assert [interrupt.id for interrupt in api.session("s").open_interrupts] == [waiting]
        assert api.state("s") == {"last": "waits", "user:last": "waits"}
        said = [message.text or message.tool_result.result_json for message in api.messages("s")]
        assert " ".join(said) == "a A asks ASKS 1 failed FAILED stopped STOPPED waits WAITS"
        api.ForkSession(session_id="s", new_session_id="fork")
        api.Rewind(session_id="s", to_run_id="b")
        assert api.state("s") == {"first": 0, "last": "b", "user:last": "b"}
        assert [blob.name for blob in api.session("s").artifacts] == ["a", "b", "large"]
