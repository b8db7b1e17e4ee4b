"""The commands that follow runs: run, resume, proceed and watch."""

import contextlib
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import click

from runcontrol import errors, inputs
from runcontrol.cli import describe, effects, prompts, terminal
from runcontrol.cli.events import EventPrinter
from runcontrol.cli.options import (
    EXIT_CODES,
    INTERRUPTED,
    SECONDS,
    connected,
    json_option,
    label_option,
    parse_json,
    parse_object,
    stack,
)
from runcontrol.cli.parameters import FILE, from_env, identifier
from runcontrol.client import Client, RunStream
from runcontrol.result import status_of
from runcontrol.signals import AbortController, AbortError, AbortSignal
from runcontrol.v1 import ledger_pb2 as ledger

_CTRL_C = "Ctrl-C"

session_options = stack(
    from_env(
        "--session",
        "-s",
        "session_id",
        type=identifier,
        metavar="ID",
        help="The session. By default, a new one.",
    ),
    from_env("--agent", "-a", metavar="NAME", help="The agent of a new session, if the server has several."),
    from_env("--user", "user_id", metavar="ID", help="The end user of a new session."),
)

run_options = stack(
    click.option(
        "--settings", type=parse_object, metavar="JSON", help="Settings for the run, such as a model's name."
    ),
    click.option(
        "--streaming",
        type=click.Choice(["tokens", "messages"]),
        help="Show text as it is written, or once the agent has checked it.  [default: the agent's]",
    ),
    label_option("A label for the run."),
    click.option("--timeout", **SECONDS, help="Stop the run after this long."),
    click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Stop it after this many tokens."),
    click.option(
        "--max-tool-calls", type=click.IntRange(1), metavar="N", help="Allow it this many tool calls."
    ),
    click.option("--max-cost", "max_cost_usd", type=float, metavar="USD", help="Stop it at this cost."),
    click.option(
        "--on-disconnect",
        type=click.Choice(["cancel", "rewind", "continue"]),
        help="What the run does if this command ends first.  [default: cancel]",
    ),
    effects.keep_option,
    click.option(
        "--on-crash",
        type=click.Choice(["continue", "fail"]),
        help="What it does if its worker or server dies.  [default: go on, unless a tool call is in doubt]",
    ),
)

_single_run_options = stack(
    click.option(
        "--run-id",
        type=identifier,
        metavar="ID",
        help="Repeating the command with the same id joins that run.",
    ),
    click.option(
        "--detach", is_flag=True, help="Print the session's and the run's ids, and let the run go on."
    ),
    run_options,
    json_option,
)


@contextlib.contextmanager
def ctrl_c() -> Iterator[AbortSignal]:
    """A signal that Ctrl-C aborts. A second Ctrl-C ends the process."""
    controller = AbortController()

    def abort(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        controller.abort(_CTRL_C)

    previous = signal.signal(signal.SIGINT, abort)
    try:
        yield controller.signal
    except AbortError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, previous)


def print_run(
    client: Client, stream: RunStream, options: Mapping[str, Any], as_json: bool = False
) -> list[ledger.Effect]:
    """If its `options` have the run rewind another, this prints that rewind too, and gives its effects."""
    printer, reported = EventPrinter(), list[ledger.Effect]()

    def rewinds(accepted: ledger.RunAccepted) -> bool:
        return bool(options.get("replace_run_id")) or (accepted.queued and options.get("on_busy") == "rewind")

    def show(event: ledger.Event, run_id: str) -> None:
        if as_json:
            terminal.emit(event, sessionId=stream.session_id, runId=run_id)
        else:
            printer.print(run_id, event)

    try:
        for event in stream:
            show(event, stream.run_id)
            if event.HasField("run_accepted") and rewinds(event.run_accepted):
                for rewound in client.rewinds_before(stream.session_id, stream.run_id):
                    show(ledger.Event(rewound=rewound), "")
                    reported += rewound.effects
    finally:
        printer.end_line()
    return reported


def print_rewound(rewound: ledger.Rewound | None) -> Sequence[ledger.Effect]:
    """Gives the effects that it has printed."""
    if rewound is None:
        return ()
    for text in describe.rewind(rewound):
        terminal.note(text)
    return rewound.effects


def offer_to_proceed(client: Client, run: ledger.Run, how: str = "") -> None:
    """Says how to go on with the run's turn, if the run has left it unfinished and its agent can."""
    if status_of(run) not in ("cancelled", "failed") or run.rewound or not run.HasField("start_time"):
        return
    if run.stop.rewind or run.stop.cause in (ledger.STOP_CAUSE_SUPERSEDED, ledger.STOP_CAUSE_DECLINED):
        return
    # The run's ending is the command's result, and a server that has gone since must not change that.
    with contextlib.suppress(errors.RunControlError):
        if any(agent.name == run.agent and agent.can_continue for agent in client.list_agents()):
            how = how or f"runcontrol proceed {shlex.quote(run.session_id)}"
            terminal.note(f"Go on from its last step with: {how}")


