"""A run of a workflow."""

import copy
from itertools import takewhile
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentResponse,
    AgentResponseUpdate,
    Content,
    Message,
    Workflow,
    WorkflowEvent,
    WorkflowExecutor,
    normalize_messages,
)

from runcontrol_server.adapters.agent_framework import history, interrupts, typed
from runcontrol_server.adapters.agent_framework.checkpoints import Checkpoints
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.run import begin, start
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.agent_framework.templates import Template
from runcontrol_server.adapters.agent_framework.watching import AgentCall, FrameworkRun
from runcontrol_server.agent import Run, RunStopped

_STEPS = {"executor_invoked", "executor_completed", "executor_failed"}
_UNREPORTED = {"started", "status", "failed", "request_info", "superstep_started"}


async def run_workflow(template: Template, run: Run) -> None:
    framework_run, workflow = begin(run), template.copy()
    message = None if run.answers else typed.first_message(workflow, run.input)
    _attach_agents(framework_run, workflow, "")
    framework_run.document.update(agents=await recalled(run, framework_run.document))
    checkpoints = Checkpoints(run, framework_run.document, workflow)
    restored = checkpoints.latest.checkpoint_id
    options: dict[str, Any] = {
        "checkpoint_storage": checkpoints,
        "tools": interrupts.client_tools(run) or None,
    }
    if run.answers:
        responses = await _responses(framework_run, checkpoints.latest.pending_request_info_events)
        stream = workflow.run(stream=True, checkpoint_id=restored, responses=responses, **options)
    else:
        # One call cannot both restore and take a message.
        await workflow.run(checkpoint_id=restored, checkpoint_storage=checkpoints)
        stream = workflow.run(message, stream=True, **options)
    outputs = _Outputs(run, workflow)
    async with stream:
        async for event in stream:
            if event.type == "superstep_completed":
                checkpoints.check(event.iteration)
            elif event.type == "superstep_started" and run.signal.aborted:
                raise RunStopped
            elif event.type not in _UNREPORTED:
                outputs.report(event)
    for request in checkpoints.latest.pending_request_info_events.values():
        _ask(framework_run, request)


def _attach_agents(framework_run: FrameworkRun, workflow: Workflow, path: str) -> None:
    for id, executor in workflow.executors.items():
        if isinstance(executor, WorkflowExecutor):
            _attach_agents(framework_run, executor.workflow, f"{path}{id}/")
        elif isinstance(executor, AgentExecutor):
            final = not path and workflow.is_terminal_executor(id)
            shown = final or (not path and workflow.is_intermediate_executor(id))
            _attach_agent(framework_run, executor, path + id, shown, final)


def _attach_agent(
    framework_run: FrameworkRun, executor: AgentExecutor, key: str, shown: bool, final: bool
) -> None:
    """Its session is kept apart from the checkpoint, which has nothing of a step that was cut off."""
    attached: Any = executor.agent
    agent, run = copy.copy(attached), framework_run.run

    def run_attached(messages: Any = None, *, session: Any = None, **options: Any) -> Any:
        memories, memory = (
            framework_run.document.value["agents"],
            Memory(run, framework_run.document, agent, executor.id, key),
        )
        inputs = history.without_repeats(
            normalize_messages(messages), memories.get(key, {}).get("messages", [])
        )
        memory.begin(inputs, memories, [])
        agent_call = AgentCall(executor.id, Speaker(run, executor.id) if shown else None, memory)
        return start(framework_run, agent, agent_call, inputs, final, **options)

    attached.run = run_attached


def _ask(framework_run: FrameworkRun, request: WorkflowEvent[Any]) -> None:
    data, executor = request.data, request.source_executor_id
    if isinstance(data, Content) and data.user_input_request:
        interrupts.ask(framework_run, data, executor, request.request_id)
        return
    texts = (data, *(getattr(data, name, None) for name in ("prompt", "question", "message")))
    framework_run.run.interrupt(
        next((it for it in texts if isinstance(it, str)), ""),
        schema=typed.schema_of(request.response_type),
        metadata={"executor": executor, "request": _plain(data)},
        context={"id": request.request_id},
    )


async def _responses(framework_run: FrameworkRun, pending: dict[str, WorkflowEvent[Any]]) -> dict[str, Any]:
    responses = {}
    for answer in framework_run.run.answers:
        id = answer.context["id"]
        if "content" in answer.context:
            responses[id] = await interrupts.reply(framework_run, answer)
        elif answer.cancelled:
            del pending[id]
        else:
            responses[id] = typed.response(answer.payload, pending[id].response_type)
    return responses


def _plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else value


class _Outputs:
    def __init__(self, run: Run, workflow: Workflow) -> None:
        self._run = run
        self._workflow = workflow
        self._speakers: dict[str, Speaker] = {}

    def report(self, event: WorkflowEvent[Any]) -> None:
        id = event.executor_id or ""
        if event.type in ("output", "intermediate"):
            self._output(id, event.data, final=event.type == "output")
        elif event.type in _STEPS:
            if event.type == "executor_completed" and id in self._speakers:
                self._speakers.pop(id).end()
            self._run.emit(f"agent_framework:{event.type}", {"executor": id})
        else:
            self._run.emit(f"agent_framework:{event.type}", {"executor": id, "data": _plain(event.data)})

    def _output(self, id: str, data: Any, final: bool) -> None:
        is_reply = isinstance(data, AgentResponse | AgentResponseUpdate)
        if is_reply and isinstance(self._workflow.executors.get(id), AgentExecutor):
            # Its speaker has streamed it, ahead of the workflow's queue.
            return
        speaker = self._speakers.get(id) or self._speakers.setdefault(id, Speaker(self._run, id))
        messages = data.messages if isinstance(data, AgentResponse) else data
        messages = [messages] if isinstance(messages, Message) else messages
        if isinstance(data, AgentResponseUpdate):
            speaker.update(data)
        elif isinstance(data, str):
            speaker.end()
            speaker.end(data)
        elif isinstance(messages, list) and messages and all(isinstance(it, Message) for it in messages):
            answers = list(takewhile(lambda it: it.role == "assistant", reversed(messages)))
            speaker.end()
            for message in reversed(answers):
                Speaker(self._run, message.author_name or id).answer([message])
        elif final:
            self._run.set_output(_plain(data))
        else:
            self._run.emit("agent_framework:intermediate", {"executor": id, "data": _plain(data)})
