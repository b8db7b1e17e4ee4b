"""An agent's requests for input as interrupts, and their answers as content."""

import json
from typing import Any

from agent_framework import Content, FunctionTool

from runcontrol_server.adapters.agent_framework.watching import FrameworkRun
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import NO_EDITS, Answer, Run


def client_tools(run: Run) -> list[FunctionTool]:
    """A tool without a function makes the framework pause at its calls."""
    return [
        FunctionTool(name=it.name, description=it.description, input_model=it.schema)
        for it in run.input.tools
    ]


def _is_hosted(call: Content) -> bool:
    return bool(call.hosted or call.server_name or call.additional_properties.get("server_label"))


def ask(framework_run: FrameworkRun, request: Content, author: str, request_id: str = "") -> None:
    run, call = framework_run.run, request.function_call or request
    context = {"content": request.to_dict(), "id": request_id}
    if call.type != "function_call":
        run.interrupt(reason=f"agent_framework:{request.type}", metadata=request.to_dict(), context=context)
        return
    use = run.tool(call.name or "", call.parse_arguments(), id=call.call_id or "", author=author)
    if request is call:
        run.request_client_tool(use, context=context)
    elif _is_hosted(call):
        # The provider holds the arguments, so no edit is valid.
        run.request_approval(use, parameters=NO_EDITS, context=context)
    else:
        tool = framework_run.tools.get((author, call.name or ""))
        run.request_approval(use, parameters=tool.parameters() if tool else None, context=context)


async def reply(framework_run: FrameworkRun, answer: Answer) -> Content:
    request = Content.from_dict(answer.context["content"])
    if request.function_call and answer.call:
        call = answer.call
        if answer.edited:
            request.function_call.arguments = json.dumps(call.args)
        if answer.approved and _is_hosted(request.function_call):
            await framework_run.run.tool(call.name, call.args, id=call.id, author=call.author).start()
        return request.to_function_approval_response(answer.approved)
    value: Any = "The user declined to answer." if answer.cancelled else answer.payload
    text = value if isinstance(value, str) else json.dumps(value)
    if not request.call_id:
        return Content.from_text(text)
    if answer.call:
        text = await Repair.of(framework_run.document).result_text(request.call_id)
    framework_run.run.tool_result(request.call_id, value)
    return Content.from_function_result(request.call_id, id=request.id, result=text)
