"""The workloads that are compared with peers.

    python -m bench.workloads CLIENT ADDRESS PID[,PID] WORKLOAD...

prints one round's figures as JSON, each with the memory at its end. The processes are those whose CPU and
memory count as the server's, the first being the server itself. 0 stands for this process.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from functools import partial

import uvloop

from bench import alone, clients
from bench.measure import cpu_seconds, memory_mib, milliseconds, own_cpu_ms

DEEP_TURNS = 500


def check(text, tokens):
    assert len(text.split()) == tokens, f"{tokens} tokens were asked for, and this arrived: {text!r}"


async def whole_turn(client, session, tokens):
    check("".join([token async for token in client.turn(session, str(tokens))]), tokens)


async def turn(client, pids, tokens=12):
    async def timed(count):
        return [await milliseconds(whole_turn(client, await client.session(), tokens)) for _ in range(count)]

    await timed(20)
    cpu = own_cpu_ms(pids[0])
    times = await timed(100)
    return {"turn": statistics.median(times), "turn cpu": (own_cpu_ms(pids[0]) - cpu) / len(times)}


async def load(client, pids, callers=24, turns=4, tokens=70, seconds=5):
    async def caller(until):
        runs = 0
        while not runs or time.perf_counter() < until:
            session = await client.session()
            for _ in range(turns):
                await whole_turn(client, session, tokens)
                runs += 1
        return runs

    await asyncio.gather(*(caller(0) for _ in range(callers)))
    cpu, began = cpu_seconds(*pids), time.perf_counter()
    runs = sum(await asyncio.gather(*(caller(began + seconds) for _ in range(callers))))
    return {"load": runs / (time.perf_counter() - began), "cpu": (cpu_seconds(*pids) - cpu) * 1000 / runs}


plain_turn = partial(turn, tokens=20)
plain_load = partial(load, callers=32, turns=3, tokens=100)


async def hanging(client, session, text="hang"):
    """Gives a task that ends with the run's stream."""
    tokens = client.turn(session, text)
    await anext(tokens)

    async def read_on():
        async for _ in tokens:
            pass

    return asyncio.create_task(read_on())


async def cancel(client, pids):
    times = []
    for _ in range(50):
        session = await client.session()
        stream = await hanging(client, session)
        await asyncio.sleep(0.02)
        times.append(await milliseconds(asyncio.gather(client.cancel_and_rewind(session), stream)))
    return {"cancel": statistics.median(times[10:])}


async def deep(client, pids):
    session = await client.session()
    await whole_turn(client, session, 12)
    session, turns, rewinds = await client.repeat(session, DEEP_TURNS), [], []
    for _ in range(5):
        turns.append(await milliseconds(whole_turn(client, session, 12)))
        rewinds.append(await milliseconds(client.rewind(session)))
    return {"deep turn": statistics.median(turns[1:]), "deep rewind": statistics.median(rewinds[1:])}


async def calls(client, pids):
    async def run():
        check(await client.execute(await client.session(), "12 after 20 calls"), 12)

    times = [await milliseconds(run()) for _ in range(18)]
    return {"calls": statistics.median(times[3:])}


async def main(kind, address, pids, *names):
    client, figures = {**vars(alone), **vars(clients)}[kind](address), {}
    pids = [int(pid) or os.getpid() for pid in pids.split(",")]
    for name in names:
        measured = await globals()[name](client, pids)
        figures |= {key: (value, memory_mib(*pids)) for key, value in measured.items()}
    await client.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
