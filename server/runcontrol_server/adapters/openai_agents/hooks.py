"""The hooks of an agent's copy, which tell its conversation of each step."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from agents import Agent, AgentHooks, FunctionTool, ModelResponse, RunHooks, Tool

if TYPE_CHECKING:
    from runcontrol_server.adapters.openai_agents.conversation import Conversation

# The run's hooks that `Hooks` calls in the runner's place. A replay must not call them a second time, and
# they must have seen a reply before it is said.
_TAKEN_OVER = ("on_agent_start", "on_llm_start", "on_llm_end")


class Hooks(AgentHooks[Any]):
    """Marks an agent as a copy, and calls its conversation as well as its own hooks."""

    def __init__(self, conversation: "Conversation", own: AgentHooks[Any] | None) -> None:
        self.conversation = conversation
        self.own = own or AgentHooks()
        _pass_on(self, self.own, besides=vars(Hooks))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        if not (self.conversation.replay or self.conversation.resumes_started_agent):
            await self.conversation.run_hooks.on_agent_start(context, agent)
            await self.own.on_start(context, agent)

    async def on_llm_start(self, context: Any, agent: Agent[Any], instructions: Any, input: Any) -> None:
        if not self.conversation.replay:
            await self.conversation.run_hooks.on_llm_start(context, agent, instructions, input)
            await self.own.on_llm_start(context, agent, instructions, input)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if not self.conversation.replay:
            await self.own.on_llm_end(context, agent, response)
            await self.conversation.run_hooks.on_llm_end(context, agent, response)
        await self.conversation.after_model(response)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: Any) -> None:
        if isinstance(tool, FunctionTool):
            self.conversation.after_tool(agent, tool, context.tool_call_id, result)
        await self.own.on_tool_end(context, agent, tool, result)


def other_run_hooks(hooks: RunHooks[Any]) -> RunHooks[Any]:
    """Those of `hooks` that the runner still calls itself."""
    others: RunHooks[Any] = RunHooks()
    _pass_on(others, hooks, besides=_TAKEN_OVER)
    return others


def _pass_on(hooks: object, own: object, besides: Container[str]) -> None:
    for name in dir(hooks):
        if name.startswith("on_") and name not in besides:
            setattr(hooks, name, getattr(own, name))


def conversation_of(agent: Agent[Any]) -> "Conversation | None":
    return agent.hooks.conversation if isinstance(agent.hooks, Hooks) else None


def own_hooks(agent: Agent[Any]) -> AgentHooks[Any] | None:
    return agent.hooks.own if isinstance(agent.hooks, Hooks) else agent.hooks
