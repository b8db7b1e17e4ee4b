"""Deferred calls as interrupts, and their answers as the results that the agent goes on with."""

from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    ToolFailed,
    ToolReturn,
)

from runcontrol_server.adapters.pydantic_ai.calls import Calls
from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import Run, encodable


def answered(run: Run, calls: Calls) -> DeferredToolResults:
    results = DeferredToolResults()
    for answer in encodable(run.answers):
        assert answer.call
        call_id, args = answer.call.id, answer.call.args
        if answer.context:
            results.metadata[call_id] = answer.context
        if answer.reason != "tool_call":
            result = ToolFailed(answer.refusal) if answer.refused else ToolReturn(answer.payload)
            results.calls[call_id] = result
        elif answer.approved:
            results.approvals[call_id] = ToolApproved(override_args=args if answer.edited else None)
            calls.approved_args[call_id] = args
        else:
            results.approvals[call_id] = ToolDenied(answer.refusal)
    return results


def client_tools(run: Run) -> list[ExternalToolset[Any]]:
    tools = [
        ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.schema)
        for tool in run.input.tools
    ]
    return [ExternalToolset(tools)] if tools else []


def ask(run: Run, calls: Calls, requests: DeferredToolRequests) -> None:
    for call in *requests.approvals, *requests.calls:
        use = run.tool(call.tool_name, call.args_as_dict(), id=call.tool_call_id)
        metadata = jsonable(requests.metadata.get(call.tool_call_id))
        if call in requests.approvals:
            parameters = calls.parameters.get(call.tool_name)
            run.request_approval(use, parameters=parameters, context=metadata, metadata=metadata)
        else:
            run.request_client_tool(use, context=metadata)
