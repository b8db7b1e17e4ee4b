"""`runcontrol ledger`."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

import click

from runcontrol.cli import terminal
from runcontrol_server.commands.serve import db_option
from runcontrol_server.contract.errors import StartupError

if TYPE_CHECKING:
    from runcontrol_server.ledger.admin.connection import AdminConnection

T = TypeVar("T")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _age(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)
    if not match:
        raise ValueError(f"{text!r} is not a number and a unit (s, m, h, d or w), such as 90d")
    return float(match[1]) * _UNITS[match[2]]


def _tenant(text: str) -> str:
    from runcontrol_server.edges.auth.identity import checked

    return checked("a tenant", text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _with_ledger(location: str, work: Callable[["AdminConnection"], Awaitable[T]]) -> T:
    # The ledger's modules are slow to import, and `runcontrol --help` imports this one.
    from runcontrol_server.ledger.admin.opening import admin_connection

    async def connect_and_work() -> T:
        async with admin_connection(location) as connection:
            return await work(connection)

    return _run(connect_and_work())


def _run(work: Coroutine[Any, Any, T]) -> T:
    from google.protobuf.message import DecodeError

    from runcontrol_server.ledger.database import Conflict, Damaged, LedgerFailed

    # The writer logs the error that is reported here.
    logging.getLogger("runcontrol.ledger").addHandler(logging.NullHandler())
    try:
        return asyncio.run(work)
    except BrokenPipeError:
        raise  # click ends quietly on this.
    except (StartupError, OSError) as error:
        raise click.ClickException(terminal.line(str(error))) from None
    except (Conflict, Damaged, LedgerFailed, DecodeError) as error:
        raise click.ClickException(terminal.line(f"The ledger failed: {error}")) from None


async def _copy(connection: "AdminConnection", target: str, is_backup: bool) -> None:
    from runcontrol_server.ledger.admin.copy import copy

    copied = await copy(connection, target, is_backup)
    terminal.say(f"Copied {_count(copied['sessions'], 'session')} with {_count(copied['runs'], 'run')}")


@click.group()
def ledger() -> None:
    """Copy, back up, verify, prune or upgrade a ledger, or import ADK's sessions into it.

    These commands open the database themselves, and need no server.
    """


@ledger.command()
@click.argument("target")
@db_option
def copy(target: str, db: str) -> None:
    """Move to another database, or restore a backup.

    TARGET is the postgresql:// URL of an empty database, or a new SQLite file. It gets all of the ledger
    or none. Stop the ledger's servers first.
    """

    async def work(connection: "AdminConnection") -> None:
        if await connection.is_served():
            raise StartupError(
                f"{connection.where} is being served, so the copy would fall behind. "
                "Stop its servers first, or take a `runcontrol ledger backup`"
            )
        await _copy(connection, target, is_backup=False)

    _with_ledger(db, work)


@ledger.command()
@click.argument("file")
@db_option
def backup(file: str, db: str) -> None:
    """Save a ledger to a new SQLite FILE while its servers go on.

    The file shows one moment, has the ledger's own format, and can be served as it is.
    """
    if "://" in file:
        raise click.BadParameter(
            "a backup is a file. `runcontrol ledger copy` takes a URL", param_hint="FILE"
        )
    _with_ledger(db, lambda connection: _copy(connection, file, is_backup=True))


@ledger.command()
@db_option
def verify(db: str) -> None:
    """Check every row, replay every session, and report what is damaged.

    It changes nothing, and servers can go on. The exit status is 1 if it finds damage.
    """
    from runcontrol_server.ledger.admin.verify import verify

    counts = Counter[str]()

    async def work(connection: "AdminConnection") -> None:
        async for finding in verify(connection, counts):
            counts["problems"] += 1
            terminal.say(finding)

    _with_ledger(db, work)
    checked = ", ".join(_count(counts[f"{noun}s"], noun) for noun in ("session", "run", "event"))
    terminal.say(f"Checked {checked}: {_count(counts['problems'], 'problem')}")
    if counts["problems"]:
        raise SystemExit(1)


@ledger.command()
@click.option(
    "--older-than",
    help="Time since a session last changed, as in 90d.",
    required=True,
    type=_age,
    metavar="AGE",
)
@click.option("--include-waiting", help="Erase sessions with open interrupts too.", is_flag=True)
@click.option("--include-remembered", help="Erase sessions that hold long-term memory too.", is_flag=True)
@click.option("--dry-run", help="List the sessions, and erase nothing.", is_flag=True)
@db_option
def prune(older_than: float, include_waiting: bool, include_remembered: bool, dry_run: bool, db: str) -> None:
    """Erase old sessions of every tenant, as DeleteSession would.

    A session with an active or queued run is always kept, and servers can go on.
    """
    from runcontrol_server.ledger.admin.prune import prune

    counts, verb = Counter[str](), "Would erase" if dry_run else "Erased"

    async def work(connection: "AdminConnection") -> None:
        async for idle in prune(connection, older_than, include_waiting, include_remembered, dry_run):
            if idle.kept:
                counts["kept"] += 1
                terminal.say(f"Kept {idle.address}: {idle.kept.value}")
            else:
                counts.update(erased=1, size=idle.size)
                terminal.say(f"{verb} {idle.address}")

    _with_ledger(db, work)
    erased = f"{_count(counts['erased'], 'session')} ({counts['size'] / 2**20:,.1f} MiB)"
    terminal.say(f"{verb} {erased} in all; {_count(counts['kept'], 'old session')} kept")


@ledger.command()
@db_option
def upgrade(db: str) -> None:
    """Bring a ledger to this release's format, as `serve` does when it starts.

    Stop the ledger's servers first. Earlier releases cannot open it afterwards.
    """
    from runcontrol_server.ledger.database import FORMAT
    from runcontrol_server.ledger.ledger import Ledger

    async def work(connection: "AdminConnection") -> None:
        if await connection.format() < FORMAT:
            await (await Ledger.open(db)).close()
        terminal.say(f"{connection.where} has ledger format {FORMAT}")

    _with_ledger(db, work)


@ledger.command("import-adk")
@click.argument("uri")
@click.option(
    "--artifacts",
    help="What `adk api_server` had as --artifact_service_uri. Those in a .adk folder are found without it.",
    metavar="URI",
)
@click.option("--tenant", help="The tenant that gets the sessions.", type=_tenant, metavar="NAME")
@click.option(
    "--again",
    help="Import this session although it was deleted here. Repeatable.",
    multiple=True,
    metavar="APP/USER/ID",
)
@click.option("--dry-run", help="Read and check every session, and store nothing.", is_flag=True)
@db_option
def import_adk(
    uri: str, artifacts: str | None, tenant: str | None, again: tuple[str, ...], dry_run: bool, db: str
) -> None:
    """Import the sessions of `adk api_server`.

    URI is what it had as --session_service_uri, or without that its folder of agents. The store is only
    read. Run this again to go on after a stop, or to take what is new. Servers of both kinds can go on.
    The exit status is 1 if something was skipped.
    """
    if not (find_spec("sqlalchemy") and find_spec("google.adk")):
        raise click.ClickException("This command needs ADK: pip install 'runcontrol[adk]'")
    from runcontrol_server.commands.importing.command import import_adk

    try:
        counts = _run(import_adk(uri, artifacts, db, tenant or "", dry_run, frozenset(again)))
    except KeyboardInterrupt:
        terminal.note("Stopped. The same command goes on from here")
        raise SystemExit(130) from None
    terminal.say(
        f"{'Would import' if dry_run else 'Imported'} {_count(counts['events'], 'event')} as "
        f"{_count(counts['runs'], 'run')}: {_count(counts['new'], 'new session')}, "
        f"{counts['updated']:,} updated, {counts['unchanged']:,} unchanged, {counts['skipped']:,} skipped"
        + (f", {counts['deleted']:,} deleted here" if counts["deleted"] else "")
    )
    if counts["skipped"]:
        raise SystemExit(1)
