"""A run of a workflow that is a graph of executors."""

import copy
from typing import Any

from agent_framework import AgentExecutor, AgentResponse, Workflow, WorkflowExecutor, normalize_messages

from runcontrol_server.adapters.agent_framework import interrupts, middleware, requests, typed, unfinished
from runcontrol_server.adapters.agent_framework.blueprints import Blueprint
from runcontrol_server.adapters.agent_framework.checkpoints import Checkpoints
from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting
from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.progress import enclosing
from runcontrol_server.adapters.agent_framework.responses import finished, given
from runcontrol_server.adapters.agent_framework.run import start
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.agent_framework.tools import note_handoff
from runcontrol_server.adapters.common.steering import with_steering
from runcontrol_server.agent import RunStopped, clone


async def run_workflow(blueprint: Blueprint, hosting: Hosting) -> None:
    run, document = hosting.run, hosting.document
    workflow = blueprint.copy(streams=run.streams_tokens)
    executors = workflow.executors
    hosting.runner_context = workflow._runner.context
    hosting.agent_executors = {name for name in executors if isinstance(executors[name], AgentExecutor)}
    _attach_agents(hosting, workflow, "")
    message = None if run.answers else await typed.first_message(workflow.input_types, run)
    checkpoints = Checkpoints(hosting, workflow, blueprint.pickles)
    restored, pending = checkpoints.latest.checkpoint_id, checkpoints.latest.pending_request_info_events
    responses = {} if checkpoints.is_midway else await requests.responses(hosting, pending)
    if hosting.is_continued:
        enclosing.get().omit_messages(run)
    else:
        memories, input = await recalled(document), await with_steering(run)
        with document.together():
            hosting.begin_task()
            document.update(agents=memories)
            if not run.answers:
                document.update(turns=unfinished.with_new_turn(document, memories, input))
            interrupts.store_denials(hosting)
    options: dict[str, Any] = {
        "checkpoint_storage": checkpoints,
        "tools": interrupts.client_tools(run) or None,
    }
    if checkpoints.is_midway:
        stream = workflow.run(stream=True, checkpoint_id=restored, **options)
    elif run.answers:
        for cancelled in pending.keys() - responses.keys():
            del pending[cancelled]
        stream = workflow.run(stream=True, checkpoint_id=restored, responses=responses, **options)
    else:
        # One call cannot both restore and take a message.
        await workflow.run(checkpoint_id=restored, checkpoint_storage=checkpoints)
        stream = workflow.run(message, stream=True, **options)
    async with stream:
        # The executors' events do not come this way. Each is reported as it is added.
        async for event in stream:
            if event.type == "superstep_completed":
                checkpoints.check(event.iteration)
            elif event.type == "superstep_started":
                checkpoints.stores = True
                if run.signal.aborted:
                    raise RunStopped
    for request in checkpoints.latest.pending_request_info_events.values():
        requests.ask(hosting, request)


def _attach_agents(hosting: Hosting, workflow: Workflow, path: str) -> None:
    for name, executor in workflow.executors.items():
        if isinstance(executor, WorkflowExecutor):
            _attach_agents(hosting, executor.workflow, f"{path}{name}/")
        elif isinstance(executor, AgentExecutor):
            final = not path and workflow.is_terminal_executor(name)
            speaks = final or (not path and workflow.is_intermediate_executor(name))
            _attach_agent(hosting, executor, path + name, speaks, final)


def _attach_agent(hosting: Hosting, executor: AgentExecutor, key: str, speaks: bool, final: bool) -> None:
    """Its session is kept apart from the checkpoint, which has nothing of a step that was cut off."""
    attached: Any = executor.agent
    agent = copy.copy(attached)

    def run_attached(messages: Any = None, *, session: Any = None, **arguments: Any) -> Any:
        outer = enclosing.get()
        progress = outer.begin("agent")
        if "response" in progress.value:
            return _earlier_response(agent, progress.value["response"], arguments.get("stream", False))
        memory = Memory(hosting.document, progress, agent, executor.id, key)
        inputs = normalize_messages(messages)
        missed = unfinished.missed_by(key, inputs, hosting.document)
        inputs = memory.begin(inputs, hosting.document.value["agents"], missed)
        speaker = Speaker(hosting.run, executor.id, outer, middleware.checks_responses(agent))
        agent_call = AgentCall(executor.id, progress, speaker if speaks else None, memory)
        return start(hosting, agent, agent_call, inputs, _kept, gives_output=final, **arguments)

    attached.run = run_attached


def _kept(response: AgentResponse[Any]) -> Json:
    return {"response": response.to_dict()}


def _earlier_response(agent: Any, stored: Json, streams: bool) -> Any:
    """An agent that had ended does not run again with its executor, since its session has moved on."""
    response = AgentResponse.from_dict(clone(stored))
    response._response_format = getattr(agent, "default_options", {}).get("response_format")
    for content in (content for message in response.messages for content in message.contents):
        if content.type == "function_call":
            note_handoff(getattr(agent, "middleware", None) or [], content.name, content.call_id)
    return given(response) if streams else finished(given(response))
