"""The commands that change a session: cancel, rewind, release, fork and delete."""

import shlex
import sys
from typing import Any

import click

from runcontrol._finding import raise_if_failed
from runcontrol.cli import describe, effects, terminal
from runcontrol.cli.options import EXIT_CODES, SECONDS, connected, json_option, label_option
from runcontrol.cli.parameters import identifier
from runcontrol.cli.running import offer_to_proceed
from runcontrol.client import Client
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

_session = click.argument("session_id", metavar="SESSION")
_reason = click.option("--reason", default="", help="Why, for the ledger.")


def _stopped(run: ledger.Run) -> None:
    terminal.say(f"Run {run.run_id} of session {run.session_id} {describe.ending(run)}")


def _print_stopped_runs(response: api.CancelRunsResponse, dry_run: bool, as_json: bool) -> None:
    for run in response.runs:
        if as_json:
            terminal.emit(run)
        elif run.status == ledger.RUN_STATUS_INPUT_REQUIRED and not dry_run:
            terminal.say(f"Declined the interrupts of run {run.run_id} of session {run.session_id}.")
        else:
            _stopped(run)
    count = response.queued_count + response.active_count + response.waiting_count
    if response.truncated or not as_json:
        shown = f" The first {len(response.runs)} are shown." if response.truncated else ""
        terminal.note(f"{'Would stop' if dry_run else 'Stopped'} {describe.count(count, 'run')}.{shown}")
    if left := response.left_waiting_count:
        terminal.note(
            f"Left waiting for input: {describe.count(left, 'run')}. --include-waiting declines those."
        )


def _held(session: ledger.Session) -> None:
    if session.queue_held and session.queued_run_ids:
        waiting = describe.count(len(session.queued_run_ids), "queued run")
        terminal.note(f"Holding {waiting}. Go on with: runcontrol release {shlex.quote(session.session_id)}")


@click.command()
@click.argument("session_id", metavar="[SESSION]", required=False)
@click.argument("run_id", metavar="[RUN]", type=identifier, required=False)
@click.option("--rewind", is_flag=True, help="Also take the run's turn out of the conversation.")
@effects.keep_option
@click.option("--after-step", is_flag=True, help="Pause: let the step under way finish first.")
@click.option("--grace", **SECONDS, help="Time for the agent to finish its step before it is made to stop.")
@_reason
@click.option("--agent", metavar="NAME", help="Stop every run of this agent.")
@click.option("--user", "user_id", metavar="ID", help="Stop every run of this end user.")
@label_option("Stop every run with this label.")
@click.option("--all", "everything", is_flag=True, help="Stop every run that you can reach.")
@click.option("--include-waiting", is_flag=True, help="Also decline the matching runs that wait for input.")
@click.option("--dry-run", is_flag=True, help="Only list the runs that match.")
@json_option
@connected
def cancel(
    client: Client,
    session_id: str | None,
    run_id: str | None,
    agent: str | None,
    user_id: str | None,
    labels: dict[str, str],
    everything: bool,
    include_waiting: bool,
    dry_run: bool,
    as_json: bool,
    **how: Any,
) -> None:
    """Stop a run, or every run that matches.

    With no RUN, it stops whatever SESSION is doing. With no SESSION, it stops the queued and active
    runs that match all of --agent, --user and --label. It returns once they have stopped.
    """
    if [session_id is not None, bool(agent or user_id or labels), everything].count(True) != 1:
        raise click.UsageError("give either SESSION, or some of --agent, --user and --label, or --all")
    if how["keep_effects"] and not how["rewind"]:
        raise click.UsageError("--keep-effects goes with --rewind")
    if session_id is None:
        stopped = client.cancel_runs(
            agent=agent, user_id=user_id, labels=labels, all=everything, include_waiting=include_waiting,
            dry_run=dry_run, **how,
        )  # fmt: skip
        _print_stopped_runs(stopped, dry_run, as_json)
        raise_if_failed(stopped)
        return
    if dry_run or include_waiting:
        raise click.UsageError("--dry-run and --include-waiting go with --agent, --user, --label or --all")

    response = client.cancel(session_id, run_id or "", **how)
    if as_json:
        terminal.emit(response)
        return
    if not response.stopped:
        terminal.say("Nothing to stop.")
    elif response.run.status == ledger.RUN_STATUS_INPUT_REQUIRED:
        terminal.say(f"Declined the interrupts of run {response.run.run_id}.")
    else:
        _stopped(response.run)
        if how["after_step"]:
            offer_to_proceed(client, response.run)
    if response.HasField("rewound"):
        for text in describe.rewind(response.rewound):
            terminal.say(text)
        effects.offer_to_undo(session_id, response.rewound.effects)
    _held(response.session)


