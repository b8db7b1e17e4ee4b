"""What a process for each run costs, with the providers' real clients."""

import asyncio
import statistics
import time
import urllib.request

from bench.clients import RunControl
from bench.measure import family, memory_mib, milliseconds, own_cpu_ms, print_table
from bench.servers import BENCH, PLAIN, REAL, default_server, provider
from bench.workloads import hanging
from tests.cgroup import memory_limit
from tests.providers.server import env

ADK = REAL["ADK"]


def _cpu_ms(pid):
    return own_cpu_ms(*(process.pid for process in family(pid)))


async def _turn(client, text="12"):
    assert [token async for token in client.turn(await client.session(), text)]


async def _hold(client, count):
    """Gives the session and the stream of each run."""
    sessions = [await client.session() for _ in range(count)]
    return list(
        zip(sessions, await asyncio.gather(*(hanging(client, each) for each in sessions)), strict=True)
    )


async def _cost(target, url):
    with default_server(target, env=env(url)) as server:
        client, pid = RunControl(server.address), server.process.pid
        await _turn(client)
        held = await _hold(client, 20)
        await asyncio.sleep(1)
        memory, cpu = memory_mib(pid), _cpu_ms(pid)
        held += await _hold(client, 100)
        cpu, memory = _cpu_ms(pid) - cpu, memory_mib(pid) - memory
        cancels = [await milliseconds(client.cancel_and_rewind(session)) for session, _ in held]
    return [memory / 100, cpu / 100, statistics.median(cancels)]


async def worker_cost():
    targets = {
        "Plain": PLAIN,
        "Plain, with 500 MiB loaded at import": f"{BENCH}/agents/large.py:streamer",
        **REAL,
    }
    with provider() as url:
        rows = [[name, *await _cost(target, url)] for name, target in targets.items()]
    print_table("Each further run held open", ["Agent", "MiB", "CPU, ms", "Cancel, ms"], rows)


async def capacity():
    """Each burst meets a server that has only just started."""
    rows = []
    with provider() as url:
        for name, target, count in ("ADK", ADK, 500), ("Plain", PLAIN, 2000):
            with default_server(target, env=env(url)) as server:
                client, began = RunControl(server.address), time.perf_counter()
                held = await _hold(client, count)
                rows.append([name, count, time.perf_counter() - began, memory_mib(server.process.pid)])
                await asyncio.gather(*(client.cancel_and_rewind(session) for session, _ in held))
    print_table("A burst of runs that stay open", ["Agent", "Runs", "Seconds until all stream", "MiB"], rows)


async def small_container():
    """The runs are held open until the server has had to queue some."""
    with provider() as url, memory_limit(1024) as cgroup:
        with cgroup.entered():
            server = default_server(ADK, env=env(url))
        with server:
            client, began = RunControl(server.address), time.perf_counter()
            burst = asyncio.gather(*(_turn(client, "hang") for _ in range(500)))
            while "Runs are queued" not in server.log:
                await asyncio.sleep(0.5)
            workers, memory = (len(family(server.process.pid)) - 3) // 2, memory_mib(server.process.pid)
            while not burst.done():
                await asyncio.to_thread(urllib.request.urlopen, f"{url}/release", b"")
                await asyncio.wait([burst], timeout=0.2)
            await burst
            seconds, lines = time.perf_counter() - began, server.log.count("Runs are queued")
            row = [workers, memory, seconds, lines, cgroup.kills_by_the_kernel]
    header = ["Workers", "MiB", "Seconds until all complete", "Log lines", "Kills by the kernel"]
    print_table("500 ADK runs under a limit of 1 GiB", header, [row])


async def steady_load():
    with provider() as url, default_server(ADK, env=env(url)) as server:
        client, pid = RunControl(server.address), server.process.pid

        async def load(turns):
            async def caller():
                for _ in range(turns):
                    await _turn(client)

            await asyncio.gather(*(caller() for _ in range(24)))
            return set(family(pid))

        before, began = await load(10), time.perf_counter()
        after = await load(40)
        print(
            f"\n24 callers of the ADK agent: {24 * 40 / (time.perf_counter() - began):.0f} runs/s, with"
            f" {len(after - before)} processes started and {len(before - after)} ended in {24 * 40} runs."
        )


async def forced_stops():
    """Each run sleeps in a thread, so each stop takes the whole clean-up time and ends in a killed worker."""
    with default_server(PLAIN) as server:
        client, pid, rows, stops = RunControl(server.address), server.process.pid, [], []

        async def stop_one():
            session = await client.session()
            stream = await hanging(client, session, "block")
            stops.append(await milliseconds(asyncio.gather(client.cancel_and_rewind(session), stream)))

        while len(stops) < 1000:
            await asyncio.gather(*(stop_one() for _ in range(10)))
            if len(stops) in (100, 500, 1000):
                await asyncio.sleep(1)
                rows.append([len(stops), len(family(pid)), memory_mib(pid), max(stops)])
    print_table("Forced stops, ten at a time", ["Stops", "Processes", "MiB", "Slowest Cancel, ms"], rows)


CASES = [worker_cost, capacity, small_container, steady_load, forced_stops]
