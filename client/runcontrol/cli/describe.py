"""The ledger's records in words. Nothing here is safe to print until it has been through `terminal`."""

import time
from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp

from runcontrol._files import exact_path
from runcontrol.result import describe_failure, status_of
from runcontrol.v1 import ledger_pb2 as ledger

_SHORT = 200
_UNDO = {
    ledger.UNDO_POSSIBLE: "Can be taken back",
    ledger.UNDO_UNDER_WAY: "Taking back",
    ledger.UNDO_DONE: "Taken back",
    ledger.UNDO_FAILED: "Could not be taken back",
}


def word(name: str, prefix: str) -> str:
    return name.removeprefix(prefix).lower().replace("_", " ")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def short(text: str, limit: int = _SHORT) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def when(moment: Timestamp) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.seconds))


def status(run: ledger.Run) -> str:
    parts = [
        "pausing"
        if status_of(run) == "stopping" and run.stop.after_step
        else status_of(run).replace("_", " "),
        f"went on {count(run.continuations, 'time')}" if run.continuations else "",
        "rewound" if run.rewound else "",
    ]
    return ", ".join(filter(None, parts))


def continuation(continued: ledger.RunContinued) -> str:
    return f"The run goes on ({word(ledger.ContinueCause.Name(continued.cause), 'CONTINUE_CAUSE_')})."


def ending(run: ledger.Run) -> str:
    """The status, with its cause."""
    if run.HasField("failure"):
        return f"{status(run)}: {run.failure.message} ({describe_failure(run.failure)})"
    if not run.HasField("stop"):
        return status(run)
    stop = run.stop
    cause = word(ledger.StopCause.Name(stop.cause), "STOP_CAUSE_")
    method = word(ledger.StopMethod.Name(stop.method), "STOP_METHOD_") if stop.method else ""
    details = ", ".join(filter(None, [cause, stop.requested_by and f"by {stop.requested_by}", method]))
    return f"{status(run)} ({details})" + (f": {stop.reason}" if stop.reason else "")


def usage(spent: ledger.Usage) -> str:
    tokens = spent.input_tokens + spent.output_tokens
    parts = [
        count(tokens, "token") if tokens else "",
        count(spent.tool_calls, "tool call") if spent.tool_calls else "",
        f"${spent.cost_usd:.4f}" if spent.cost_usd else "",
    ]
    return ", ".join(filter(None, parts))


def call(tool_call: ledger.ToolCall) -> str:
    mark = f" [{word(ledger.ToolSafety.Name(tool_call.safety), 'TOOL_SAFETY_')}]" if tool_call.safety else ""
    return f"{tool_call.name}({short(tool_call.args_json)}){mark}"


def outcome(value: ledger.ToolOutcome.ValueType) -> str:
    return word(ledger.ToolOutcome.Name(value), "TOOL_OUTCOME_")


def result(tool_result: ledger.ToolResult) -> str:
    value = blob(tool_result.result_blob) if tool_result.HasField("result_blob") else tool_result.result_json
    return f"{outcome(tool_result.outcome)} {short(value)}".rstrip()


def blob(file: ledger.Blob) -> str:
    return f"{file.name} ({count(file.size, 'byte')}, blob {file.blob_id})".lstrip()


def interrupt(waiting: ledger.Interrupt) -> str:
    # The arguments are whole, because this is what somebody approves.
    tool = waiting.tool_call.name and f"{waiting.tool_call.name}({waiting.tool_call.args_json})"
    return " ".join(filter(None, [waiting.message, tool])) or waiting.reason


def effect(made: ledger.Effect) -> str:
    """One that tells only of an undo action has neither arguments nor an outcome."""
    what = f"{call(made.call)}, {outcome(made.outcome)}" if made.outcome else made.call.name
    why = f": {made.undo_error}" if made.undo_error else ""
    return f"{_UNDO.get(made.undo, 'Not taken back')}: {what}{why}"


def file(entry: ledger.FileEntry) -> str:
    """A name is spelt out in full, since two that differ must not look the same."""
    name = exact_path(entry).decode(errors="backslashreplace")
    ending = {ledger.FILE_KIND_FOLDER: "/", ledger.FILE_KIND_LINK: f" -> {entry.link_target}"}
    return (name + ending.get(entry.kind, "")).replace("\r", "\\r")


def file_change(change: ledger.FileChange, dry_run: bool = False) -> str:
    before, after = change.before, change.after
    name = file(before if before.kind and (change.kept or not after.kind) else after)
    if change.kept:
        return f"{'Would keep' if dry_run else 'Kept'} as a person left it: {name}"
    if not before.kind:
        return f"{'Would add' if dry_run else 'Added'}: {name}"
    if not after.kind:
        return f"{'Would remove' if dry_run else 'Removed'}: {name}"
    if before.kind != after.kind:
        name += f" (was a {word(ledger.FileKind.Name(before.kind), 'FILE_KIND_')})"
    elif before.mode != after.mode:
        name += f" (mode {before.mode:o} to {after.mode:o})"
    return f"{'Would change' if dry_run else 'Changed'}: {name}"


def rewind(rewound: ledger.Rewound, dry_run: bool = False) -> Iterator[str]:
    undone, restored = len(rewound.rewound_run_ids), len(rewound.restored_run_ids)
    more = " or more" if rewound.truncated else ""
    if undone:
        yield f"{'Would rewind' if dry_run else 'Rewound'} {count(undone, 'run')}{more}."
    if restored:
        yield f"{'Would restore' if dry_run else 'Restored'} {count(restored, 'run')}{more}."
    if not (undone or restored):
        yield "Nothing to rewind."
    yield from map(effect, rewound.effects)
    yield from (file_change(change, dry_run) for change in rewound.files)
    if rewound.files_error and dry_run:
        yield f"The files could not be looked at: {rewound.files_error}"
    elif rewound.files_error:
        yield f"The files are not put right until the next run: {rewound.files_error}"
    if rewound.truncated:
        yield "These lists were cut to fit, so there may be more."
    for reopened in rewound.reopened_interrupts:
        yield f"Open again: {reopened.id}: {interrupt(reopened)}"