@click.command()
@_session
@click.option("--last", type=click.IntRange(1), metavar="N", help="Undo the last N turns.")
@click.option("--before", metavar="RUN", help="Undo this run and all after it.")
@click.option("--to", metavar="RUN", help="Make this run the latest. A rewound run is restored.")
@click.option(
    "--undo",
    "undo_run_id",
    metavar="RUN",
    help="Run this rewound run's undo actions that failed or were kept.",
)
@effects.keep_option
@click.option(
    "--expect-head", "expected_head_run_id", metavar="RUN", help="Refuse if the latest run is another."
)
@click.option("--dry-run", is_flag=True, help="Say what would be undone, and change nothing.")
@_reason
@json_option
@connected
def rewind(client: Client, session_id: str, dry_run: bool, as_json: bool, **target: Any) -> None:
    """Put a session back to an earlier point. Nothing is erased."""
    if [target[name] for name in ("last", "before", "to", "undo_run_id")].count(None) != 3:
        raise click.UsageError("give exactly one of --last, --before, --to and --undo")
    response = client.rewind(session_id, dry_run=dry_run, **target)
    rewound, only_undoes = response.rewound, target["undo_run_id"] is not None
    if as_json:
        terminal.emit(response)
    elif only_undoes:
        for text in [*map(describe.effect, rewound.effects)] or ["The run has no undo actions."]:
            terminal.say(text)
    else:
        _print_rewind(response, dry_run)
    if only_undoes and not dry_run and effects.runs_left_to_undo(rewound.effects):
        sys.exit(EXIT_CODES["failed"])


def _print_rewind(response: api.RewindResponse, dry_run: bool) -> None:
    rewound, session_id = response.rewound, response.session.session_id
    if response.HasField("stopped_run"):
        _stopped(response.stopped_run)
    for text in describe.rewind(rewound, dry_run):
        terminal.say(text)
    previous = rewound.previous_head_run_id
    if not dry_run:
        effects.offer_to_undo(session_id, rewound.effects)
        is_final = any(effect.undo == ledger.UNDO_DONE for effect in rewound.effects)
        if not is_final and previous not in ("", rewound.head_run_id):
            command = shlex.join(["runcontrol", "rewind", session_id, "--to", previous])
            terminal.note(f"Take this back with: {command}")
    _held(response.session)


@click.command()
@_session
@json_option
@connected
def release(client: Client, session_id: str, as_json: bool) -> None:
    """Let a session's held queue go on."""
    session = client.release_queue(session_id)
    if as_json:
        terminal.emit(session)
    else:
        terminal.say(f"The queue goes on, with {describe.count(len(session.queued_run_ids), 'run')} waiting.")


@click.command()
@_session
@click.option(
    "--at",
    "at_run_id",
    type=identifier,
    metavar="RUN",
    help="The last run to keep. By default, the latest ended.",
)
@click.option("--as", "new_session_id", default="", metavar="ID", help="The new session's id.")
@json_option
@connected
def fork(client: Client, session_id: str, at_run_id: str | None, new_session_id: str, as_json: bool) -> None:
    """Copy a session, and print the new one's id."""
    session = client.fork_session(session_id, at_run_id=at_run_id or "", new_session_id=new_session_id)
    if as_json:
        terminal.emit(session)
    else:
        terminal.say(session.session_id)


@click.command()
@_session
@click.confirmation_option(prompt="Erase this session for good?")
@connected
def delete(client: Client, session_id: str) -> None:
    """Stop a session's runs and erase it for good."""
    client.delete_session(session_id)
    terminal.say(f"Erased session {session_id}.")
