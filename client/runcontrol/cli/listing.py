"""The commands that only read: runs, sessions, messages and agents."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

import click
from google.protobuf.message import Message

from runcontrol.cli import describe, terminal, tree
from runcontrol.cli.options import connected, json_option, label_option
from runcontrol.cli.parameters import Decorator
from runcontrol.client import Client
from runcontrol.result import Status
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

T = TypeVar("T")

_LARGEST_PAGE = 1000
agent_option = click.option("--agent", default="", metavar="NAME", help="Only this agent's.")
user_option = click.option("--user", "user_id", default="", metavar="ID", help="Only this end user's.")


def _limit(default: int) -> Decorator:
    help = "Only the newest N. 0 shows all."
    return click.option(
        "--limit", "-n", type=click.IntRange(0), default=default, show_default=True, metavar="N", help=help
    )


def page_size(limit: int) -> int:
    return min(limit + 1 if limit else _LARGEST_PAGE, _LARGEST_PAGE)


def _newest(items: Iterator[T], limit: int) -> Iterator[T]:
    yield from itertools.islice(items, limit or None)
    if next(items, None) is not None:
        terminal.note(f"Showing the newest {limit}. --limit 0 shows all.")


def emit_all(messages: Iterable[Message]) -> None:
    for message in messages:
        terminal.emit(message)


@click.command()
@click.argument("session_id", metavar="[SESSION]", default="")
@click.option("--status", type=click.Choice(get_args(Status)[1:]), help="Only those with this status.")
@click.option("--ended", is_flag=True, help="Only those that have ended, the latest to end first.")
@click.option("--waiting", is_flag=True, help="Only those that still wait for input.")
@agent_option
@user_option
@label_option("Only those with this label.")
@_limit(30)
@json_option
@connected
def runs(client: Client, session_id: str, limit: int, as_json: bool, **filters: Any) -> None:
    """List runs, or draw a session's as a tree.

    Rewound runs are included.
    """
    found = _newest(
        client.list_runs(session_id, include_rewound=True, page_size=page_size(limit), **filters), limit
    )
    if as_json:
        emit_all(found)
    elif session_id and not any(filters.values()):
        terminal.table(
            ["RUN", "STATUS", "CREATED", "INPUT"],
            (
                [
                    f"{lead} {run.run_id}",
                    describe.status(run),
                    describe.when(run.create_time),
                    _input(client, run),
                ]
                for lead, run in tree.lay_out(list(found)[::-1])
            ),
        )
    else:
        terminal.table(
            ["SESSION", "RUN", "AGENT", "STATUS", "CREATED", "USAGE"],
            (
                [
                    run.session_id,
                    run.run_id,
                    run.agent,
                    describe.status(run),
                    describe.when(run.create_time),
                    describe.usage(run.usage),
                ]
                for run in found
            ),
        )


def _input(client: Client, run: ledger.Run) -> str:
    if run.turn_run_id not in ("", run.run_id):
        return "(proceed)" if run.proceeds else "(resume)"
    first = next(client.list_messages(run.session_id, run.run_id, page_size=1), None)
    return (
        describe.short(first.text or first.data_json, 50) if first and first.role == ledger.ROLE_USER else ""
    )


@click.command()
@click.argument("session_id", metavar="[SESSION]", default="")
@agent_option
@user_option
@_limit(30)
@json_option
@connected
def sessions(client: Client, session_id: str, agent: str, user_id: str, limit: int, as_json: bool) -> None:
    """List sessions, or show one with its state."""
    if session_id:
        if agent or user_id:
            raise click.UsageError("give either SESSION or filters")
        (terminal.emit if as_json else _show)(client.get_session(session_id))
        return
    found = _newest(client.list_sessions(agent=agent, user_id=user_id, page_size=page_size(limit)), limit)
    if as_json:
        emit_all(found)
    else:
        terminal.table(
            ["SESSION", "AGENT", "USER", "DOING", "CHANGED", "TITLE"],
            (
                [
                    s.session_id,
                    s.agent,
                    s.user_id,
                    _doing(s),
                    describe.when(s.update_time),
                    describe.short(s.title, 50),
                ]
                for s in found
            ),
        )


def _doing(session: ledger.Session) -> str:
    doing = "running" if session.active_run_id else "input required" if session.open_interrupts else "idle"
    queued = len(session.queued_run_ids)
    return doing + (f", {queued} {'held' if session.queue_held else 'queued'}" if queued else "")


def _show(session: ledger.Session) -> None:
    rows = [
        ("Session", session.session_id),
        ("Title", session.title),
        ("Agent", session.agent),
        ("User", session.user_id),
        ("Doing", _doing(session)),
        ("Head", session.head_run_id),
        ("Changed", describe.when(session.update_time)),
        *(("Queued", run_id) for run_id in session.queued_run_ids),
        *(("Interrupt", f"{asked.id}: {describe.interrupt(asked)}") for asked in session.open_interrupts),
        *(("Artifact", describe.blob(blob)) for blob in session.artifacts),
        ("State", session.state_json),
    ]
    for name, value in rows:
        if value:
            terminal.say(f"{name:<11}{value}")


@click.command()
@click.argument("session_id", metavar="SESSION")
@click.argument("run_id", metavar="[RUN]", default="")
@_limit(0)
@json_option
@connected
def messages(client: Client, session_id: str, run_id: str, limit: int, as_json: bool) -> None:
    """Print a conversation, or one run's part of it."""
    found = client.list_messages(session_id, run_id, newest_first=bool(limit), page_size=page_size(limit))
    for message in reversed(list(_newest(found, limit))) if limit else found:
        (terminal.emit if as_json else print_message)(message)


def print_message(message: ledger.Message) -> None:
    role = describe.word(ledger.Role.Name(message.role), "ROLE_")
    lines = [
        *(message.text.split("\n") if message.text else ()),
        *([message.data_json] if message.data_json else ()),
        *(describe.blob(file) for file in message.files),
        *(f"→ {describe.call(call)}" for call in message.tool_calls),
        *([f"← {describe.result(message.tool_result)}"] if message.HasField("tool_result") else ()),
        *(["(restarted)"] if message.restarted else ["(incomplete)"] if message.incomplete else ()),
    ]
    # Indented, so that no text can pass for another speaker's.
    text = terminal.safe("\n".join(lines)).replace("\n", "\n" + " " * 11)
    click.echo(click.style(f"{role + ':':<11}", bold=True) + text)


@click.command()
@json_option
@connected
def agents(client: Client, as_json: bool) -> None:
    """List the agents that the server hosts."""
    hosted = client.list_agents()
    if as_json:
        emit_all(hosted)
    else:
        terminal.table(
            ["AGENT", "FRAMEWORK", "STREAMING", "CONTINUES", "LIVE", "DESCRIPTION"], map(_agent_row, hosted)
        )


def _agent_row(agent: api.Agent) -> list[str]:
    streaming = describe.word(api.Streaming.Name(agent.default_streaming), "STREAMING_")
    return [
        agent.name,
        agent.framework,
        streaming if agent.default_streaming else "",
        "yes" if agent.can_continue else "no",
        "yes" if agent.can_go_live else "no",
        describe.short(agent.description, 80),
    ]
