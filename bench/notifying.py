"""What WatchEndings and the webhook add to a turn, and whether they make replicas wait for each other."""

import asyncio
import re
import statistics
import time
from contextlib import ExitStack, closing

from bench.measure import own_cpu_ms, print_table
from bench.servers import default_server
from runcontrol import AsyncClient
from tests.endings.support import SECRET, Backend
from tests.harness import ROOT, Postgres
from tests.robustness.postgres import configure

TARGET = f"{ROOT / 'bench/agents/plain.py'}:streamer"
CALLERS, TURNS = 4, 150
# Every commit with a NOTIFY takes a lock on "object 0", endings or not. A table's growth takes "extension".
LOCK_WAIT = re.compile(r"still waiting for \w+ on (?!object 0|extension)")


async def _talk(client, turns):
    for _ in range(turns):
        await client.execute("1")


async def _follow(client, cursor, count):
    delays = []
    async for ending in client.watch_endings(cursor):
        delays.append(time.time() * 1000 - ending.run.end_time.ToMicroseconds() / 1000)
        if len(delays) == count:
            break
    return statistics.median(delays)


async def _measure(databases, listener):
    with ExitStack() as stack:
        backend = stack.enter_context(closing(Backend()))
        options = ["--webhook", backend.url] if listener == "webhook" else []
        env = {"RUNCONTROL_WEBHOOK_SECRET": SECRET}
        servers = [stack.enter_context(default_server(TARGET, *options, db=db, env=env)) for db in databases]
        clients = [AsyncClient(servers[number % len(servers)].address) for number in range(CALLERS)]
        pids, total = [server.process.pid for server in servers], CALLERS * TURNS
        await asyncio.gather(*(_talk(client, 20) for client in clients))
        cursor = await clients[0].endings_cursor()
        cpu, began = own_cpu_ms(*pids), time.monotonic()
        following = listener == "stream" and asyncio.create_task(_follow(clients[0], cursor, total))
        await asyncio.gather(*(_talk(client, TURNS) for client in clients))
        rate, delay = total / (time.monotonic() - began), await following if following else ""
        while options and len(backend.deliveries) < total + 20 * CALLERS:
            await asyncio.sleep(0.01)
        cpu, began = own_cpu_ms(*pids) - cpu, time.monotonic()
        await _follow(clients[0], cursor, total)
        replay = total / (time.monotonic() - began)
        await asyncio.gather(*(client.close() for client in clients))
        return [listener, rate, cpu / total, delay, replay]


async def notifying():
    rows, listeners = [], ("nobody", "stream", "webhook")
    for listener in listeners:
        rows.append(["SQLite", *await _measure([""], listener), ""])
    with closing(Postgres()) as postgres:
        configure(postgres, log_lock_waits="on", deadlock_timeout="1ms")
        for listener in listeners:
            (postgres.folder / "log").write_text("")
            row = await _measure([postgres.new_database()] * 2, listener)
            rows.append(
                ["2 on PostgreSQL", *row, len(LOCK_WAIT.findall((postgres.folder / "log").read_text()))]
            )
    header = "Ledger", "Listener", "Turns/s", "CPU ms a turn", "Delay ms", "Replayed/s", "Lock waits"
    print_table(f"Endings, with {CALLERS} callers", header, rows)
