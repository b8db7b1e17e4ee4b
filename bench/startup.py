"""The time from a server's command to its first answer."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench import clients, servers
from bench.measure import print_table
from bench.workloads import whole_turn

_AGENT = """
from google.adk.agents import LlmAgent

from bench.agents.real import look_up

root_agent = LlmAgent(name="weather", model="gemini-2.5-flash", tools=[look_up])
"""


async def _first_answer(server):
    began = time.perf_counter()
    with server() as running:
        client = getattr(clients, running.client)(running.address)
        await whole_turn(client, {**await client.session(), "agent": "app0"}, 12)
        seconds = time.perf_counter() - began
        await client.close()
    return seconds


async def startup():
    rows = []
    servers.environment("adk", sys.executable)
    with servers.provider() as url:
        for count in 1, 20:
            with tempfile.TemporaryDirectory() as folder:
                for index in range(count):
                    (app := Path(folder, f"app{index}")).mkdir()
                    (app / "agent.py").write_text(_AGENT)
                sides = (
                    partial(servers.runcontrol, folder, url, "process"),
                    partial(servers.adk, "app0", url, folder),
                )
                times = [[await _first_answer(side) for side in sides] for _ in range(3)]
            rows.append([count, *map(statistics.median, zip(*times, strict=True))])
    print_table("Seconds to the first answer", ["ADK agents", "RunControl", "adk api_server"], rows)
