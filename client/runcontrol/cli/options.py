"""What every client command shares: the connection, errors and exit codes."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

# gRPC's core reads this once, and otherwise logs each failed handshake among the command's own output.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from runcontrol import errors
from runcontrol._connection import DEFAULT_ADDRESS
from runcontrol.cli import terminal
from runcontrol.cli.parameters import FILE, Decorator, Number, from_env
from runcontrol.client import Client
from runcontrol.security import Tls

EXIT_CODES = {"failed": 1, "cancelled": 3, "input_required": 4}
INTERRUPTED = 130

SECONDS: dict[str, Any] = {"type": Number(0), "metavar": "SECONDS"}


def stack(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(
        lambda inner, outer: outer(inner), reversed(decorators), function
    )


def parse_json(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not allowed")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def parse_object(text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text), dict):
        raise ValueError("not a JSON object")
    return value


def _labels(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r} is given two values")
    return labels


def label_option(help: str) -> Decorator:
    return click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help=help)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")

_connection_options = stack(
    from_env(
        "--address", default=DEFAULT_ADDRESS, show_default=True, metavar="HOST:PORT", help="The server."
    ),
    from_env("--token", help="A bearer token. Other users can see arguments, so prefer the variable."),
    from_env("--tls", is_flag=True, help="Use TLS. --ca, --client-cert and --server-name imply it."),
    from_env("--ca", type=FILE, help="The authorities to trust."),
    from_env("--client-cert", type=FILE, help="The certificate for mutual TLS."),
    from_env("--client-key", type=FILE, help="Its private key."),
    from_env("--server-name", metavar="NAME", help="The name on the server's certificate."),
    from_env("--allow-plaintext-token", is_flag=True, help="Send the token to another machine without TLS."),
    from_env("--reconnect", **SECONDS, default=0, help="How long to retry when the server is unavailable."),
)


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the connection options, and a Client as its first argument."""

    # Applied first, so that these options come after the command's own in its help.
    @_connection_options
    @functools.wraps(command)
    def wrapper(
        address: str,
        token: str | None,
        tls: bool,
        ca: Path | None,
        client_cert: Path | None,
        client_key: Path | None,
        server_name: str | None,
        allow_plaintext_token: bool,
        reconnect: float,
        **arguments: Any,
    ) -> None:
        try:
            settings = Tls(ca=ca, cert=client_cert, key=client_key, server_name=server_name or "")
            with Client(
                address,
                token=token and token.strip(),
                tls=settings if tls or settings != Tls() else False,
                allow_plaintext_token=allow_plaintext_token,
                reconnect=reconnect,
            ) as client:
                command(client, **arguments)
        except BrokenPipeError:
            raise  # click ends quietly on this.
        except (errors.RunControlError, ValueError, OSError) as error:
            sys.exit(report(error, address, arguments.get("as_json", False)))
        except (KeyboardInterrupt, EOFError, click.Abort):
            sys.exit(INTERRUPTED)

    return wrapper


def report(error: Exception, address: str = "", as_json: bool = False) -> int:
    """Prints an error, and returns its exit code."""
    if isinstance(error, UnicodeError):
        error = errors.InvalidArgument("the text, a file's name or another argument is not valid UTF-8")
    elif not isinstance(error, errors.RunControlError):
        error = errors.InvalidArgument(str(error))
    message = " ".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, errors.Unavailable) and not error.reason:
        message = f"no answer from {address or 'the server'}: {message}"
    if as_json:
        details = {"code": error.code, "reason": error.reason, "message": message, "metadata": error.metadata}
        click.echo(json.dumps({"error": details}), err=True)
    else:
        terminal.note(f"Error: {message}" + (f" ({error.reason})" if error.reason else ""), "red")
    return error.exit_code
