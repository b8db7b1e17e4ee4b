"""A run of the served agent: how it begins, how the SDK's runner is called, and how it ends."""

from typing import Any

from agents import Agent, InputGuardrailTripwireTriggered, MaxTurnsExceeded, RunResult, RunResultStreaming

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import errors, history, interrupts, items, patches
from runcontrol_server.adapters.openai_agents.conversation import Conversation
from runcontrol_server.adapters.openai_agents.copies import named
from runcontrol_server.adapters.openai_agents.items import Item
from runcontrol_server.agent import RunStopped, clone


async def run_served(root: Agent[Any], conversation: Conversation, context: Any) -> None:
    group, run = conversation.group, conversation.group.run
    patches.current.set(group)
    agent, input, earlier = await (_resume if run.answers else _begin_turn)(root, conversation)
    history.note_client_tools(group.document)
    try:
        result = await _run_past_answered_pauses(conversation, agent, input, context)
        by_model = bool(conversation.reply)
        conversation.finish(result.new_items)
    except BaseException as error:
        if isinstance(error, MaxTurnsExceeded) and error.run_data:
            conversation.finish(error.run_data.new_items)
        conversation.abandon()
        if isinstance(error, InputGuardrailTripwireTriggered):
            conversation.author = agent.name
            conversation.keep(earlier)
        if isinstance(error, Exception) and (explained := errors.explained(error, conversation.max_turns)):
            raise explained from error
        raise
    if result.interruptions:
        interrupts.ask(conversation, result.interruptions)
    elif not isinstance(result.final_output, str) or result.last_agent.output_type not in (None, str):
        run.set_output(result.final_output)
    elif not by_model:
        run.end_message(result.final_output, author=conversation.author)


async def _begin_turn(root: Agent[Any], conversation: Conversation) -> tuple[Agent[Any], Any, list[Item]]:
    """Gives the agent, its input, and the history that stands if a guardrail refuses the input."""
    group, config = conversation.group, conversation.config
    document = group.document
    earlier = await history.repaired(document)
    group.calls.ids.update(items.call_ids(earlier))
    last = named(root, document.value.get("agent", root.name)) or root
    agent = conversation.start(last)
    # The SDK runs only the first agent's, and a handoff must not be a way around the root's.
    inherited = [] if last is root else root.input_guardrails
    own = [*inherited, *(guardrail for guardrail in last.input_guardrails if guardrail not in inherited)]
    conversation.author = agent.name
    # A message that a stop kept a guardrail from checking must not reach the model in a later turn.
    is_guarded = own or config.input_guardrails
    earlier += [] if is_guarded else map(items.user, await Repair.of(document).missed())
    input = [*earlier, items.user(group.run.input)]
    conversation.keep(earlier if is_guarded else input)
    agent.input_guardrails = conversation.screening.watched(own)
    config.input_guardrails = conversation.screening.watched(config.input_guardrails or [])
    return agent, clone(input), earlier


async def _resume(root: Agent[Any], conversation: Conversation) -> tuple[Agent[Any], Any, list[Item]]:
    group = conversation.group
    stored = {**group.document.value, "items": history.stored(group.document)}
    for call_id, paused in stored["inner"].items():
        group.paused[call_id] = await interrupts.answered(group, paused)
    return *conversation.resume(root, await interrupts.answered(group, stored)), conversation.items


async def _run_past_answered_pauses(
    conversation: Conversation, agent: Agent[Any], input: Any, context: Any
) -> RunResult | RunResultStreaming:
    run, runner = conversation.group.run, patches.outer_runner()
    options = {**conversation.options(), "context": context}
    decisions = interrupts.Decisions(conversation.group)
    while True:
        result: RunResult | RunResultStreaming
        if run.streams_tokens:
            result = runner.run_streamed(agent, input, **options)
            async for _ in result.stream_events():
                pass
            if result.run_loop_task and result.run_loop_task.cancelled():
                raise RunStopped
        else:
            result = await runner.run(agent, input, **options)
        if (input := await decisions.applied_to(result)) is None:
            return result
