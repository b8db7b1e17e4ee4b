"""The commands that find sessions and name them, and the one that says who the caller is."""

import itertools
import warnings

import click

from runcontrol.cli import describe, terminal
from runcontrol.cli.listing import agent_option, emit_all, page_size, user_option
from runcontrol.cli.options import connected, json_option
from runcontrol.client import Client

_limit = click.option(
    "--limit", "-n", type=click.IntRange(0), default=30, show_default=True, metavar="N",
    help="Only the first N. 0 shows all.",
)  # fmt: skip


@click.command()
@click.argument("words", nargs=-1, required=True)
@agent_option
@user_option
@_limit
@json_option
@connected
def search(
    client: Client, words: tuple[str, ...], agent: str, user_id: str, limit: int, as_json: bool
) -> None:
    """Find sessions by their words or their id.

    A session matches if its title and conversation have all the WORDS, or if its id, or the last part of
    that, begins with them.
    """
    found = client.search_sessions(" ".join(words), agent=agent, user_id=user_id, page_size=page_size(limit))
    with warnings.catch_warnings(record=True, action="default") as caught:
        matches = list(itertools.islice(found, limit or None))
        has_more = next(found, None) is not None
    if as_json:
        emit_all(matches)
    elif matches:
        terminal.table(
            ["SESSION", "USER", "CHANGED", "TITLE", "MATCH"],
            (
                [
                    match.session.session_id,
                    match.session.user_id,
                    describe.when(match.session.update_time),
                    describe.short(match.session.title, 40),
                    match.excerpt,
                ]
                for match in matches
            ),
        )
    else:
        terminal.note("No session matches.")
    if has_more:
        terminal.note(f"Showing the first {limit}. --limit 0 shows all.")
    for warning in caught or ():
        terminal.note(f"Note: {warning.message}.")


@click.command()
@agent_option
@user_option
@_limit
@json_option
@connected
def inbox(client: Client, agent: str, user_id: str, limit: int, as_json: bool) -> None:
    """List what waits for input, the longest wait first."""
    found = client.list_inbox(agent=agent, user_id=user_id, page_size=page_size(limit))
    sessions = list(itertools.islice(found, limit or None))
    if as_json:
        emit_all(sessions)
    elif sessions:
        terminal.table(
            ["SESSION", "AGENT", "USER", "SINCE", "TITLE", "ASKS"],
            (
                [
                    session.session_id,
                    session.agent,
                    session.user_id,
                    describe.when(session.wait_time),
                    describe.short(session.title, 40),
                    describe.short(describe.interrupt(asked), 100),
                ]
                for session in sessions
                for asked in session.open_interrupts
            ),
        )
    is_cut = next(found, None) is not None
    count = client.count_inbox(agent=agent, user_id=user_id) if is_cut else len(sessions)
    if is_cut or not as_json:
        cut = f" Showing the first {limit}. --limit 0 shows all." if is_cut else ""
        terminal.note(f"Waiting for input: {describe.count(count, 'session')}.{cut}")


@click.command()
@click.argument("session_id", metavar="SESSION")
@click.argument("text", metavar="TITLE")
@json_option
@connected
def title(client: Client, session_id: str, text: str, as_json: bool) -> None:
    """Set a session's title.

    An empty TITLE goes back to the one that its first message gives.
    """
    session = client.set_title(session_id, text)
    if as_json:
        terminal.emit(session)
    else:
        terminal.say(session.title)


@click.command()
@json_option
@connected
def whoami(client: Client, as_json: bool) -> None:
    """Say who you are to the server, and what you may do."""
    caller = client.get_caller()
    if as_json:
        terminal.emit(caller)
        return
    whose = f"the sessions of user {caller.user_id}" if caller.user_id else "every user's sessions"
    rows = [
        ("Name", caller.name or "(anonymous)"),
        ("Tenant", caller.tenant),
        ("May", f"{'read' if caller.read_only else 'read and change'} {whose}"),
        ("Settings", ", ".join(caller.user_settings)),
    ]
    for name, value in rows:
        if value:
            terminal.say(f"{name:<11}{value}")
