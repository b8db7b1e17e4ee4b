"""The commands that read a session's workspace: files, cat and changes."""

import codecs
import sys

import click

from runcontrol import diffs
from runcontrol.cli import describe, terminal
from runcontrol.cli.options import connected, json_option
from runcontrol.cli.parameters import identifier
from runcontrol.client import Client
from runcontrol.v1 import ledger_pb2 as ledger

_PAGE_SIZE = 1000
_COLORS = {"+": "green", "-": "red", "@": "cyan"}

_session = click.argument("session_id", metavar="SESSION")
_run = click.option(
    "--run", "run_id", type=identifier, metavar="RUN", help="As this run left it.  [default: the latest]"
)
_before = click.option("--before", is_flag=True, help="With --run: as that run found it.")


def _as_of(run_id: str | None, before: bool) -> str:
    if before and not run_id:
        raise click.UsageError("--before goes with --run")
    return run_id or ""


@click.command()
@_session
@click.argument("prefix", default="")
@_run
@_before
@json_option
@connected
def files(
    client: Client, session_id: str, prefix: str, run_id: str | None, before: bool, as_json: bool
) -> None:
    """List a session's files, or those whose paths begin with PREFIX."""
    run_id = _as_of(run_id, before)
    for entry in client.list_files(session_id, run_id, before=before, prefix=prefix, page_size=_PAGE_SIZE):
        if as_json:
            terminal.emit(entry)
        else:
            size = entry.size if entry.kind == ledger.FILE_KIND_FILE else "-"
            terminal.say(f"{entry.mode:04o} {size:>10}  {describe.file(entry)}")


@click.command()
@_session
@click.argument("path")
@_run
@_before
@connected
def cat(client: Client, session_id: str, path: str, run_id: str | None, before: bool) -> None:
    """Write one of a session's files to standard output.

    The bytes are exact, except at a terminal, where control characters are spelt out.
    """
    chunks = client.iter_file(session_id, path, _as_of(run_id, before), before=before)
    if sys.stdout.isatty():
        for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
            terminal.write(text)
    else:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


@click.command()
@_session
@click.argument("run_id", metavar="RUN")
@click.option("--diff", "with_diff", is_flag=True, help="Also show the lines that changed.")
@json_option
@connected
def changes(client: Client, session_id: str, run_id: str, with_diff: bool, as_json: bool) -> None:
    """List what a run changed in its session's files."""
    if with_diff and as_json:
        raise click.UsageError("--diff does not go with --json")
    for change in client.list_file_changes(session_id, run_id, page_size=_PAGE_SIZE):
        if as_json:
            terminal.emit(change)
            continue
        terminal.say(describe.file_change(change))
        if with_diff:
            _print_diff(client, session_id, run_id, change)


def _print_diff(client: Client, session_id: str, run_id: str, change: ledger.FileChange) -> None:
    def read(entry: ledger.FileEntry, before: bool) -> bytes:
        if entry.kind != ledger.FILE_KIND_FILE:
            return b""
        return client.read_file(session_id, entry, run_id, before=before)

    try:
        diffs.check_size(max(change.before.size, change.after.size))
        lines = diffs.unified(read(change.before, True), read(change.after, False))
    except diffs.NoDiff as reason:
        lines = [f"\\ {reason}"]
    for line in lines:
        click.secho(terminal.safe(line.replace("\r", "\\r")), fg=_COLORS.get(line[0]))
