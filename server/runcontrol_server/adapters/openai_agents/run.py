"""A run of the served agent: its history, its answers, its stream and how it ends."""

from dataclasses import replace
from typing import Any

from agents import (
    Agent,
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunResultStreaming,
    ToolApprovalItem,
)

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import interrupts, items, patches
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Shared
from runcontrol_server.adapters.openai_agents.copies import named
from runcontrol_server.adapters.openai_agents.history import repaired
from runcontrol_server.agent import AgentError, RunStopped, clone


async def run_root(root: Agent[Any], shared: Shared, context: Any, config: RunConfig) -> None:
    run, document = shared.run, shared.document
    patches.current.set(shared)
    config = replace(config, group_id=config.group_id or run.session_id)
    conversation = Conversation(shared, config, served=True)
    if run.answers:
        shared.paused = {
            id: await interrupts.answered(shared, it) for id, it in document.value["inner"].items()
        }
        agent, input = conversation.resume(root, await interrupts.answered(shared, document.value))
        earlier = conversation.items
    else:
        earlier = await repaired(document)
        last = named(root, document.value.get("agent", root.name)) or root
        agent = conversation.start(last)
        if last is not root:
            # The SDK runs only the first agent's, and a handoff must not be a way around the root's.
            agent.input_guardrails = [*root.input_guardrails, *last.input_guardrails]
        conversation.author = agent.name
        # A message that a blocking guardrail never got to check must not reach the model.
        screened = not all(
            it.run_in_parallel for it in [*agent.input_guardrails, *(config.input_guardrails or ())]
        )
        earlier += [] if screened else [items.user(it) for it in await Repair.of(document).missed()]
        history = [*earlier, items.user(run.input)]
        conversation.keep(earlier if screened else history)
        input = clone(history)
    try:
        result = await _stream(conversation, agent, input, context)
    except InputGuardrailTripwireTriggered as error:
        conversation.withdraw_reply()
        conversation.author = agent.name
        conversation.keep(earlier)
        name = error.guardrail_result.guardrail.get_name()
        raise AgentError(f"The guardrail {name!r} refused the input") from None
    except OutputGuardrailTripwireTriggered as error:
        conversation.withdraw_reply()
        name = error.guardrail_result.guardrail.get_name()
        raise AgentError(f"The guardrail {name!r} refused the answer") from None
    except Exception:
        # The model had finished its answer, so a guardrail raised at it, or it did not fit `output_type`.
        if conversation.reply and not run.signal.aborted:
            conversation.withdraw_reply()
        raise
    by_model = bool(conversation.reply)
    conversation.finish(result.new_items)
    if result.interruptions:
        interrupts.ask(shared, result.interruptions)
    elif not isinstance(result.final_output, str) or result.last_agent.output_type not in (None, str):
        run.set_output(result.final_output)
    elif not by_model:
        run.end_message(result.final_output, author=conversation.author)


async def _stream(
    conversation: Conversation, agent: Agent[Any], input: Any, context: Any
) -> RunResultStreaming:
    """Runs the agent on through each pause that the caller has already answered."""
    shared, run = conversation.shared, conversation.shared.run
    # An agent that paused as a tool had begun, so any approval that it needed itself was given.
    approved = {it.call.id for it in run.answers if it.call and it.approved} | shared.paused.keys()
    while True:
        result = patches.outer_runner().run_streamed(
            agent, input, context=context, max_turns=None, run_config=conversation.config
        )
        async for event in result.stream_events():
            if event.type == "raw_response_event":
                conversation.on_model_event(event.data)
        if result.run_loop_task and result.run_loop_task.cancelled():
            raise RunStopped
        granted = [it for it in result.interruptions if _spend(approved, it)]
        if not granted:
            return result
        input = result.to_state()
        for it in granted:
            input.approve(it)


def _spend(approved: set[str], request: ToolApprovalItem) -> bool:
    """An approval serves once, even if the model gives a later call the same id."""
    found = request.call_id in approved
    approved.discard(request.call_id or "")
    return found
