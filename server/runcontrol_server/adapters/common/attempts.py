"""What the adapters that keep a `Document` need in order to go on from an earlier attempt."""

from typing import Any, NotRequired, TypedDict

from runcontrol_server.agent import AgentError, Document, Run


class Question(TypedDict):
    """A call that waits for an approval, if it has `parameters`, and otherwise for the caller's result."""

    id: str
    name: str
    args: Any
    author: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    metadata: NotRequired[Any]


class Ending(TypedDict, total=False):
    """How a run ends. Stored with the last messages, it lets a later attempt end without the framework."""

    questions: list[Question]
    output: Any
    failure: str


def end(run: Run, ending: Ending) -> None:
    if "failure" in ending:
        raise AgentError(ending["failure"])
    if "output" in ending:
        run.set_output(ending["output"])
    for question in ending.get("questions", ()):
        use = run.tool(
            question["name"], question["args"], id=question["id"], author=question.get("author", "")
        )
        metadata = question.get("metadata")
        if "parameters" in question:
            run.request_approval(use, parameters=question["parameters"], context=metadata, metadata=metadata)
        else:
            run.request_client_tool(use, context=metadata)


def has_recorded(run: Run) -> bool:
    """Whether an earlier attempt has recorded anything. If not, the document's position is another task's."""
    return any(attempt.records for attempt in run.attempts)


def follows_failure(document: Document) -> bool:
    """A retry after a failure has the framework's limits afresh, or it could only fail again."""
    return any(past.status == "failed" for past in document.since)


def earlier_ids(run: Run) -> set[str]:
    """The ids of the calls that the run can recall or was given answers for. A new call must have none."""
    messages = (message for attempt in run.attempts for message in attempt.messages)
    answered = {answer.call.id for answer in run.answers if answer.call}
    return answered | {call.id for message in messages for call in message.tool_calls}
