"""The time from a server's command to the first answer of each agent."""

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


async def _answers(server, count):
    """Seconds until the first agent has answered, and until each has. The peer loads one when it is asked."""
    began, seconds = time.perf_counter(), []
    with server() as running:
        client = getattr(clients, running.client)(running.address)
        for index in range(count):
            client.app = f"app{index}"
            await whole_turn(client, {**await client.session(), "agent": client.app}, 12)
            seconds.append(time.perf_counter() - began)
        await client.close()
    return seconds[0], seconds[-1]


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
                times = [[await _answers(side, count) for side in sides] for _ in range(3)]
            sides = [map(statistics.median, zip(*side, strict=True)) for side in zip(*times, strict=True)]
            rows += [[count, *row] for row in zip(("First", "Last"), *sides, strict=True)][:count]
    print_table("Seconds to an answer", ["ADK agents", "Agent", "RunControl", "adk api_server"], rows)
