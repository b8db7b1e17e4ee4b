"""The SDK's pauses as interrupts, and their answers as the items that it goes on from."""

import json
from typing import Any

from agents import Agent, Handoff, RunResult, RunResultStreaming, RunState, ToolApprovalItem, handoff

from runcontrol_server.adapters.common.attempts import Question
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Conversations
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.adapters.openai_agents.marks import safety_of_handoff
from runcontrol_server.adapters.openai_agents.recall import problem_in
from runcontrol_server.agent import NO_EDITS, Run, ToolResult, ToolUse, clone

_CUT_OFF = "The call was not run, because its arguments were cut off or are not a JSON object."


def questions(conversation: Conversation, requests: list[ToolApprovalItem]) -> list[Question]:
    """It also stores the positions of the agents that have asked as tools."""
    group, asked = conversation.group, []
    inner = {key: each.position() for key, each in group.inner.items() if items.open_calls(each.items)}
    group.document.update(inner=inner)
    for request in requests:
        call, author = _call(request), request.agent.name
        question = Question(
            id=call_id(call), name=items.name_of(call), args=items.arguments_of(call), author=author
        )
        if call["type"] != "function_call":
            question["parameters"] = NO_EDITS
        elif tool := group.tools.get((author, call["name"])):
            question["parameters"] = tool.params_json_schema
        asked.append(question)
    return asked


async def answered(group: Conversations, paused: dict[str, Any], agent: Agent[Any] | None) -> dict[str, Any]:
    """A position with the edits made, and with results for the calls that the SDK is not to be given."""
    run, history = group.run, clone(paused["items"])
    answers = {answer.call.id: answer for answer in run.answers if answer.call}
    repair = Repair.of(group.document)
    _revoke_used_approvals(group, history)
    for call in items.open_calls(history):
        answer, earlier = answers.get(call_id(call)), group.calls.earlier_result(call)
        if answer and answer.refused:
            history.append(items.output(call, answer.refusal))
        elif answer and answer.reason != "tool_call":
            history.append(items.output(call, await repair.result_text(call_id(call))))
        elif earlier and _is_closed_here(call, earlier, agent):
            history.append(items.output(call, problem_in(earlier)))
        elif answer and call["type"] == items.MCP_APPROVAL:
            arguments = items.arguments_of(call)
            await run.tool(call["name"], arguments, id=call_id(call), author=paused["agent"]).start()
            history.append(items.mcp_approval(call, True))
        elif answer and answer.call and answer.edited:
            call["arguments"] = json.dumps(answer.call.args)
    return {**paused, "items": history}


def _is_closed_here(call: Item, earlier: ToolResult, agent: Agent[Any] | None) -> bool:
    """A function tool recalls its own result, and so does a handoff that was made or is safe to repeat."""
    if call["type"] != "function_call":
        return True
    for entry in agent.handoffs if agent else ():
        made = entry if isinstance(entry, Handoff) else handoff(entry)
        if made.tool_name == call["name"]:
            return earlier.outcome != "succeeded" and not (
                earlier.outcome == "unknown" and safety_of_handoff(made)
            )
    return False


def _revoke_used_approvals(group: Conversations, history: list[Item]) -> None:
    """The provider runs a hosted MCP call whenever a prompt ends with its approval."""
    for index in reversed(range(len(history))):
        item = history[index]
        if not items.is_output(item):
            return
        if item.get("approve") and (earlier := group.calls.earlier_result(item)):
            history[index] = {
                **item,
                "approve": False,
                "reason": f"It was already made: {problem_in(earlier)}",
            }


class Decisions:
    """Settles the requests for approval that the caller need not be asked about."""

    def __init__(self, group: Conversations) -> None:
        self._run, self._calls = group.run, group.calls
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
            earlier = self._calls.earlier_result(call)
            # A call that has finished will only be recalled.
            if call_id(call) in self._approved or (earlier and earlier.outcome != "unknown"):
                # An approval serves once, even if the model gives a later call the same id.
                self._approved.discard(call_id(call))
                state = state or result.to_state()
                state.approve(request)
            elif call_id(call) in self._calls.malformed:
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
