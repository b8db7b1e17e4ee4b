"""An agent's own middleware, which may refuse a message, answer in the model's place or rewrite a reply."""

import inspect
from collections.abc import AsyncIterator
from typing import Any

from agent_framework import (
    Agent,
    AgentContext,
    AgentMiddleware,
    AgentMiddlewareLayer,
    AgentResponse,
    AgentResponseUpdate,
    ChatContext,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    ContextProvider,
    MessageInjectionMiddleware,
    MiddlewareTermination,
    ResponseStream,
    ToolApprovalMiddleware,
)
from agent_framework._middleware import categorize_middleware

from runcontrol_server.adapters.agent_framework.context import Next
from runcontrol_server.adapters.agent_framework.memory import Memory

# These never touch a reply's text. A subclass might.
_NOT_CHECKS = (MessageInjectionMiddleware, ToolApprovalMiddleware)


def shows_steps(agent: Any) -> bool:
    """Whether middleware sees its model calls. It sees none of a remote or a hand-written agent."""
    client = getattr(agent, "client", None)
    return isinstance(agent, AgentMiddlewareLayer) and isinstance(client, ChatMiddlewareLayer)


def checks_replies(agent: Any) -> bool:
    of_client = getattr(getattr(agent, "client", None), "chat_middleware", [])
    return (
        checks_responses(agent)
        or _has_check([*of_client, *_own(agent)["chat"]])
        or any(map(_adds_middleware, getattr(agent, "context_providers", [])))
    )


def checks_responses(agent: Any) -> bool:
    """Whether it can still change the text of any step once the last step is over."""
    overrides_run = isinstance(agent, Agent) and type(agent).run is not Agent.run
    providers = getattr(agent, "context_providers", [])
    return overrides_run or _has_check(_own(agent)["agent"]) or any(map(_reviews, providers))


def _reviews(provider: ContextProvider) -> bool:
    """An application's `after_run` is given the response, which it can change or raise at."""
    return not provider.after_run.__module__.startswith("agent_framework")


def _own(agent: Any) -> Any:
    return categorize_middleware(getattr(agent, "middleware", None))


def _adds_middleware(provider: ContextProvider) -> bool:
    """It adds that only once a run has begun, which is too late to choose how the run streams."""
    methods = inspect.getmembers(type(provider), inspect.isfunction)
    # The framework's own providers add only function middleware.
    own = [method for _, method in methods if not method.__module__.startswith("agent_framework")]
    return any("extend_middleware" in method.__code__.co_names for method in own)


def _has_check(middleware: list[Any]) -> bool:
    return any(type(member) not in _NOT_CHECKS for member in middleware)


def innermost(memory: Memory | None) -> list[Any]:
    """Goes inside the agent's own middleware, to learn which messages that lets through."""
    return [_PassedToAgent(memory), _PassedToModel(memory)] if memory and memory.screens_input else []


class _PassedToAgent(AgentMiddleware):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def process(self, context: AgentContext, call_next: Next) -> None:
        self._memory.revise_inputs(context.messages)
        await call_next()


class _PassedToModel(ChatMiddleware):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def process(self, context: ChatContext, call_next: Next) -> None:
        self._memory.accept_inputs()
        await call_next()


class AgentStream(AgentMiddleware):
    async def process(self, context: AgentContext, call_next: Next) -> None:
        await _as_stream(context, call_next, AgentResponse, AgentResponseUpdate)


class ChatStream(ChatMiddleware):
    async def process(self, context: ChatContext, call_next: Next) -> None:
        await _as_stream(context, call_next, ChatResponse, ChatResponseUpdate)


async def _as_stream(context: Any, call_next: Next, whole: Any, update: Any) -> None:
    """Middleware that was written for a call without streaming gives a whole response, or none."""
    try:
        await call_next()
    except MiddlewareTermination as termination:
        if context.result is None:
            context.result = termination.result
    if context.stream and not isinstance(context.result, ResponseStream):
        response = whole() if context.result is None else context.result

        async def updates() -> AsyncIterator[Any]:
            for message in response.messages:
                yield update(contents=message.contents, role=message.role, author_name=message.author_name)

        context.result = ResponseStream(updates(), finalizer=lambda _: response)
