"""How costs change with the size of a session, of the ledger, and of the load."""

import asyncio
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from bench.clients import RunControl
from bench.measure import median_ms, memory_mib, milliseconds, percentile, print_table
from bench.servers import BENCH, PLAIN, default_server
from bench.workloads import hanging, plain_load, whole_turn
from tests.harness import Postgres


async def _in_parallel(count, action, callers=32):
    async def caller(share):
        for _ in range(share):
            await action()

    await asyncio.gather(*(caller(len(range(index, count, callers))) for index in range(callers)))


async def _costs(client, session):
    api, stub, id = client.api, client.stub, session["id"]
    times = {"Start a run": [], "Rewind one turn": [], "Cancel": []}
    for _ in range(100):
        times["Start a run"].append(await milliseconds(whole_turn(client, session, 1)))
        times["Rewind one turn"].append(await milliseconds(client.rewind(session)))
        stream = await hanging(client, session)
        times["Cancel"].append(await milliseconds(asyncio.gather(client.cancel_and_rewind(session), stream)))
    reads = {
        "GetSession": lambda: stub.GetSession(api.GetSessionRequest(session_id=id)),
        "ListMessages": lambda: stub.ListMessages(api.ListMessagesRequest(session_id=id)),
        "ListMessages, newest first": lambda: stub.ListMessages(
            api.ListMessagesRequest(session_id=id, newest_first=True)
        ),
        "ListRuns of the session": lambda: stub.ListRuns(api.ListRunsRequest(session_id=id)),
        "ListRuns of all": lambda: stub.ListRuns(api.ListRunsRequest()),
        "ListRuns that are running": lambda: stub.ListRuns(api.ListRunsRequest(status="RUN_STATUS_RUNNING")),
        "ListSessions": lambda: stub.ListSessions(api.ListSessionsRequest()),
    }
    costs = {name: statistics.median(values) for name, values in times.items()}
    return costs | {name: await median_ms(read, 200) for name, read in reads.items()}


async def growth():
    with default_server(PLAIN) as server:
        client = RunControl(server.address)

        async def session_of(turns):
            session = await client.session()
            for _ in range(turns):
                await whole_turn(client, session, 20)
            return session

        await _in_parallel(99, lambda: session_of(1))
        small = await _costs(client, await session_of(100))
        deep = await _costs(client, await session_of(10_000))
        await _in_parallel(99_900, lambda: session_of(1))
        wide = await _costs(client, await session_of(100))
        server.stop()
        began = time.perf_counter()
        server.start()
        started = time.perf_counter() - began
    rows = [
        [name, value, deep[name], deep[name] / value, wide[name], wide[name] / value]
        for name, value in small.items()
    ]
    header = ["Median ms", "100 turns, 100 sessions", "10,000 turns", "Ratio", "100,000 sessions", "Ratio"]
    print_table("Growth (target: a ratio of at most 1.5)", header, rows)
    print(f"\nThe server starts on that ledger in {started:.2f} s.")


async def _streaming(count, isolation):
    with default_server(PLAIN, "--isolation", isolation) as server:
        client, delays, cancels, streams = RunControl(server.address), [], [], []
        sessions = [await client.session() for _ in range(count)]

        async def read_on(tokens):
            async for token in tokens:
                delays.append((time.monotonic() - float(token)) * 1000)

        async def begin(session):
            tokens = client.turn(session, "paced")
            await anext(tokens)
            streams.append(asyncio.create_task(read_on(tokens)))

        # Once the CPUs are full, the last runs may never get a worker.
        beginnings = [asyncio.create_task(begin(session)) for session in sessions]
        begun, _ = await asyncio.wait(beginnings, timeout=60)
        await asyncio.sleep(3)
        delays.clear()
        began = time.perf_counter()
        for session in sessions[:30]:
            cancels.append(await milliseconds(client.cancel_and_rewind(session)))
            streams.append(asyncio.create_task(begin(session)))
            await asyncio.sleep(0.05)
        rate = len(delays) / (time.perf_counter() - began)
        await client.close()
        await asyncio.gather(*beginnings, *streams, return_exceptions=True)
    return [
        isolation,
        count if len(begun) == count else f"{len(begun)} of {count}",
        rate,
        *(percentile(values, share) for values in (delays, cancels) for share in (0.5, 0.99)),
    ]


async def streaming():
    cases = (100, "process"), (250, "process"), (500, "process"), (500, "shared"), (1000, "shared")
    header = [
        "Isolation",
        "Runs",
        "Tokens/s",
        "Token delay, median",
        "99th (target: 50)",
        "Cancel, median",
        "99th (target: 100)",
    ]
    print_table(
        "Runs that each stream 30 tokens a second, ms",
        header,
        [await _streaming(*case) for case in cases],
    )


async def quiet():
    with default_server(PLAIN, "--isolation", "shared") as server:
        client, streams = RunControl(server.address), []

        async def open_one():
            streams.append(await hanging(client, await client.session()))

        await _in_parallel(10_000, open_one)
        memory = memory_mib(server.process.pid)
        for stream in streams:
            stream.cancel()
    print(f"\n10,000 open, quiet runs in shared workers: {memory:.0f} MiB in all processes (target: 1,024).")


async def slow_disk():
    with tempfile.TemporaryDirectory() as folder:
        library, rates = Path(folder, "slow_sync.so"), []
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, BENCH / "slow_sync.c"], check=True)
        for env in {}, {"LD_PRELOAD": str(library)}:
            with default_server(PLAIN, env=env) as server:
                rates.append((await plain_load(RunControl(server.address), [server.process.pid]))["load"])
    print(
        f"\nLoad: {rates[0]:.0f} runs/s, and {rates[1]:.0f} with 5 ms added to every sync"
        f" ({rates[1] / rates[0]:.0%}; target: 50%)."
    )


async def storage():
    async def size_after(turns, tokens):
        with default_server(PLAIN) as server:
            client = RunControl(server.address)
            session = await client.session()
            for _ in range(turns):
                await whole_turn(client, session, tokens)
            server.stop()
            return Path(server.db).stat().st_size

    empty, short, long = await size_after(0, 0), await size_after(1000, 1), await size_after(1000, 201)
    print(
        f"\nThe ledger takes {(short - empty) / 1000:.0f} bytes a turn,"
        f" and {(long - short) / 200_000:.0f} more for each token of 4 bytes."
    )


async def replicas():
    with closing(Postgres()) as postgres:
        db = postgres.new_database()
        with default_server(PLAIN, db=db) as owner, default_server(PLAIN, db=db) as other:
            here, there, cancels, delays = RunControl(owner.address), RunControl(other.address), [], []
            for _ in range(100):
                session = await here.session()
                stream = await hanging(here, session)
                cancels.append(await milliseconds(asyncio.gather(there.cancel_and_rewind(session), stream)))
            stream = await hanging(here, session, "paced")
            async for response in there.stub.Watch(
                there.api.WatchRequest(session_id=session["id"], run_id=session["run"])
            ):
                now = time.monotonic()
                delays += [
                    (now - float(event.text_delta.text)) * 1000
                    for event in response.events
                    if event.text_delta.text
                ]
                if len(delays) > 200:
                    break
            stream.cancel()
    rows = [
        [name, statistics.median(value), percentile(value, 0.99)]
        for name, value in [("Cancel", cancels), ("Watched token", delays[10:])]
    ]
    print_table("Across two replicas (target: a median of 20)", ["ms", "Median", "99th percentile"], rows)


CASES = [growth, streaming, quiet, slow_disk, storage, replicas]
