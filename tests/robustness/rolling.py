"""Long runs, and their callers, through one rolling restart after another."""

import asyncio
import json
import os
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

from runcontrol import Client
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent import replayable
from tests.harness import Postgres, kind
from tests.robustness.cluster import Database, replicas
from tests.robustness.trial import damage

_RUNS, _ROLLING_RESTARTS, _REPLICAS = 200, 20, 3
_STEP_SECONDS = 1


@replayable
async def agent(run):
    """It takes steps until the restarts are over."""
    folder = Path(os.environ["ROLLING_FOLDER"])

    async def step(number):
        with (folder / "steps").open("a") as file:
            file.write(f"{json.dumps([run.run_id, number])}\n")
        await asyncio.sleep(_STEP_SECONDS)
        return (folder / "over").exists()

    number = 0
    while not await run.call(step, number=number):
        number += 1
    run.say(str(number + 1))


def _follow(address, run_id):
    """Gives the stream's events, and its result."""
    with (
        Client(address, reconnect=120) as client,
        client.stream("go", session_id=run_id, run_id=run_id) as stream,
    ):
        return list(stream), stream.result


def _steps(folder):
    taken = defaultdict(list)
    for line in (folder / "steps").read_text().splitlines():
        run_id, number = json.loads(line)
        taken[run_id].append(number)
    return taken


def _problems(events, result, steps):
    if result.status != "completed":
        yield f"ended as {result.status} {result.run.failure.message}"
    elif steps != list(range(int(result.text))):
        yield "repeated or skipped a step"
    if [event.sequence for event in events] != list(range(1, len(events) + 1)):
        yield "gave its caller a gap or a repeat"


def rolling_restarts(folder, seed, scale):
    """In each, the replicas get SIGTERM in turn, and start again on the same port."""
    runs, rounds = [f"r{number}" for number in range(round(_RUNS * scale))], round(_ROLLING_RESTARTS * scale)
    (folder / "steps").touch()
    exits = []
    with closing(Postgres()) as postgres, ThreadPoolExecutor(len(runs)) as callers:
        url, env = Database(postgres).url, {"ROLLING_FOLDER": str(folder)}
        with replicas(_REPLICAS, f"{__file__}:agent", "--drain", "60", db=url, env=env) as started:
            servers = [replica.server for replica in started]
            # gRPC connects to the first of these that answers.
            addresses = [server.address for server in servers]
            targets = [f"ipv4:{','.join(addresses[at:] + addresses[:at])}" for at in range(_REPLICAS)]
            following = [callers.submit(_follow, targets[at % _REPLICAS], run) for at, run in enumerate(runs)]
            try:
                while len(_steps(folder)) < len(runs):
                    for ended in wait(following, timeout=0.2).done:
                        raise AssertionError(f"a run has ended too soon: {ended.result()[1]}")
                for server in servers * max(rounds, 1):
                    began = time.monotonic()
                    assert server.stop(signal.SIGTERM) == 0
                    exits.append(time.monotonic() - began)
                    server.start()
            finally:
                (folder / "over").touch()
                (folder / "servers.log").write_text("".join(server.log for server in servers))
            streams = dict(zip(runs, (each.result() for each in following), strict=True))
        problems = {"verify": found} if (found := damage(url)) else {}
    taken = _steps(folder)
    problems |= {run: found for run in runs if (found := list(_problems(*streams[run], taken[run])))}
    causes = Counter(
        pb.ContinueCause.Name(event.run_continued.cause).removeprefix("CONTINUE_CAUSE_")
        for events, _ in streams.values()
        for event in events
        if kind(event) == "run_continued"
    )
    figures = {
        "runs": len(runs),
        "restarts of a replica": len(exits),
        "steps": sum(map(len, taken.values())),
        "continuations": dict(causes),
        "longest exit in seconds": round(max(exits), 1),
    }
    return figures, problems
