"""A run of a functional workflow, one that `@workflow` made of a function."""

import copy
from typing import Any, get_type_hints

from agent_framework import (
    FunctionalWorkflow,
    FunctionalWorkflowAgent,
    FunctionalWorkflowDefinition,
    WorkflowEvent,
)

from runcontrol_server.adapters.agent_framework import interrupts, requests, typed
from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.outputs import Outputs
from runcontrol_server.adapters.agent_framework.pickles import Pickles
from runcontrol_server.adapters.agent_framework.progress import Progress, enclosing
from runcontrol_server.adapters.agent_framework.responses import finished
from runcontrol_server.agent import AgentError

# The attributes in which a paused workflow keeps its message, its state and its steps' results. With a
# checkpoint storage instead, the framework would refuse steps that are fine in a workflow that never asks.
_REPLAY = "_last_"


class FunctionalBlueprint:
    def __init__(
        self, target: FunctionalWorkflow | FunctionalWorkflowDefinition | FunctionalWorkflowAgent
    ) -> None:
        if isinstance(target, FunctionalWorkflowAgent):
            target = target._workflow
        function = target._func
        self._workflow = FunctionalWorkflow(function, name=target.name)
        if not self._workflow._non_ctx_param_names:
            raise AgentError(f"the workflow {target.name} has no parameter for the user's message")
        hints = _hints(function)
        self.input_type = hints.get(self._workflow._non_ctx_param_names[0], Any)
        steps, _ = FunctionalWorkflow._discover_workflow_dependencies(function)
        declared = [*hints.values(), *(hint for step in steps for hint in _hints(step._func).values())]
        self.pickles = Pickles([function, *steps], declared)

    def copy(self) -> Any:
        return copy.copy(self._workflow)


def _hints(function: Any) -> dict[str, Any]:
    try:
        return get_type_hints(function)
    except NameError:
        return {}


async def run_functional(blueprint: FunctionalBlueprint, hosting: Hosting) -> None:
    loaded: set[str] = set()
    if hosting.is_continued and hosting.progress.value.get("asks"):
        pending = blueprint.pickles.decode(hosting.document.value["pause"]["requests"], loaded)
    else:
        pending = await _run_function(blueprint, hosting, loaded)
    for request in pending.values():
        requests.ask(hosting, request)


async def _run_function(blueprint: FunctionalBlueprint, hosting: Hosting, loaded: set[str]) -> dict[str, Any]:
    """Gives the requests that it ends with."""
    run, document, workflow = hosting.run, hosting.document, blueprint.copy()
    message, responses = None, {}
    if run.answers:
        pause = blueprint.pickles.decode(document.value["pause"], loaded)
        if pause["replay"]["_last_graph_signature_hash"] != workflow._compute_signature_hash():
            raise AgentError("The workflow's code has changed since it asked, so it cannot take the answer")
        vars(workflow).update(pause["replay"])
        # The function starts again from its top, so it needs the earlier answers too.
        responses = pause["responses"] | dict.fromkeys(pause["requests"])
        responses |= await requests.responses(hosting, pause["requests"])
    else:
        message = await typed.first_message([blueprint.input_type], run)
    with document.together():
        hosting.begin_task()
        interrupts.store_denials(hosting)
    if hosting.is_continued:
        enclosing.get().omit_messages(run)
    _report_events(hosting, workflow)
    events = await finished(workflow.run(message, stream=run.streams_tokens, responses=responses or None))
    pending = {event.request_id: event for event in events.get_request_info_events()}
    if pending:
        replay = {name: value for name, value in vars(workflow).items() if name.startswith(_REPLAY)}
        pause = {"replay": replay, "responses": responses, "requests": pending}
        with document.together():
            document.update(pause=blueprint.pickles.encode(pause, loaded))
            hosting.progress.update(asks=True)
    return pending


def _report_events(hosting: Hosting, workflow: Any) -> None:
    """The framework keeps its events until the function ends, and a step that is finished adds none again."""
    execute = workflow._execute
    outputs_by_step: dict[Progress, Outputs] = {}

    async def execute_reporting(context: Any, message: Any) -> Any:
        add_event = context.add_event

        async def report(event: WorkflowEvent[Any]) -> None:
            await add_event(event)
            progress = enclosing.get()
            outputs_by_step.setdefault(progress, Outputs(hosting, progress)).report(event)

        context.add_event = report
        return await execute(context, message)

    workflow._execute = execute_reporting
