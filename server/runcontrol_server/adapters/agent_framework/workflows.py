"""A run of a workflow that is a graph of executors."""

import copy
from typing import Any

from agent_framework import AgentExecutor, Workflow, WorkflowExecutor, normalize_messages

from runcontrol_server.adapters.agent_framework import history, interrupts, requests, typed
from runcontrol_server.adapters.agent_framework.blueprints import Blueprint
from runcontrol_server.adapters.agent_framework.checkpoints import Checkpoints
from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.outputs import Outputs
from runcontrol_server.adapters.agent_framework.run import start
from runcontrol_server.agent import RunStopped


async def run_workflow(blueprint: Blueprint, hosting: Hosting) -> None:
    run, document = hosting.run, hosting.document
    workflow = blueprint.copy(streams=run.streams_tokens)
    message = None if run.answers else typed.first_message(workflow.input_types, run.input)
    _attach_agents(hosting, workflow, "")
    document.update(agents=await recalled(document))
    checkpoints = Checkpoints(document, workflow, blueprint.pickles)
    restored, pending = checkpoints.latest.checkpoint_id, checkpoints.latest.pending_request_info_events
    responses = await requests.responses(hosting, pending)
    options: dict[str, Any] = {
        "checkpoint_storage": checkpoints,
        "tools": interrupts.client_tools(run) or None,
    }
    if run.answers:
        for cancelled in pending.keys() - responses.keys():
            del pending[cancelled]
        stream = workflow.run(stream=True, checkpoint_id=restored, responses=responses, **options)
    else:
        # One call cannot both restore and take a message.
        await workflow.run(checkpoint_id=restored, checkpoint_storage=checkpoints)
        stream = workflow.run(message, stream=True, **options)
    executors = workflow.executors
    outputs = Outputs(run, {name for name in executors if isinstance(executors[name], AgentExecutor)})
    async with stream:
        async for event in stream:
            if event.type == "superstep_completed":
                checkpoints.check(event.iteration)
            elif event.type == "superstep_started" and run.signal.aborted:
                raise RunStopped
            outputs.report(event)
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
        memories = hosting.document.value["agents"]
        stored = memories.get(key, {}).get("messages", [])
        inputs = history.without_repeats(normalize_messages(messages), stored)
        memory = Memory(hosting.document, agent, executor.id, key)
        memory.begin(inputs, memories, [])
        return start(hosting, agent, memory, inputs, speaks=speaks, gives_output=final, **arguments)

    attached.run = run_attached
