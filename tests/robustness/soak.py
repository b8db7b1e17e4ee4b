"""The long trials of `make soak`."""

import json
import math
import pickle
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import click
import psutil

from runcontrol.v1 import ledger_pb2 as pb
from tests.acts import template_of, workers_of
from tests.agents.scripted import script
from tests.harness import AGENTS, new_id
from tests.robustness.checks import violations
from tests.robustness.cluster import Database, replicas
from tests.robustness.postgres import Pair
from tests.robustness.rolling import rolling_restarts
from tests.robustness.trial import Trial, damage

# How often each fault strikes, in three lanes that go side by side. There are 1,000 in all.
_MIXED = [
    {"kill_worker": 440},
    {"kill_server": 50, "restart_server": 30, "pause_server": 125, "freeze_server": 20, "cut_off_server": 15},
    {
        "fail_over": 25, "restart_database": 35, "fill_disk": 50, "make_read_only": 30, "lock_ledger": 40,
        "cut_listeners": 70, "cut_connections": 70,
    },
]  # fmt: skip
_CANCELLED = [
    script(["say", "word ", 10_000, 0.01]),
    script(["say", "word"], ["tool", "wait", None, ["hang"]]),
]
# Few, so that the server's memory of sessions fills before the half-way sample.
_RUNS_IN_A_SESSION = 4
_SAMPLES = 10
_CALLERS = 10
# What either kind of process may gain over the second half of the runs.
_FLAT_MIB = 3


def _judge(trial, *lanes, **options):
    try:
        history = trial.run(*lanes, **options)
    finally:
        (trial.folder / "servers.log").write_text(trial.history.logs)
    problems = violations(history)
    if found := damage(trial.db):
        problems["verify"] = found
    if problems:
        (trial.folder / "history.pickle").write_bytes(pickle.dumps(history))
    return history.figures(), problems


def kills(folder, seed, scale):
    faults = ["kill_server", "kill_worker", "fill_disk", "kill_server", "lock_ledger"]
    return _judge(Trial(folder, seed), faults * round(60 * scale))


def mixed(folder, seed, scale):
    lanes = [
        [name for name, count in lane.items() for _ in range(math.ceil(count * scale))] for lane in _MIXED
    ]
    for lane in lanes:
        random.Random(seed).shuffle(lane)
    with closing(Pair()) as postgres:
        trial = Trial(folder, seed, Database(postgres), clients=9, sessions=12)
        return _judge(trial, *lanes, calls_between=10)


def cancels(folder, seed, scale):
    """It is never scaled down, since memory is flat only once the caches are full."""
    sessions = round(20_000 * max(scale, 1) / _RUNS_IN_A_SESSION / _SAMPLES)
    agent, memory, workers = f"{AGENTS / 'scripted.py'}:agent", {"server": [], "template": []}, []
    with replicas(1, agent, db=folder / "ledger.db") as (replica,), ThreadPoolExecutor(_CALLERS) as pool:

        def converse(session):
            for turn in range(_RUNS_IN_A_SESSION):
                stream = replica.api.start(session, _CANCELLED[turn % 2])
                stream.until("tool_call" if turn % 2 else "text_delta")
                replica.api.Cancel(session_id=session, request_id=new_id(), rewind=turn == 2)
                assert stream.finish().status == pb.RUN_STATUS_CANCELLED

        for _ in range(_SAMPLES):
            list(pool.map(converse, [new_id() for _ in range(sessions)]))
            server, template = psutil.Process(replica.server.process.pid), template_of(replica.server)
            for name, processes in ("server", [server]), ("template", [template, template.parent()]):
                memory[name].append(round(sum(process.memory_info().rss for process in processes) / 2**20, 1))
            workers.append(len(workers_of(replica.server)))
    grown = {name: mib for name, mib in memory.items() if mib[-1] - mib[_SAMPLES // 2 - 1] > _FLAT_MIB}
    if max(workers) > 2 * _CALLERS:
        grown["workers"] = workers
    runs = sessions * _SAMPLES * _RUNS_IN_A_SESSION
    return {"runs": runs, "resident MiB after each tenth": memory, "workers": workers}, grown


PARTS = {part.__name__: part for part in (kills, mixed, rolling_restarts, cancels)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--seed", default=lambda: random.randrange(10**6), type=int, help="Seeds the clients and faults."
)
@click.option("--scale", default=1, type=click.FloatRange(0.01), help="Multiplies the work.")
def main(parts, seed, scale):
    """Runs the named parts, or all. The folder of a part that fails is kept."""
    failed = False
    for name in parts or PARTS:
        folder, start = Path(tempfile.mkdtemp(prefix=f"runcontrol-{name}-")), time.monotonic()
        figures, problems = PARTS[name](folder, seed, scale)
        report = {"part": name, "seed": seed, "seconds": round(time.monotonic() - start), **figures}
        click.echo(json.dumps(report))
        if problems:
            failed = True
            click.echo(f"FAILED, see {folder}: {json.dumps(problems, indent=2)}")
        else:
            shutil.rmtree(folder)
    sys.exit(failed)


if __name__ == "__main__":
    main()
