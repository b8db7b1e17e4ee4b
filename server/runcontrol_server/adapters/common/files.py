"""The rule by which a file that a provider refused is left out of later prompts.

A provider does not say which part of a request it refuses. So when it refuses one before the model has
answered, every file that the model has not yet answered to is left out.
"""

from collections.abc import Iterable
from dataclasses import replace

from runcontrol_server.agent import File, Input, PastRun, Run

_REFUSALS = ("REQUEST_REFUSED", "TOO_LARGE")


def with_refused_files(run: Run, among: Iterable[PastRun]) -> list[PastRun]:
    """The runs whose files are left out because of a refusal `among` these runs, oldest first."""
    indexes: set[int] = set()
    for past in among:
        if past.failure and past.failure.reason in _REFUSALS:
            index = past.index
            while index >= 0 and index not in indexes and not _was_answered(run.past[index]):
                indexes.add(index)
                index -= 1
    unanswered = (run.past[index] for index in sorted(indexes))
    return [past for past in unanswered if any(message.files for message in past.messages)]


def is_history_untried(run: Run) -> bool:
    """Whether the session began with earlier messages, and no model here has answered to them yet."""
    return bool(run.past) and run.past[0].given and not any(map(_was_answered, run.past))


def _was_answered(past: PastRun) -> bool:
    if past.given:
        return False
    return past.status in ("completed", "input_required") or any(
        message.role in ("assistant", "reasoning") for message in past.messages
    )


def left_out_note(file: File) -> str:
    """What the model reads in the file's place."""
    return (
        f"[The file {file.name!r} ({file.media_type}) was left out, because the model's provider refused it.]"
    )


def without_files(input: Input) -> Input:
    texts = [input.text, *map(left_out_note, input.files)]
    return replace(input, text="\n\n".join(filter(str.strip, texts)), files=[])
