"""What the commands that rewind share about undo actions."""

import shlex
from collections.abc import Iterable

import click

from runcontrol.cli import terminal
from runcontrol.v1 import ledger_pb2 as ledger

keep_option = click.option("--keep-effects", is_flag=True, help="Rewind without running undo actions.")


def runs_left_to_undo(effects: Iterable[ledger.Effect]) -> list[str]:
    """The runs with an action that has failed or was kept, in the order to undo them: newest first."""
    left = [effect.run_id for effect in effects if effect.undo in (ledger.UNDO_POSSIBLE, ledger.UNDO_FAILED)]
    return list(dict.fromkeys(reversed(left)))


def offer_to_undo(session_id: str, effects: Iterable[ledger.Effect]) -> None:
    for run_id in runs_left_to_undo(effects):
        command = shlex.join(["runcontrol", "rewind", session_id, "--undo", run_id])
        terminal.note(f"Take back what is left with: {command}", "yellow")
