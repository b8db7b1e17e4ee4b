"""What a tool call tells its agent through `ctx`: an output to end with, and capabilities to load or unload.

Pydantic AI holds these in memory until the step's last call has ended, so a call that is answered from the
ledger must give them again.
"""

from typing import Any

from pydantic_ai import RunContext, UnexpectedModelBehavior
from pydantic_ai._output import OutputSubmission

from runcontrol_server.adapters.pydantic_ai.values import jsonable

# The name of each method of RunContext that a call used, with the capability's id and the options.
CapabilityChanges = list[tuple[str, str, dict[str, Any]]]


class Recalled(OutputSubmission):
    """It stands although its call is skipped, for which Pydantic AI would discard it."""


def _graph(ctx: RunContext[Any]) -> Any:
    submitter: Any = ctx._live_output_submitter
    return submitter.ctx


def submission_of(ctx: RunContext[Any], call_id: str | None) -> OutputSubmission | None:
    submission: OutputSubmission | None = _graph(ctx).deps.output_submissions.get(call_id)
    return submission


def noted(ctx: RunContext[Any], changes: CapabilityChanges) -> dict[str, Any]:
    """For the note of a call that has just ended."""
    note: dict[str, Any] = {}
    if changes:
        note["capabilities"] = jsonable(changes)
    if submission := submission_of(ctx, ctx.tool_call_id):
        note["submitted"] = {
            "status": submission.status,
            "output": jsonable(submission.output),
            "refusal": submission.refusal,
            "exhausted": submission.exhausted and submission.exhausted.message,
        }
        note["failed_outputs"] = sorted(_graph(ctx).deps.tool_manager.failed_tools & ctx.output_tools.keys())
    return note


def repeat(ctx: RunContext[Any], note: dict[str, Any]) -> None:
    """An output is not submitted again, since that would run its function and its validators again."""
    for method, capability_id, options in note.get("capabilities", ()):
        getattr(ctx, method)(capability_id, **options)
    if submitted := note.get("submitted"):
        graph, exhausted = _graph(ctx), submitted["exhausted"]
        fields = {**submitted, "exhausted": exhausted and UnexpectedModelBehavior(exhausted)}
        graph.deps.output_submissions[ctx.tool_call_id] = Recalled(**fields)
        graph.state.output_retries_used += submitted["status"] == "rejected"
        graph.deps.tool_manager.failed_tools.update(note["failed_outputs"])
