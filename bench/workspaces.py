"""What a workspace of 10,000 files adds to a turn, and what a rewind of ten of them takes."""

import statistics
import tempfile
import time
from pathlib import Path

from bench.measure import cpu_seconds, print_table
from bench.servers import default_server
from tests.workspaces.support import AGENT, Desk

_FILES, _ROUNDS = 10_000, 20


def _name(number):
    return f"package{number // 500}/module{number // 20}/file{number}.py"


def _milliseconds(server, action, prepare=lambda: None):
    """The median on the clock, and the mean CPU time of the server and its workers, which comes in ticks."""
    clock, work = [], []
    for _ in range(_ROUNDS):
        prepared, cpu, began = prepare(), cpu_seconds(server.process.pid), time.perf_counter()
        action(prepared)
        clock.append(time.perf_counter() - began)
        work.append(cpu_seconds(server.process.pid) - cpu)
    return statistics.median(clock) * 1000, statistics.mean(work) * 1000


def _measure(folder, *options):
    ten = "; ".join(f"echo $RANDOM >> {_name(number)}" for number in range(0, _FILES, _FILES // 10))
    with default_server(AGENT, *options) as server:
        desk = Desk(server, folder)
        desk.run("true")
        turn = _milliseconds(server, lambda _: desk.run("true"))
        rewind = _milliseconds(
            server,
            lambda run_id: desk.rewind(before_run_id=run_id),
            lambda: desk.run(ten if options else "true"),
        )
    return *turn, *rewind


async def workspaces():
    with tempfile.TemporaryDirectory() as scratch:
        folder, template = Path(scratch, "workspaces"), Path(scratch, "template")
        for number in range(_FILES):
            (path := template / _name(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"value = {number}\n" * 100)
        rows = [
            ("None", *_measure(folder)),
            (
                "10,000 files in 520 folders",
                *_measure(folder, "--workspaces", folder, "--workspace-template", template),
            ),
        ]
    header = "Workspace", "A turn with one call, ms", "Its CPU, ms", "Rewinding ten files, ms", "Its CPU, ms"
    print_table("Workspaces", header, rows)
