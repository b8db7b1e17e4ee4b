"""Long-term memory with 100,000 items in one namespace."""

import asyncio
import json
from contextlib import closing, suppress

import psutil

from bench.agents.remembering import SEARCHES
from bench.measure import cpu_seconds, milliseconds, print_table
from bench.servers import BENCH, PLAIN, default_server
from tests.harness import Api, Postgres, new_id

ITEMS = 100_000
_ROUNDS = 3


def _cpu_seconds(pids):
    """An idle worker or connection can end while they are counted."""
    while True:
        with suppress(psutil.NoSuchProcess):
            return cpu_seconds(*pids)
        assert all(map(psutil.pid_exists, pids))


def _job(api, *job, session=None):
    run = api.run(session or new_id(), json.dumps(job), agent="remembering").run
    assert not run.failure.code, run.failure
    return json.loads(run.output_json or "null")


async def _slowest_cancel(api, work):
    """Of other sessions' runs, for as long as `work` takes in its thread."""
    working, times = asyncio.create_task(asyncio.to_thread(work)), []
    while not (working.done() and times):
        stream = api.start(new_id(), "hang")
        await asyncio.to_thread(stream.until, "text_delta")
        times.append(await milliseconds(asyncio.to_thread(api.Cancel, session_id=stream.session_id)))
        await asyncio.sleep(0.1)
    await working
    return max(times)


async def _measure(title, db, *database_pids):
    with default_server(PLAIN, f"{BENCH}/agents/remembering.py:remembering", db=db) as server:
        api, pids = Api(server.address, "streamer"), (server.process.pid, *database_pids)

        def fill():
            for first in range(0, ITEMS, 10_000):
                _job(api, "fill", first, min(first + 10_000, ITEMS), session="filler")

        rows = [["Fill", "", "", await _slowest_cancel(api, fill)]]
        for name in "", *SEARCHES:
            before = _cpu_seconds(pids)
            median = _job(api, name, _ROUNDS)
            cpu = 1000 * (_cpu_seconds(pids) - before) / _ROUNDS
            cancel = await _slowest_cancel(api, lambda name=name: _job(api, name, _ROUNDS))
            rows.append([name or "Get", median, cpu, cancel])
        if not db:
            print(f"A search by vector found {_job(api, 'recall', 0, ITEMS)} of the nearest 10.")
        first = api.ListRuns(session_id="filler").runs[-1].run_id
        rewind = await milliseconds(asyncio.to_thread(api.Rewind, session_id="filler", before_run_id=first))
        resident = psutil.Process(server.process.pid).memory_info().rss / 2**20
    print_table(f"{ITEMS:,} items on {title}", ["", "ms", "CPU ms", "Slowest Cancel, ms"], rows)
    print(f"\nRewinding all the writes took {rewind:.0f} ms. The server holds {resident:.0f} MiB.")


async def memory_on_sqlite():
    await _measure("SQLite", "")


async def memory_on_postgres():
    with closing(Postgres()) as postgres:
        pid = int((postgres.folder / "data" / "postmaster.pid").read_text().split()[0])
        await _measure("PostgreSQL", postgres.new_database(), pid)


CASES = [memory_on_sqlite, memory_on_postgres]
