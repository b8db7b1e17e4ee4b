"""A run of the served agent: how it begins, how the SDK's runner is called, and how it ends."""

import json
import logging
from typing import Any

from agents import Agent, InputGuardrailTripwireTriggered, MaxTurnsExceeded, RunResult, RunResultStreaming

from runcontrol_server.adapters.common.attempts import Ending, end, follows_failure, has_recorded
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.common.steering import with_steering
from runcontrol_server.adapters.openai_agents import errors, history, interrupts, items, patches
from runcontrol_server.adapters.openai_agents.conversation import Conversation
from runcontrol_server.adapters.openai_agents.copies import named
from runcontrol_server.adapters.openai_agents.items import Item
from runcontrol_server.adapters.openai_agents.progress import Progress
from runcontrol_server.agent import AgentError, Document, RunStopped, clone, encodable, json_text

log = logging.getLogger("runcontrol.agent")


def goes_on(document: Document) -> bool:
    """Whether an earlier attempt has put this run's message or answers in the history."""
    if not has_recorded(document.run):
        return False
    if "stage" not in document.value:
        raise AgentError(
            "An earlier release stored this turn without its position. Send a new message instead"
        )
    return bool(document.value["stage"] != "screening")


async def run_served(root: Agent[Any], conversation: Conversation, context: Any) -> None:
    group, run = conversation.group, conversation.group.run
    is_continued = goes_on(group.document)
    if is_continued and (ending := group.document.value["ending"]) is not None:
        end(run, ending)
        return
    patches.current.set(group)
    agent, input, earlier = await (_resume if is_continued or run.answers else _begin_turn)(
        root, conversation
    )
    try:
        result = await _run_past_answered_pauses(conversation, agent, input, context)
        with run.together():
            ending = _finish(conversation, result)
    except BaseException as error:
        if isinstance(error, MaxTurnsExceeded) and error.run_data:
            conversation.finish(error.run_data.new_items)
        conversation.abandon()
        explained = errors.explained(error, conversation.max_turns) if isinstance(error, Exception) else None
        if isinstance(error, InputGuardrailTripwireTriggered):
            _drop_turn(conversation, agent, earlier, str(explained))
        if explained:
            raise explained from error
        raise
    end(run, ending)


def _finish(conversation: Conversation, result: RunResult | RunResultStreaming) -> Ending:
    by_model, ending = bool(conversation.reply), Ending()
    is_text = isinstance(result.final_output, str) and result.last_agent.output_type in (None, str)
    if not (result.interruptions or is_text):
        ending["output"] = json.loads(json_text(encodable(result.final_output)))
    conversation.finish(result.new_items)
    if result.interruptions:
        ending["questions"] = interrupts.questions(conversation, result.interruptions)
    elif is_text and not by_model:
        conversation.group.run.end_message(result.final_output, author=conversation.author)
    conversation.group.document.update(ending=ending, notes=None)
    return ending


def _drop_turn(conversation: Conversation, agent: Agent[Any], earlier: list[Item], refusal: str) -> None:
    """A retry has the message checked again, unless the refusal came after a handoff, when work was done."""
    is_final = conversation.progress.model_calls > 0
    conversation.author, conversation.progress.stage = agent.name, "started" if is_final else "screening"
    conversation.keep(earlier, ending=Ending(failure=refusal) if is_final else None)


def _last_agent(root: Agent[Any], document: Document) -> Agent[Any]:
    name = document.value.get("agent", root.name)
    if found := named(root, name):
        return found
    log.warning(
        "The agent %r had the turn, but no handoff leads to it, so %r takes the message", name, root.name
    )
    return root


async def _begin_turn(root: Agent[Any], conversation: Conversation) -> tuple[Agent[Any], Any, list[Item]]:
    """Gives the agent, its input, and the history that stands if a guardrail refuses the input."""
    group, config = conversation.group, conversation.config
    document = group.document
    earlier = await history.repaired(document)
    group.calls.ids.update(items.call_ids(earlier))
    last = _last_agent(root, document)
    agent = conversation.start(last)
    # The SDK runs only the first agent's, and a handoff must not be a way around the root's.
    inherited = [] if last is root else root.input_guardrails
    own = [*inherited, *(guardrail for guardrail in last.input_guardrails if guardrail not in inherited)]
    conversation.author = agent.name
    # A message that a stop kept a guardrail from checking must not reach the model in a later turn.
    is_guarded = own or config.input_guardrails
    earlier += [] if is_guarded else map(items.user, await Repair.of(document).missed())
    input = [*earlier, items.user(await with_steering(group.run) if is_guarded else group.run.input)]
    conversation.progress = Progress(stage="screening" if is_guarded else "ready", given=len(input))
    conversation.keep(earlier if is_guarded else input, **history.beginning(document))
    agent.input_guardrails = conversation.screening.watched(own)
    config.input_guardrails = conversation.screening.watched(config.input_guardrails or [])
    return agent, clone(input), earlier


async def _resume(root: Agent[Any], conversation: Conversation) -> tuple[Agent[Any], Any, list[Item]]:
    group, document = conversation.group, conversation.group.document
    stored = {**document.value, "items": history.stored(document)}
    if group.run.attempts and follows_failure(document):
        stored["model_calls"] = 0
    # The sub-agents that asked are of no concern once their calls have results.
    if group.run.answers and not stored["inner"].keys().isdisjoint(
        items.call_ids(items.open_calls(stored["items"]))
    ):
        for call_id, paused in stored["inner"].items():
            group.paused[call_id] = await interrupts.answered(group, paused, None)
    position = await interrupts.answered(group, stored, named(root, stored["agent"]))
    with group.run.together():
        agent, input = conversation.resume(root, position)
        document.update(**history.beginning(document))
    return agent, input, history.before_last_message(conversation.items)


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
