"""A workflow's `request_info` as an interrupt, and its answer as the response."""

from collections.abc import Mapping
from typing import Any

from agent_framework import Content, WorkflowEvent

from runcontrol_server.adapters.agent_framework import interrupts, typed
from runcontrol_server.adapters.agent_framework.context import Hosting


def ask(hosting: Hosting, request: WorkflowEvent[Any]) -> None:
    data, executor = request.data, request.source_executor_id
    if isinstance(data, Content) and data.user_input_request:
        interrupts.ask(hosting, data, executor, request.request_id)
        return
    fields = data if isinstance(data, dict) else {}
    texts = (data, *(getattr(data, name, fields.get(name)) for name in ("prompt", "question", "message")))
    hosting.run.interrupt(
        next((text for text in texts if isinstance(text, str)), ""),
        schema=typed.schema_of(request.response_type),
        metadata={"executor": executor, "request": typed.plain(data)},
        context={"id": request.request_id},
    )


async def responses(hosting: Hosting, pending: Mapping[str, WorkflowEvent[Any]]) -> dict[str, Any]:
    """By the request's id. A request whose entry was cancelled has none."""
    found = {}
    for answer in hosting.run.answers:
        request_id = answer.context["id"]
        if "content" in answer.context:
            found[request_id] = await interrupts.reply(hosting, answer)
        elif not answer.cancelled:
            found[request_id] = typed.response(answer.payload, pending[request_id].response_type)
    return found