def _start(client: Client, text: str, detach: bool, as_json: bool, **options: Any) -> None:
    if detach:
        if options["on_disconnect"] not in (None, "continue"):
            raise click.UsageError("--detach needs --on-disconnect continue, which is its default")
        with client.stream(text, **{**options, "on_disconnect": "continue"}) as stream:
            if as_json:
                terminal.emit(stream.result.run)
            else:
                terminal.say(f"{stream.session_id} {stream.run_id}")
        return

    with ctrl_c() as pressed, client.stream(text, signal=pressed, **options) as stream:
        reported = print_run(client, stream, options, as_json)
    run = stream.result.run
    if not as_json:
        spent = describe.usage(run.usage)
        summary = f"Run {run.run_id} of session {run.session_id} {describe.ending(run)}"
        terminal.note(summary + (f"; {spent}" if spent else ""), "red" if run.failure.code else None)
        reported += print_rewound(stream.result.rewound)
        effects.offer_to_undo(run.session_id, reported)
        _offer(run.session_id, run.interrupts)
        offer_to_proceed(client, run)
    _exit(run, INTERRUPTED if run.stop.reason == _CTRL_C else None)


def _exit(run: ledger.Run, code: int | None = None) -> NoReturn:
    sys.exit(code or EXIT_CODES.get(status_of(run), 0))


def _offer(session_id: str, interrupts: Sequence[ledger.Interrupt]) -> None:
    for interrupt in interrupts:
        terminal.note(f"Interrupt {interrupt.id}: {describe.interrupt(interrupt)}", "yellow")
    if interrupts:
        terminal.note(f"Answer with: runcontrol resume {shlex.quote(session_id)}")


@click.command()
@click.argument("text", nargs=-1)
@session_options
@click.option("--file", "-f", "files", type=FILE, multiple=True, help="A file to attach.")
@click.option("--data", type=parse_json, metavar="JSON", help="Structured input.")
@click.option("--state", type=parse_object, metavar="JSON", help="State keys to set before the agent starts.")
@click.option(
    "--on-busy",
    type=click.Choice(["reject", "enqueue", "cancel", "rewind", "steer"]),
    help="What to do if the session has an active run.  [default: reject]",
)
@click.option(
    "--replace",
    "replace_run_id",
    type=identifier,
    metavar="RUN",
    help="Take this run's place. With no input, regenerate it.",
)
@_single_run_options
@connected
def run(client: Client, text: tuple[str, ...], **options: Any) -> None:
    """Run the agent on TEXT and stream its answer.

    A TEXT of - reads standard input. Ctrl-C stops the run.
    """
    message = sys.stdin.read(inputs.MAX_REQUEST_BYTES + 1) if text == ("-",) else " ".join(text)
    if not (message or options["files"] or options["data"] is not None or options["replace_run_id"]):
        raise click.UsageError("give TEXT, --file, --data or --replace")
    _start(client, message, **options)


@click.command()
@click.argument("session_id", metavar="SESSION")
@click.option("--approve", multiple=True, metavar="ID", help="Let this interrupt's tool call run.")
@click.option("--deny", multiple=True, metavar="ID", help="Refuse it, and let the agent go on.")
@click.option("--reason", default="", metavar="TEXT", help="With --deny: why, which the model is told.")
@click.option(
    "--edit", multiple=True, type=(str, parse_object), metavar="ID JSON", help="Approve with other arguments."
)
@click.option(
    "--answer", multiple=True, type=(str, parse_json), metavar="ID JSON", help="Answer with a value."
)
@click.option("--decline", multiple=True, metavar="ID", help="Give no answer.")
@_single_run_options
@connected
def resume(
    client: Client,
    session_id: str,
    approve: tuple[str, ...],
    deny: tuple[str, ...],
    reason: str,
    edit: tuple[tuple[str, dict[str, Any]], ...],
    answer: tuple[tuple[str, Any], ...],
    decline: tuple[str, ...],
    **options: Any,
) -> None:
    """Answer a session's open interrupts and go on.

    With no answers, it asks at the terminal, or else lists the interrupts.
    """
    if reason and not deny:
        raise click.UsageError("--reason goes with --deny")
    answers = [
        *map(inputs.approve, approve),
        *(inputs.deny(interrupt_id, reason) for interrupt_id in deny),
        *(inputs.approve(interrupt_id, args) for interrupt_id, args in edit),
        *(inputs.answer(interrupt_id, value) for interrupt_id, value in answer),
        *map(inputs.decline, decline),
    ]
    if not answers:
        interrupts = client.get_session(session_id).open_interrupts
        if not interrupts:
            raise errors.FailedPrecondition(f"session {session_id} has no open interrupts")
        if options["as_json"] or not sys.stdin.isatty():
            for interrupt in interrupts:
                if options["as_json"]:
                    terminal.emit(interrupt)
                else:
                    terminal.say(f"{interrupt.id}: {describe.interrupt(interrupt)}")
            sys.exit(EXIT_CODES["input_required"])
        answers = [prompts.ask(interrupt) for interrupt in interrupts]
    _start(client, "", session_id=session_id, resume=answers, **options)


@click.command()
@click.argument("session_id", metavar="SESSION")
@_single_run_options
@connected
def proceed(client: Client, **options: Any) -> None:
    """Go on with a turn that was paused, stopped or has failed.

    No finished tool call runs again.
    """
    _start(client, "", proceed=True, **options)


@click.command()
@click.argument("session_id", metavar="SESSION")
@click.argument("run_id", metavar="[RUN]", default="")
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="SEQUENCE", help="Skip the events up to this one."
)
@json_option
@connected
def watch(client: Client, session_id: str, run_id: str, after: int, as_json: bool) -> None:
    """Replay and follow a session, or one run to its end.

    Leaving never stops a run.
    """
    printer = EventPrinter(inputs=True, endings=True)
    try:
        for owner, event in client.watch(session_id, run_id, after_sequence=after):
            if as_json:
                terminal.emit(event, sessionId=session_id, runId=owner)
            else:
                printer.print(owner, event)
    finally:
        printer.end_line()
    if run_id:
        _exit(client.get_run(session_id, run_id))
