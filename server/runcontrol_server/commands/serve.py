"""`runcontrol serve`."""

import math
import os
from pathlib import Path
from typing import Any

import click

from runcontrol.cli.parameters import FILE, Decorator, Number, from_env
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.settings import Listen, Settings, claim_rule, host_name, http_url, origin
from runcontrol_server.system import garbage


def option(name: str, help: str, **details: Any) -> Decorator:
    return from_env(name, help=help, show_default=True, **details)


def _price(text: str) -> tuple[str, tuple[float, float]]:
    model, _, rates = text.rpartition("=")
    try:
        numbers = [float(rate) for rate in rates.split(",")] if model else []
    except ValueError:
        numbers = []
    if len(numbers) != 2 or not all(0 <= number < math.inf for number in numbers):
        raise ValueError(f"{text!r} is not MODEL=INPUT,OUTPUT")
    return model.strip(), (numbers[0], numbers[1])


_COUNT = click.IntRange(0, 2**32 - 1)
_POSITIVE = click.IntRange(1)
db_option = option(
    "--db", "A SQLite file, or a postgresql:// URL.", default="runcontrol.db", metavar="LEDGER"
)


@click.command()
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True, envvar="RUNCONTROL_TARGETS")
@option("--listen", "The gRPC address.", default="127.0.0.1:50051", type=Listen.parse, metavar="HOST:PORT")
@option(
    "--http",
    "Also serve AG-UI, ADK's REST API, Connect and the console here.",
    type=Listen.parse,
    metavar="HOST:PORT",
)
@option(
    "--allow-host",
    "A name that HTTP requests may use for this server, besides localhost and IP addresses.",
    multiple=True,
    type=host_name,
    metavar="NAME",
)
@option(
    "--allow-origin",
    "Another site whose pages may call the HTTP server.",
    multiple=True,
    type=origin,
    metavar="ORIGIN",
)
@option(
    "--trust-network", "Allow an address other than loopback without TLS or authentication.", is_flag=True
)
@option("--tls-cert", "Serve gRPC and HTTP over TLS, with this PEM certificate chain.", type=FILE)
@option("--tls-key", "Its private key.", type=FILE)
@option("--tls-client-ca", "Require client certificates from these authorities.", type=FILE)
@option("--auth-file", "A TOML file of callers, with their tokens or certificates.", type=FILE)
@option("--jwks", "Accept JWTs that are signed with these keys.", default="", metavar="URL|FILE")
@option("--jwt-issuer", "The iss that a JWT must have.", default="")
@option("--jwt-audience", "The aud that a JWT must have.", default="")
@option("--jwt-tenant-claim", "The claim that names a JWT's tenant, or none.", default="tenant")
@option(
    "--jwt-user-claim",
    "The claim that names a JWT's end user: sub unless it is set, or none if JWTs belong to services.",
    default="",
)
@option(
    "--jwt-write-scope", "A JWT without this scope is read-only: runcontrol:write unless set.", default=""
)
@option(
    "--jwt-writer",
    "In place of a scope: a JWT with this value in this claim may write. Unlisted JWTs are refused.",
    multiple=True,
    type=claim_rule,
    metavar="CLAIM=VALUE",
)
@option("--jwt-reader", "The same for reading.", multiple=True, type=claim_rule, metavar="CLAIM=VALUE")
@option(
    "--health", "Also serve gRPC health checks here, without TLS.", type=Listen.parse, metavar="HOST:PORT"
)
@option("--metrics", "Serve Prometheus metrics here.", type=Listen.parse, metavar="HOST:PORT")
@option(
    "--otlp-endpoint",
    "Send traces here, by OTLP. The standard OTEL_* variables apply.",
    default="",
    type=http_url,
    metavar="URL",
)
@option(
    "--log-format",
    "With auto, text on a terminal and JSON elsewhere.",
    default="auto",
    type=click.Choice(["auto", "json", "text"]),
)
@option(
    "--log-level",
    "The least that is logged.",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
)
@option("--log-content", "Log exceptions in full, though they can quote prompts and secrets.", is_flag=True)
@db_option
@option("--reload", "For development: give new runs the agents' code as it is saved.", is_flag=True)
@option("--workers", "Idle workers to keep ready.", default=min(os.cpu_count() or 1, 4), type=_POSITIVE)
@option("--max-workers", "Workers at most. Unless it is set, only memory limits them.", type=_POSITIVE)
@option(
    "--max-run-memory",
    "MiB that a run may take, with its processes. Unless it is set, half of what the server may use.",
    type=click.IntRange(16),
    metavar="MIB",
)
@option(
    "--session-idle",
    "Seconds after a session's last run at which what it has left running is ended.",
    default=1800,
    type=Number(0),
)
@option(
    "--isolation",
    "Whether each run has a worker to itself, or runs share workers.",
    default="process",
    type=click.Choice(["process", "shared"]),
)
@option(
    "--timeout",
    "A run's default timeout, in seconds.",
    default=3600,
    type=Number(0, limits.TIMEOUT_SECONDS, min_open=True),
)
@option("--max-tokens", "A run's default token limit; 0 for none.", default=0, type=_COUNT)
@option("--max-tool-calls", "A run's default limit of tool calls; 0 for none.", default=0, type=_COUNT)
@option("--max-cost-usd", "A run's default cost limit; 0 for none.", default=0, type=Number(0))
@option(
    "--price",
    "A model's US dollars for a million input and output tokens.",
    multiple=True,
    type=_price,
    metavar="MODEL=IN,OUT",
)
@option(
    "--streaming",
    "What StartRun sends by default. With auto, tokens unless the agent can check or rewrite its replies.",
    default="auto",
    type=click.Choice(["auto", "tokens", "messages"]),
)
@option(
    "--user-setting",
    "A key of a run's settings that a caller who is tied to an end user may set.",
    multiple=True,
    metavar="KEY",
)
@option(
    "--user-history",
    "Let a caller who is tied to an end user give a new session a history, which the agent believes.",
    is_flag=True,
)
@option("--max-active-runs", "Refuse new runs past this many.", default=10_000, type=_POSITIVE)
@option(
    "--max-tenant-runs",
    "Queue a tenant's runs past this many at once. Unless it is set, each leaves room for the others.",
    type=_POSITIVE,
)
@option("--max-queue", "Queued runs in one session.", default=100, type=click.IntRange(0, 200))
@option(
    "--max-in-flight",
    "MiB of large requests in memory at once. The room for responses and transcripts follows from it.",
    default=64,
    type=click.IntRange(16),
    metavar="MIB",
)
@option(
    "--drain",
    "Seconds that a step under way, or a run that cannot be handed over, gets to finish at shutdown.",
    default=25,
    type=Number(0),
)
@option(
    "--undo-timeout", "Seconds that each undo action may take.", default=30, type=Number(0, min_open=True)
)
@option("--heartbeat", "Seconds between a quiet stream's heartbeats.", default=10, type=Number(0.01))
@option(
    "--webhook",
    "POST here whenever a run ends or needs input, signed as Standard Webhooks.",
    default="",
    type=http_url,
    metavar="URL",
)
@option(
    "--webhook-secret-file",
    "Its secrets, one a line, which can change while it runs. Or set RUNCONTROL_WEBHOOK_SECRET.",
    type=FILE,
)
@option(
    "--keep-endings",
    "Seconds for which a cursor of WatchEndings stays good, and the webhook retries a delivery.",
    default=7 * 24 * 3600,
    type=Number(1, 10 * 365 * 24 * 3600),
)
@option("--adk-memory", "The URI of a memory service for ADK agents.", default="", metavar="URI")
@option("--adk-auto-create-session", "Let ADK's /run and /run_sse make a missing session.", is_flag=True)
@option(
    "--workspaces",
    "Give each session a folder in this one, which is its runs' current folder and follows its rewinds.",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    metavar="FOLDER",
)
@option(
    "--workspace-template",
    "A folder that each new workspace is a copy of.",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="FOLDER",
)
@option(
    "--workspace-ignore",
    "A gitignore pattern of paths that snapshots and rewinds leave alone. It follows those for common "
    "dependencies and caches, so !PATTERN takes one of them back.",
    multiple=True,
    metavar="PATTERN",
)
@option("--max-workspace-files", "Files, folders and links in a workspace.", default=100_000, type=_POSITIVE)
@option(
    "--max-workspace-size", "MiB in a workspace.", default=512, type=click.IntRange(1, 768), metavar="MIB"
)
def serve(**options: Any) -> None:
    """Serve agents.

    A TARGET is module:attribute or file.py:attribute, optionally after NAME=, where the attribute is an
    agent or a function that returns one; or an ADK agent's folder, a folder of those, or a langgraph.json.
    """
    # gRPC reads this when it is imported. It would log its own version of a start-up error.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    garbage.expect_imports()
    import uvloop

    from runcontrol_server import server
    from runcontrol_server.telemetry import logs

    settings = Settings(**options)
    is_watched_by_developer = settings.is_local_and_open and os.isatty(2)
    logs.choose(settings.log_format, settings.log_level, settings.log_content, is_watched_by_developer)
    try:
        uvloop.run(server.serve(settings))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
