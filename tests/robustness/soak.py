"""The long trials of `make soak`."""

import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil

from runcontrol.v1 import ledger_pb2 as pb
from tests.acts import template_of, workers_of
from tests.agents.scripted import script
from tests.harness import AGENTS, Postgres, new_id
from tests.robustness.checks import violations
from tests.robustness.cluster import Database, replicas
from tests.robustness.trial import Trial, damage

_REPLICA_FAULTS = [
    "kill_server", "kill_worker", "pause_server", "freeze_server", "restart_database", "cut_listeners",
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


def _judge(trial, faults):
    history = trial.run(faults)
    problems = violations(history)
    if found := damage(trial.db):
        problems["verify"] = found
    if problems:
        (trial.folder / "servers.log").write_text(history.logs)
    return history.figures(), problems


def kills(folder, seed, scale):
    return _judge(Trial(folder, seed), ["kill_server", "kill_server", "kill_worker"] * round(100 * scale))


def three_replicas(folder, seed, scale):
    faults = _REPLICA_FAULTS * round(10 * scale)
    random.Random(seed).shuffle(faults)
    postgres = Postgres()
    try:
        return _judge(Trial(folder, seed, Database(postgres), clients=9, sessions=6), faults)
    finally:
        postgres.close()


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


PARTS = {part.__name__: part for part in (kills, three_replicas, cancels)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--seed", default=lambda: random.randrange(10**6), type=int, help="Seeds the clients and faults."
)
@click.option("--scale", default=1, type=click.FloatRange(0.1), help="Multiplies the work.")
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
