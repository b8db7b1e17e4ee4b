"""RunControl beside each peer, in turn, on the same agent and the same work."""

import json
import os
import statistics
import subprocess
from contextlib import closing
from functools import partial

from bench import servers
from bench.chart import write_chart
from bench.measure import figure, print_table
from bench.servers import ADK_AGENTS, PLAIN, REAL
from tests.harness import ROOT, Postgres

NAMES = {
    "load": "Load, runs/s",
    "cpu": "Load CPU, ms/run",
    "turn": "Turn, ms",
    "cancel": "Cancel with rewind, ms",
    "deep turn": "Deep turn, ms",
    "deep rewind": "Deep rewind, ms",
}
SIDES = ["RunControl", "`--isolation shared`"]


def _measure(server, workloads, more_pids=()):
    with server as running:
        pids = ",".join(map(str, [running.pid, *more_pids]))
        command = [running.python, "-m", "bench.workloads", running.client, running.address, pids, *workloads]
        output = subprocess.run(
            command, cwd=ROOT, env=os.environ | running.env, check=True, stdout=subprocess.PIPE
        ).stdout
        return json.loads(output)


class Results:
    """What one side has measured in all rounds."""

    def __init__(self, rounds):
        self._rounds = rounds

    def __contains__(self, key):
        return key in self._rounds[0]

    def median(self, key):
        return statistics.median(each[key][0] for each in self._rounds)

    def cell(self, key, with_memory=True):
        values, memory = zip(*(each[key] for each in self._rounds), strict=True)
        text = f"{figure(self.median(key))} ({figure(min(values))}-{figure(max(values))})"
        return f"{text} in {statistics.median(memory):,.0f} MiB" if with_memory else text


def _in_turn(rounds, ours, others, workloads, more_pids=()):
    """`ours` takes an isolation and the others nothing. Each gives a server."""
    sides = [partial(ours, "process"), partial(ours, "shared"), *others]
    measured = [[_measure(side(), workloads, more_pids) for side in sides] for _ in range(rounds)]
    return [Results(side) for side in zip(*measured, strict=True)]


def _verdict(target, is_met):
    return f"{target}, {'met' if is_met else 'MISSED'}"


def _ratios(title, results, targets):
    """Prints the table, and gives the chart's bars."""
    *ours, peer = results
    rows, bars = [], []
    for key, name in NAMES.items():
        if key in peer:
            ratios = [(side.median(key) / peer.median(key)) ** (1 if key == "load" else -1) for side in ours]
            verdict = _verdict(f"{targets[key]}x", ratios[0] >= targets[key]) if key in targets else ""
            cells = [side.cell(key, with_memory=key != "cpu") for side in results]
            rows.append([name, *cells, "; ".join(f"{figure(ratio)}x" for ratio in ratios), verdict])
            bars.append((f"{title}: {name.rpartition(',')[0]}", ratios[0]))
    print_table(title, ["Work", *SIDES, "Peer", "Better by", "Target"], rows)
    return bars


def adk(
    rounds, url, app="weather", title="ADK, adk api_server", workloads=("turn", "cancel", "load", "deep")
):
    ours = partial(servers.runcontrol, ADK_AGENTS / app, url)
    results = _in_turn(rounds, ours, [partial(servers.adk, app, url)], workloads)
    print(f"\nThe control plane's CPU for a turn, ms (target: 3): {results[0].cell('turn cpu', False)}")
    return _ratios(title, results, {"load": 3, "turn": 1.5, "cancel": 3, "deep turn": 2.5})


def adk_observed(rounds, url):
    return adk(rounds, url, "observed", "ADK with a callback, adk api_server", ("turn", "load"))


def adk_rest(rounds, url):
    ours = partial(servers.runcontrol_as_adk, "weather", url)
    results = _in_turn(rounds, ours, [partial(servers.adk, "weather", url)], ("turn", "cancel", "load"))
    return _ratios("ADK's REST API, adk api_server", results, {"load": 2})


def _on_postgres(rounds, target, url, peers, workloads):
    """Each of `peers` takes a database. Its work counts as the server's."""
    with closing(Postgres()) as postgres:
        pids = [int((postgres.folder / "data" / "postmaster.pid").read_text().split()[0])]

        def ours(isolation):
            return servers.runcontrol(target, url, isolation, db=postgres.new_database())

        others = [lambda peer=peer: peer(postgres.new_database()) for peer in peers]
        return _in_turn(rounds, ours, others, workloads, pids)


def aegra(rounds, url):
    results = _on_postgres(rounds, REAL["LangGraph"], url, [partial(servers.aegra, url)], ("turn", "load"))
    return _ratios("LangGraph, Aegra", results, {"load": 3})


def a2a(rounds, url):
    ours = partial(servers.runcontrol, PLAIN, url)
    results = _in_turn(rounds, ours, [servers.a2a], ("plain_turn", "plain_load"))
    return _ratios("Plain agent, a2a-sdk", results, {"load": 10, "turn": 2})


def dbos(rounds, url):
    peers = [partial(servers.dbos, url), lambda _: servers.alone("Pydantic AI", url)]
    *durable, alone = results = _on_postgres(rounds, REAL["Pydantic AI"], url, peers, ["calls"])
    costs = [side.median("calls") - alone.median("calls") for side in durable]
    rows = [
        ["A run of 20 tool calls, ms", *(side.cell("calls") for side in results), ""],
        ["Added, ms", *costs, "", _verdict("Half", costs[0] <= costs[-1] / 2)],
    ]
    print_table("Pydantic AI, DBOS", ["Work", *SIDES, "DBOS", "The agent alone", "Target"], rows)
    return []


def runners(rounds, url):
    rows = []
    for name, target in REAL.items():
        ours = partial(servers.runcontrol, target, url)
        *hosted, alone = results = _in_turn(rounds, ours, [partial(servers.alone, name, url)], ["turn"])
        added = [side.median("turn") - alone.median("turn") for side in hosted]
        cells = [side.cell("turn") for side in results]
        rows.append([name, *cells, "; ".join(map(figure, added)), _verdict(3, added[0] <= 3)])
    print_table("A turn, ms", ["Framework", *SIDES, "Its own runner", "Added", "Target"], rows)
    return []


CASES = [adk, adk_rest, adk_observed, aegra, a2a, dbos, runners]


def main(cases, rounds, chart):
    print(f"Figures are the median (lowest-highest) of {rounds} rounds.")
    with servers.provider() as url:
        bars = [bar for case in cases for bar in case(rounds, url)]
    if chart:
        write_chart(chart, bars)
