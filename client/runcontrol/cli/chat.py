"""A conversation at the terminal."""

import contextlib
import io
import itertools
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import click

from runcontrol import errors
from runcontrol.cli import describe, effects, keyboard, prompts, terminal
from runcontrol.cli.listing import print_message
from runcontrol.cli.options import EXIT_CODES, connected, report
from runcontrol.cli.running import (
    ctrl_c,
    offer_to_proceed,
    print_rewound,
    print_run,
    run_options,
    session_options,
)
from runcontrol.client import Client, RunStream
from runcontrol.inputs import decline, new_id
from runcontrol.v1 import ledger_pb2 as ledger

_RECENT_MESSAGES = 10
_KEEP = "--keep-effects"
_HELP = """\
/undo [N]    Rewind the last turn, or the last N
/redo        Take back the last /undo
/retry       Run the last turn again
/proceed     Go on from the last step of a turn that was stopped or has failed
/edit TEXT   Replace your last message
/takeback    Run the undo actions that have failed or were kept
/quit        Leave, as Ctrl-D does
//TEXT       Send a message that starts with /
Right after /undo, /retry or /edit, --keep-effects rewinds without running undo actions.
While the agent works, a message steers it, /pause stops it after its step, and Ctrl-C stops it now."""


def _message(line: str) -> str | None:
    """The text that a line sends, or None if it is a command."""
    command = line.strip().partition(" ")[0]
    if command.startswith("//"):
        return line.strip()[1:]
    return None if command.startswith("/") and command[1:].isalpha() else line  # A path is a message.


