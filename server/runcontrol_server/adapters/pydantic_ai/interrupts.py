"""Deferred calls as interrupts, and their answers as the results that the agent goes on with."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    RunContext,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability

from runcontrol_server.adapters.common.attempts import Question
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


@dataclass
class Questions(AbstractCapability[Any]):
    # The JSON Schema of each tool's arguments.
    _parameters: dict[str, Any] = field(default_factory=dict)

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        self._parameters.update((tool.name, tool.parameters_json_schema) for tool in tool_defs)
        return tool_defs

    def of(self, requests: DeferredToolRequests) -> list[Question]:
        questions = []
        for call in *requests.approvals, *requests.calls:
            metadata, args = jsonable(requests.metadata.get(call.tool_call_id)), jsonable(call.args_as_dict())
            questions.append(
                Question(id=call.tool_call_id, name=call.tool_name, args=args, metadata=metadata)
            )
            if call in requests.approvals:
                questions[-1]["parameters"] = self._parameters.get(call.tool_name, {})
        return questions
