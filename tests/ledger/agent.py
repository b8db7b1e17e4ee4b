"""The scripted agent, which also keeps a private record of each run and reports those that it is given.

A run named "first" also writes to long-term memory.
"""

from tests.agents import scripted


async def agent(run):
    run.emit("records", [record.decode() for past in run.past for record in past.records])
    run.record(f"{run.run_id} began".encode())
    run.record(b"")
    if run.run_id == "first":
        await run.memory.put(
            ("notes",), "kept", {"text": "remembered"}, words=["remembered"], vectors=[[3, 4]]
        )
    await scripted.agent(run)
