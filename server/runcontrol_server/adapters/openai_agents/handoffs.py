"""Copies of handoffs that report to the ledger, and what they leave of a conversation's position."""

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agents import Agent, Handoff, HandoffInputData

from runcontrol_server.adapters.openai_agents.filters import as_undisturbed
from runcontrol_server.adapters.openai_agents.marks import safety_of_handoff

if TYPE_CHECKING:
    from runcontrol_server.adapters.openai_agents.conversation import Conversation


def target_of(entry: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | None:
    """None for a custom handoff, which chooses its agent only when it is made."""
    target = entry._agent_ref and entry._agent_ref() if isinstance(entry, Handoff) else entry
    return target if isinstance(target, Agent) else None


def watched(
    original: Handoff[Any, Any],
    source: Agent[Any],
    conversation: "Conversation",
    copy_of: Callable[[Agent[Any]], Agent[Any]],
) -> Handoff[Any, Any]:
    config, group = conversation.config, conversation.group
    own_filter = original.input_filter or config.handoff_input_filter
    nests = original.nest_handoff_history
    nests = config.nest_handoff_history if nests is None else nests

    async def invoke(context: Any, arguments: str) -> Agent[Any]:
        use = conversation.hand_off(original.tool_name, safety_of_handoff(original))
        target = target_of(original)
        if not (target and use.recall()):
            await use.start()
            try:
                target = await original.on_invoke_handoff(context, arguments)
            except Exception as error:
                use.fail(error)
                raise
            with group.run.together():
                group.save_context()
                use.end(original.get_transfer_message(target))
        if own_filter or nests:
            conversation.rewrite_history(keeps_input=bool(own_filter))
        conversation.progress.owes_guardrails = config.run_handoff_input_guardrails
        return copy_of(target)

    async def filter_input(data: HandoffInputData) -> Any:
        assert own_filter
        progress = conversation.progress
        result = own_filter(data if progress.given is None else as_undisturbed(data, progress.given, source))
        result = await result if inspect.isawaitable(result) else result
        if isinstance(result, HandoffInputData):
            progress.given = 1 if isinstance(result.input_history, str) else len(result.input_history)
        return result

    handoff = copy.copy(original)
    handoff.on_invoke_handoff = invoke
    handoff.input_filter = filter_input if own_filter else None
    return handoff
