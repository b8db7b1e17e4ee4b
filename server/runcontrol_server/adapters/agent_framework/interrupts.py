"""An agent's requests for input as interrupts, and their answers as content."""

import json
from typing import Any

from agent_framework import Content, FunctionTool

from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import NO_EDITS, Answer, Run


def client_tools(run: Run) -> list[FunctionTool]:
    """A tool without a function makes the framework pause at its calls."""
    return [
        FunctionTool(name=tool.name, description=tool.description, input_model=tool.schema)
        for tool in run.input.tools
    ]


def _is_hosted(call: Content) -> bool:
    return bool(call.hosted or call.server_name or call.additional_properties.get("server_label"))


def ask(hosting: Hosting, request: Content, author: str, request_id: str = "") -> None:
    run, call = hosting.run, request.function_call or request
    context = {"content": request.to_dict(), "id": request_id}
    if call.type != "function_call":
        run.interrupt(
            reason=f"agent_framework:{request.type}",
            call=hosting.waiting.get(request.call_id),
            metadata=request.to_dict(),
            context=context,
        )
        return
    use = hosting.prepare_call(call, author)
    if request is call:
        run.request_client_tool(use, context=context)
    elif _is_hosted(call):
        # The provider holds the arguments, so no edit is valid.
        run.request_approval(use, parameters=NO_EDITS, context=context)
    else:
        parameters = hosting.progress.at("parameters").value.get(use.id)
        run.request_approval(use, parameters=parameters, context=context)


def note_parameters(hosting: Hosting, requests: list[Content], author: str) -> None:
    """The attempt that asks for an approval may be a later one, in which no model was offered the tool."""
    for call in (request.function_call for request in requests):
        if call and call.call_id and (tool := hosting.tools.get((author, call.name or ""))):
            hosting.progress.at("parameters").update(**{call.call_id: tool.parameters()})


async def reply(hosting: Hosting, answer: Answer) -> Content:
    request = Content.from_dict(answer.context["content"])
    if request.function_call and answer.call:
        if answer.edited:
            request.function_call.arguments = json.dumps(answer.call.args)
        approved = answer.approved
        if approved and _is_hosted(request.function_call):
            use = hosting.prepare_call(request.function_call, answer.call.author)
            if earlier := use.recall():
                # The provider may have run a call that is in doubt, so it gets the approval only once.
                approved = earlier.outcome != "unknown"
            else:
                await use.start()
        return request.to_function_approval_response(approved)
    value: Any = "The user declined to answer." if answer.cancelled else answer.payload
    text = value if isinstance(value, str) else json.dumps(value)
    if not request.call_id:
        return Content.from_text(text)
    if request.type == "function_call":
        text = await Repair.of(hosting.document).result_text(request.call_id)
    hosting.run.tool_result(request.call_id, value)
    return Content.from_function_result(request.call_id, id=request.id, result=text)


def store_denials(hosting: Hosting) -> None:
    """The framework acts on a denial once all of its step is answered, which may be some runs later."""
    answers = hosting.run.answers
    denials = dict(hosting.document.value.get("denials", {})) if answers else {}
    denials |= {answer.call.id: answer.refusal for answer in answers if answer.call and answer.denial_reason}
    if denials or hosting.document.value.get("denials"):
        hosting.document.update(denials=denials)


def explain_denials(hosting: Hosting, results: list[Content]) -> None:
    denials = hosting.document.value.get("denials", {})
    for result in results:
        if text := denials.get(result.call_id):
            result.result, result.items = text, [Content.from_text(text)]
