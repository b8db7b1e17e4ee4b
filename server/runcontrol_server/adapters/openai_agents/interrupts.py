"""The SDK's pauses as interrupts, and their answers as the items that it goes on from."""

import json
from typing import Any

from agents import RunResult, RunResultStreaming, RunState, ToolApprovalItem

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Conversations
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.agent import NO_EDITS, Run, ToolUse, clone

_CUT_OFF = "The call was not run, because its arguments were cut off or are not a JSON object."


def ask(conversation: Conversation, requests: list[ToolApprovalItem]) -> None:
    group, run = conversation.group, conversation.group.run
    inner = {key: each.position() for key, each in group.inner.items() if items.open_calls(each.items)}
    group.document.update(**conversation.position(), inner=inner)
    for request in requests:
        call, use = _call(request), _use(run, request)
        if call["type"] != "function_call":
            run.request_approval(use, parameters=NO_EDITS)
        elif tool := group.tools.get((request.agent.name, call["name"])):
            run.request_approval(use, parameters=tool.params_json_schema)
        else:
            run.request_client_tool(use)


async def answered(group: Conversations, paused: dict[str, Any]) -> dict[str, Any]:
    """A paused conversation with the edits made, and with results for the calls that need not run."""
    run, history = group.run, clone(paused["items"])
    answers = {answer.call.id: answer for answer in run.answers if answer.call}
    repair = Repair.of(group.document)
    for call in items.open_calls(history):
        answer = answers.get(call_id(call))
        if answer and answer.refused:
            history.append(items.output(call, answer.refusal))
        elif await repair.stored_result(call_id(call)):
            history.append(items.output(call, await repair.result_text(call_id(call))))
        elif call["type"] == items.MCP_APPROVAL:
            arguments = items.arguments_of(call)
            await run.tool(call["name"], arguments, id=call_id(call), author=paused["agent"]).start()
            history.append(items.mcp_approval(call, True))
        elif answer and answer.call and answer.edited:
            call["arguments"] = json.dumps(answer.call.args)
    return {**paused, "items": history}


class Decisions:
    """Settles the requests for approval that the caller need not be asked about."""

    def __init__(self, group: Conversations) -> None:
        self._run, self._malformed = group.run, group.calls.malformed
        # An agent that paused as a tool had begun, so any approval that it needed itself was given.
        self._approved = {*group.paused}
        self._approved.update(
            answer.call.id for answer in self._run.answers if answer.call and answer.approved
        )

    async def applied_to(self, result: RunResult | RunResultStreaming) -> RunState[Any] | None:
        """The state to go on from, or None if nothing was settled."""
        state = None
        for request in result.interruptions:
            call = _call(request)
            if call_id(call) in self._approved:
                # An approval serves once, even if the model gives a later call the same id.
                self._approved.remove(call_id(call))
                state = state or result.to_state()
                state.approve(request)
            elif call_id(call) in self._malformed:
                (await _use(self._run, request).start()).end({"error": _CUT_OFF}, "failed")
                state = state or result.to_state()
                state.reject(request, rejection_message=_CUT_OFF)
        return state


def _call(request: ToolApprovalItem) -> Item:
    raw: Any = request.raw_item
    call: Item = raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_none=True)
    return call


def _use(run: Run, request: ToolApprovalItem) -> ToolUse:
    call = _call(request)
    return run.tool(
        items.name_of(call), items.arguments_of(call), id=call_id(call), author=request.agent.name
    )
