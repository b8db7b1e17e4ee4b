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

from runcontrol_server.adapters.pydantic_ai.bridge import Bridge, jsonable
from runcontrol_server.agent import DECLINED, Run


def answered(run: Run, bridge: Bridge) -> DeferredToolResults:
    results = DeferredToolResults()
    for answer in run.answers:
        assert answer.call
        id = answer.call.id
        if answer.context:
            results.metadata[id] = answer.context
        if answer.reason != "tool_call":
            results.calls[id] = ToolFailed(DECLINED) if answer.cancelled else ToolReturn(answer.payload)
        elif answer.approved:
            results.approvals[id] = ToolApproved(override_args=answer.call.args if answer.edited else None)
            bridge.edits[id] = answer.call.args
        else:
            results.approvals[id] = ToolDenied(DECLINED)
    return results


def client_tools(run: Run) -> list[ExternalToolset[Any]]:
    tools = [
        ToolDefinition(name=it.name, description=it.description, parameters_json_schema=it.schema)
        for it in run.input.tools
    ]
    return [ExternalToolset(tools)] if tools else []


def ask(run: Run, bridge: Bridge, requests: DeferredToolRequests) -> None:
    for call in *requests.approvals, *requests.calls:
        use = run.tool(call.tool_name, call.args_as_dict(), id=call.tool_call_id)
        metadata = jsonable(requests.metadata.get(call.tool_call_id))
        if call in requests.approvals:
            parameters = bridge.parameters.get(call.tool_name)
            run.request_approval(use, parameters=parameters, context=metadata, metadata=metadata)
        else:
            run.request_client_tool(use, context=metadata)
