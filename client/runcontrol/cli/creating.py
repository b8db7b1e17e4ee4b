"""The command that makes a session."""

import json
from typing import IO, Any

import click

from runcontrol.cli import terminal
from runcontrol.cli.options import connected, json_option
from runcontrol.client import Client
from runcontrol.inputs import MAX_REQUEST_BYTES

# JSON carries files in base64, and may escape text.
_LARGEST_FILE = 2 * MAX_REQUEST_BYTES


@click.command()
@click.argument("session_id", metavar="[SESSION]", default="")
@click.option("--agent", default="", metavar="NAME", help="Required if the server has several.")
@click.option("--user", "user_id", default="", metavar="ID", help="The session's end user.")
@click.option(
    "--messages",
    "file",
    type=click.File("rb"),
    help="Earlier messages: a JSON array, or one a line as `messages --json` prints them. - reads stdin.",
)
@json_option
@connected
def create(
    client: Client, session_id: str, agent: str, user_id: str, file: IO[bytes] | None, as_json: bool
) -> None:
    """Make a session, with any earlier messages, and print its id."""
    messages = _read(file) if file else []
    session = client.create_session(session_id, agent=agent, user_id=user_id, messages=messages)
    if as_json:
        terminal.emit(session)
    else:
        terminal.say(session.session_id)


def _read(file: IO[bytes]) -> list[Any]:
    data, place = file.read(_LARGEST_FILE + 1), "the file"
    if len(data) > _LARGEST_FILE:
        raise click.BadParameter("the file is larger than 64 MiB", param_hint="--messages")
    try:
        text = data.decode(json.detect_encoding(data))
        if text.lstrip().startswith("["):
            return list(json.loads(text))
        messages = []
        for number, line in enumerate(text.split("\n"), 1):
            place = f"line {number}"
            messages += [json.loads(line)] if line.strip() else []
        return messages
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{place} is not JSON: {error}", param_hint="--messages") from None
