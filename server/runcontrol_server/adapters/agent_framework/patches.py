"""Where the adapter changes the framework's own code. Outside a run, it does as before."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from agent_framework import Content, normalize_messages
from agent_framework._middleware import ChatMiddlewarePipeline, FunctionMiddlewarePipeline

from runcontrol_server.adapters.agent_framework import functional_steps, interrupts, middleware, supersteps
from runcontrol_server.adapters.agent_framework.calls import ToolCalls
from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting, current
from runcontrol_server.adapters.agent_framework.model_steps import ModelSteps
from runcontrol_server.adapters.agent_framework.models import ModelCall
from runcontrol_server.adapters.agent_framework.progress import Progress, digest, enclosing
from runcontrol_server.adapters.agent_framework.provider_writes import list_as_effects
from runcontrol_server.adapters.agent_framework.servers import ConnectServers
from runcontrol_server.adapters.agent_framework.sessions import SessionChanges
from runcontrol_server.adapters.common.patches import Patcher

_framework = Patcher("agent-framework-core", "1.26.0")
_Function = Callable[..., Any]


@functools.cache
def install() -> None:
    _replace("AgentMiddlewareLayer.run", "self, messages, session", _run_agent)
    _replace("BaseChatClient.get_response", "self, messages", _call_model)
    _replace("ChatMiddlewareLayer._get_chat_middleware_pipeline", "self, middleware", _chat_pipeline)
    _replace(
        "FunctionInvocationLayer._get_function_middleware_pipeline",
        "self, runtime_middleware",
        _tool_pipeline,
    )
    _replace(
        "_tools._replace_approval_contents_with_results",
        "messages, pending_approval_responses, approved_function_result_groups",
        _answer_approvals,
    )
    _replace("_workflows._runner.RunnerImpl._run_iteration", "self", supersteps.run_superstep)
    _replace(
        "Executor.execute",
        "self, message, source_executor_ids, state, runner_context",
        supersteps.run_executor,
    )
    _replace("StepWrapper.__call__", "self", functional_steps.run_step)
    _framework.require("agent_framework:FunctionalWorkflow._execute", "self, ctx, message")
    _framework.require("agent_framework._mcp:MCPTool._prepare_for_run", "self, kwargs")
    _framework.require(
        "agent_framework._mcp:MCPTool._recover_connection_after_loss",
        "self, operation, inner_exception, load_configured",
    )


def _replace(target: str, parameters: str, in_a_run: _Function) -> None:
    """`in_a_run` gets the run and the original function, and then the original's arguments."""

    def wrap(original: _Function) -> _Function:
        def patched(*args: Any, **kwargs: Any) -> Any:
            hosting = current.get()
            return in_a_run(hosting, original, *args, **kwargs) if hosting else original(*args, **kwargs)

        return patched

    _framework.replace(f"agent_framework:{target}", parameters, wrap)


def _run_agent(hosting: Hosting, run: _Function, original: Any, messages: Any = None, **options: Any) -> Any:
    """Neither `as_tool` nor an executor passes middleware on, so it is added where every agent starts."""
    agent_call = hosting.agent_calls.get(id(options.get("session")))
    agent_call = agent_call or _private_call(original.name or hosting.run.agent, messages)
    memory, agent = agent_call.memory, copy.copy(original)
    own = list(original.middleware or [])
    agent_call.changes = SessionChanges(agent_call.progress, own, memory.public if memory else None)
    agent.middleware = [
        ToolCalls(hosting, agent_call, own),
        ModelSteps(hosting, agent_call),
        *([middleware.AgentStream()] if own else []),
        *own,
        *middleware.innermost(memory),
        *([ConnectServers()] if getattr(agent, "mcp_tools", None) else []),
    ]
    agent.context_providers = list(memory.providers if memory else original.context_providers)
    list_as_effects(agent.context_providers)
    defaults = getattr(agent, "default_options", {})
    hosting.note_tools(agent_call.author, defaults)
    stores = getattr(getattr(agent, "client", None), "STORES_BY_DEFAULT", False)
    if memory and defaults.get("store", stores):
        # A history that the provider keeps cannot be rewound.
        agent.default_options = {**defaults, "store": False}
    return run(agent, messages, **options)


def _private_call(author: str, messages: Any) -> AgentCall:
    """Code that runs again gets an earlier attempt's replies only for the question that it asked then."""
    outer = enclosing.get()
    texts = [message.text for message in normalize_messages(messages)] if outer.is_kept else []
    return AgentCall(author, outer.begin(f"agent {digest(author, *texts)}"))


def _call_model(hosting: Hosting, get_response: _Function, client: Any, *args: Any, **kwargs: Any) -> Any:
    """Each provider's class has its own `_inner_get_response`, which this calls after any compaction."""
    watched = copy.copy(client)
    watched._inner_get_response = ModelCall(hosting, client).send
    return get_response(watched, *args, **kwargs)


def _chat_pipeline(hosting: Hosting, _: _Function, client: Any, of_agent: list[Any]) -> Any:
    """The framework would put the client's middleware outside the adapter's, and cache the run's in it."""
    steps, others = _parted(ModelSteps, [*client.chat_middleware, *of_agent])
    for member in steps:
        member.follow_history_of(others)
    return ChatMiddlewarePipeline(*steps, *([middleware.ChatStream()] if steps and others else []), *others)


def _tool_pipeline(hosting: Hosting, _: _Function, client: Any, of_agent: list[Any]) -> Any:
    """As for chat middleware. A client that is called without an agent can run tools too."""
    calls, others = _parted(ToolCalls, [*client.function_middleware, *of_agent])
    calls = calls or [ToolCalls(hosting, AgentCall(hosting.run.agent, Progress(None)))]
    return FunctionMiddlewarePipeline(*calls, *others)


def _parted(kind: type, members: list[Any]) -> tuple[list[Any], list[Any]]:
    ours = [member for member in members if isinstance(member, kind)]
    return ours, [member for member in members if not isinstance(member, kind)]


def _answer_approvals(hosting: Hosting, answer: _Function, *args: Any, **kwargs: Any) -> list[Content]:
    """The framework has one fixed text for a denial, and no place for the user's reason."""
    results: list[Content] = answer(*args, **kwargs)
    interrupts.explain_denials(hosting, results)
    return results