class _Chat:
    def __init__(self, client: Client, session_id: str, options: dict[str, Any]) -> None:
        self._client = client
        self._session_id = session_id
        self._options = options
        self._undone: list[ledger.Rewound] = []
        # The rewound runs with an undo action that has failed or was kept.
        self._left_to_undo: set[str] = set()
        self._waiting: Sequence[ledger.Interrupt] = ()

    def open(self) -> None:
        with contextlib.suppress(errors.SessionNotFound):
            self._waiting = self._client.get_session(self._session_id).open_interrupts
            newest = self._client.list_messages(
                self._session_id, newest_first=True, page_size=_RECENT_MESSAGES
            )
            for message in reversed(list(itertools.islice(newest, _RECENT_MESSAGES))):
                print_message(message)
        terminal.note(f"Session {self._session_id}. Ctrl-C stops the agent, and /help lists the commands.")

    def step(self) -> None:
        """Handles one line or one set of interrupts. Raises EOFError to leave."""
        waiting, self._waiting = self._waiting, ()
        try:
            if waiting:
                self._answer(waiting)
            else:
                self._handle(input("> "))
        except KeyboardInterrupt:
            click.echo()
        except (errors.RunControlError, ValueError) as error:
            if not sys.stdin.isatty():  # The lines that follow were written for a turn that worked.
                raise
            report(error)
            if isinstance(error, errors.ResumePayloadInvalid | errors.ResumeRequired):
                self._waiting = self._client.get_session(self._session_id).open_interrupts

    def _answer(self, waiting: Sequence[ledger.Interrupt]) -> None:
        try:
            answers = [prompts.ask(interrupt) for interrupt in waiting]
        except KeyboardInterrupt:
            click.echo()
            answers = list(map(decline, waiting))
        self._send("", resume=answers)

    def _handle(self, line: str) -> None:
        command, _, rest = line.strip().partition(" ")
        rest, keeps = rest.strip(), self._options["keep_effects"]
        if command in ("/undo", "/retry", "/edit") and rest.partition(" ")[0] == _KEEP:
            rest, keeps = rest.removeprefix(_KEEP).strip(), True
        match command:
            case "":
                pass
            case "/quit" | "/exit":
                raise EOFError
            case "/help":
                click.echo(_HELP, err=True)
            case "/undo" if not rest or rest.isdecimal():
                rewound = self._rewind(last=int(rest or 1), keep_effects=keeps, reason="/undo")
                self._undone.append(rewound)
            case "/redo" if not rest:
                if not self._undone:
                    raise ValueError("there is no /undo to take back")
                undo = self._undone[-1]
                self._rewind(
                    to=undo.previous_head_run_id, expected_head_run_id=undo.head_run_id, reason="/redo"
                )
                self._undone.pop()
            case "/takeback" if not rest:
                self._take_back()
            case "/retry" if not rest:
                self._replace("", keeps)
            case "/edit" if rest:
                self._replace(rest, keeps)
            case "/proceed" if not rest:
                self._send("", proceed=True)
            case "/pause":
                raise ValueError("the agent is not working")
            case _ if message := _message(line):
                self._send(message)
            case _:
                raise ValueError(f"cannot do {line.strip()}: see /help")

    def _rewind(self, **target: Any) -> ledger.Rewound:
        response = self._client.rewind(self._session_id, **target)
        self._left_to_undo.difference_update(response.rewound.restored_run_ids)
        self._offer_to_take_back(print_rewound(response.rewound))
        self._waiting = response.session.open_interrupts
        return response.rewound

    def _offer_to_take_back(self, reported: Sequence[ledger.Effect]) -> None:
        if run_ids := effects.runs_left_to_undo(reported):
            self._left_to_undo.update(run_ids)
            terminal.note("Take back what is left with: /takeback", "yellow")

    def _take_back(self) -> None:
        if not self._left_to_undo:
            raise ValueError("no undo action has failed or was kept in this chat")
        runs = [self._client.get_run(self._session_id, run_id) for run_id in self._left_to_undo]
        for run in sorted(runs, key=lambda run: run.start_time.ToNanoseconds(), reverse=True):
            tried = self._client.rewind(self._session_id, undo_run_id=run.run_id).rewound.effects
            for effect in tried:
                terminal.note(describe.effect(effect))
            if not effects.runs_left_to_undo(tried):
                self._left_to_undo.remove(run.run_id)

    def _replace(self, text: str, keep_effects: bool) -> None:
        head = self._client.get_session(self._session_id).head_run_id
        if not head:
            raise ValueError("there is no turn yet")
        self._send(text, replace_run_id=head, expected_head_run_id=head, keep_effects=keep_effects)

    def _send(self, text: str, **request: Any) -> None:
        *steered, run = self._follow(text, request)
        self._undone.clear()
        self._waiting = run.interrupts
        for ended in [*(each for each in steered if each.failure.code), run]:
            if ended.status in (ledger.RUN_STATUS_CANCELLED, ledger.RUN_STATUS_FAILED):
                terminal.note(f"Run {describe.ending(ended)}", "red" if ended.failure.code else None)
        offer_to_proceed(self._client, run, "/proceed")
        if run.failure.code and not sys.stdin.isatty():
            sys.exit(EXIT_CODES["failed"])

    def _follow(self, text: str, request: dict[str, Any]) -> list[ledger.Run]:
        """Prints a run, and then those of the messages that were typed meanwhile."""
        streams: list[RunStream] = []
        reported: list[ledger.Effect] = []

        def start(text: str, **request: Any) -> None:
            options = {"session_id": self._session_id, "signal": pressed, **self._options, **request}
            streams.append(stack.enter_context(self._client.stream(text, **options)))

        def interject(line: str) -> None:
            if line.strip() == "/pause":
                self._client.cancel(self._session_id, after_step=True, reason="/pause")
            elif message := _message(line):
                start(message, on_busy="steer")
            else:
                raise ValueError(f"cannot do {line.strip()} while the agent works: see /help")

        with ctrl_c() as pressed, contextlib.ExitStack() as stack:
            start(text, **request)
            for stream in streams:  # The list grows with each message that steers.
                with keyboard.listen(interject):
                    reported += print_run(self._client, stream, request if stream is streams[0] else {})
        for stream in streams:
            reported += print_rewound(stream.result.rewound)
        self._offer_to_take_back(reported)
        return [stream.result.run for stream in streams]


@click.command()
@session_options
@run_options
@connected
def chat(client: Client, session_id: str | None, **options: Any) -> None:
    """Talk with an agent. Typing steers it, Ctrl-C stops it, and /undo rewinds."""
    with contextlib.suppress(ImportError):  # Where it exists, importing it gives input() line editing.
        import readline  # noqa: F401

    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    session_id = session_id or new_id()
    conversation = _Chat(client, session_id, options)
    conversation.open()
    with contextlib.suppress(EOFError):
        while True:
            conversation.step()
    click.echo()
    terminal.note(f"Go on with: runcontrol chat --session {shlex.quote(session_id)}")
