"""Tells from an agent's make-up whether it can check a reply, or a user's message."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import Agent, TextOutput
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    DynamicCapability,
    Hooks,
    ProcessEventStream,
    ProcessHistory,
    RaiseContentFilterError,
    WrapperCapability,
)
from pydantic_ai.models.wrapper import WrapperModel

from runcontrol_server.adapters.pydantic_ai.models import models_in

# The hooks that enclose a whole run, step or model call, or that can put other hooks there.
_ENCLOSING_HOOKS = {
    "for_agent",
    "for_run",
    "get_wrapper_model",
    "wrap_run",
    "before_node_run",
    "wrap_node_run",
    "wrap_model_request",
}
_INPUT_HOOKS = {
    *_ENCLOSING_HOOKS,
    "before_run",
    "process_history",
    "before_model_request",
    "prepare_model_request",
}
_REPLY_HOOKS = {
    *_ENCLOSING_HOOKS,
    "after_run",
    "after_node_run",
    "after_model_request",
    "wrap_run_event_stream",
    *(f"{when}_output_{stage}" for when in ("before", "wrap", "after") for stage in ("validate", "process")),
}


class Guards:
    def __init__(self, agent: AbstractAgent[Any, Any], options: dict[str, Any]) -> None:
        """`options` are those for `agent.run`, which can add capabilities and replace the model."""
        capabilities = _leaves([agent.root_capability, *(options.get("capabilities") or ())])
        models = list(models_in(options.get("model") or agent.model))
        self.screen_input = any(
            _has_hook(capability, _INPUT_HOOKS) or isinstance(capability, ProcessHistory)
            for capability in capabilities
        )
        self.check_replies = (
            _checks_output(agent)
            or _has_text_function(options.get("output_type") or agent.output_type)
            or any(_has_hook(capability, _REPLY_HOOKS) for capability in capabilities)
            or any(isinstance(each, ProcessEventStream | RaiseContentFilterError) for each in capabilities)
            or any(map(_judges_responses, [*capabilities, *models]))
            or any(isinstance(model, WrapperModel) and _overrides(model, "request") for model in models)
        )


def _leaves(capabilities: Iterable[Any]) -> list[Any]:
    leaves: list[Any] = []
    for capability in capabilities:
        if isinstance(capability, AbstractCapability):
            capability.apply(leaves.append)
        else:
            leaves.append(DynamicCapability(capability))
    wrapped = [leaf.wrapped for leaf in leaves if isinstance(leaf, WrapperCapability)]
    return leaves + _leaves(wrapped) if wrapped else leaves


def _has_hook(capability: Any, hooks: set[str]) -> bool:
    """What a dynamic capability will be is not known until a run."""
    return (
        isinstance(capability, DynamicCapability)
        or (isinstance(capability, Hooks) and any(map(capability._get, hooks)))
        or any(_overrides(capability, hook) for hook in hooks)
    )


def _overrides(value: object, method: str) -> bool:
    """Whether the method is the application's. Pydantic AI's own, such as tracing, leave the text alone."""
    return not getattr(type(value), method).__module__.startswith("pydantic_ai.")


def _checks_output(agent: AbstractAgent[Any, Any]) -> bool:
    if _overrides(agent, "run") or _overrides(agent, "iter"):
        return True
    if isinstance(agent, WrapperAgent):
        return _checks_output(agent.wrapped)
    return isinstance(agent, Agent) and bool(agent._output_validators)


def _has_text_function(output_type: Any) -> bool:
    if isinstance(output_type, list | tuple):
        return any(map(_has_text_function, output_type))
    return isinstance(output_type, TextOutput)


def _judges_responses(value: object) -> bool:
    """A fallback or a retry can depend on what the model said, and some look only at unstreamed responses."""
    predicates = getattr(value, "_predicates", None)
    return any(
        getattr(predicates, name, None)
        for name in ("response_handlers", "content_filter", "output_token_limit")
    )
