"""A run of a functional workflow, one that `@workflow` made of a function."""

import copy
from typing import Any, get_type_hints

from agent_framework import FunctionalWorkflow, FunctionalWorkflowAgent, FunctionalWorkflowDefinition

from runcontrol_server.adapters.agent_framework import requests, typed
from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.outputs import Outputs
from runcontrol_server.adapters.agent_framework.pickles import Pickles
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
    run, document, workflow = hosting.run, hosting.document, blueprint.copy()
    loaded: set[str] = set()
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
        message = typed.first_message([blueprint.input_type], run.input)
    events = await finished(workflow.run(message, stream=run.streams_tokens, responses=responses or None))
    outputs = Outputs(run)
    for event in events:
        outputs.report(event)
    pending = {event.request_id: event for event in events.get_request_info_events()}
    if pending:
        replay = {name: value for name, value in vars(workflow).items() if name.startswith(_REPLAY)}
        pause = {"replay": replay, "responses": responses, "requests": pending}
        document.update(pause=blueprint.pickles.encode(pause, loaded))
    for request in pending.values():
        requests.ask(hosting, request)
