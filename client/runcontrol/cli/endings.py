"""`runcontrol endings`."""

import os
from functools import partial
from pathlib import Path

import click

from runcontrol.cli import describe, terminal
from runcontrol.cli.options import connected, json_option
from runcontrol.cli.parameters import identifier
from runcontrol.client import Client


def _save(path: Path, cursor: str) -> None:
    """A crash leaves the old cursor or the new one. An empty file would skip all that ends meanwhile."""
    fresh = path.with_name(f"{path.name}.new")
    with fresh.open("w") as file:
        file.write(f"{cursor}\n")
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)


@click.command()
@click.option("--cursor", type=identifier, metavar="CURSOR", help="Go on after this, which --json prints.")
@click.option("--from-start", is_flag=True, help="Begin with the oldest ending that the server keeps.")
@click.option(
    "--cursor-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the cursor in this file. If it has one, go on after that.",
)
@click.option("--user", type=identifier, metavar="ID", help="Only this end user's runs.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Exit after this many.")
@json_option
@connected
def endings(
    client: Client,
    cursor: str | None,
    from_start: bool,
    cursor_file: Path | None,
    user: str | None,
    limit: int | None,
    as_json: bool,
) -> None:
    """Follow the runs of all sessions as they end or come to need input."""
    save = None
    if cursor_file:
        cursor_file = cursor_file.expanduser()
        save = partial(_save, cursor_file)
        if not cursor and cursor_file.exists() and (cursor := cursor_file.read_text().strip()):
            from_start = False
    stream = client.watch_endings(cursor or "", from_start=from_start, user_id=user or "", on_cursor=save)
    for number, ending in enumerate(stream, 1):
        run = ending.run
        if as_json:
            terminal.emit(ending)
        else:
            kind = "deleted session" if ending.session_deleted else "session"
            terminal.say(f"Run {run.run_id} of {kind} {run.session_id}: {describe.ending(run)}")
        if number == limit:
            if save:
                save(ending.cursor)
            return
