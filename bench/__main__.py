from pathlib import Path

import click
import uvloop

from bench import (
    compare,
    finding,
    floor,
    histories,
    importing,
    interfaces,
    live,
    notifying,
    remembering,
    scale,
    startup,
    workers,
    workspaces,
)

PEERS = {case.__name__: case for case in compare.CASES}
CASES = {
    case.__name__: case
    for case in (
        *workers.CASES,
        *scale.CASES,
        floor.grpc_floor,
        startup.startup,
        importing.importing,
        *interfaces.CASES,
        *remembering.CASES,
        workspaces.workspaces,
        notifying.notifying,
        finding.finding,
        histories.histories,
        live.live,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*PEERS, *CASES]))
@click.option("--rounds", default=3, help="Rounds beside each peer.")
@click.option("--chart", type=Path, help="Write the ratios to this SVG file.")
def main(names, rounds, chart):
    """Run the named benchmarks, or all of them."""
    names = names or [*PEERS, *CASES]
    if peers := [PEERS[name] for name in names if name in PEERS]:
        compare.main(peers, rounds, chart)
    for name in names:
        if name in CASES:
            uvloop.run(CASES[name]())


main()
