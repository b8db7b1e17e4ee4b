"""The hooks of an agent's copy, which tell its conversation of each step."""

from typing import TYPE_CHECKING, Any

from agents import Agent, AgentHooks, FunctionTool, ModelResponse, RunHooks, Tool

if TYPE_CHECKING:
    from runcontrol_server.adapters.openai_agents.conversation import Conversation

# The run's hooks that `Hooks` calls in the runner's place. A replay must not call them a second time, and
# they must have seen a reply before it is said.
_TAKEN_OVER = ("on_agent_start", "on_llm_start", "on_llm_end")


class Hooks:
    """Marks an agent as a copy, and calls its conversation as well as its own hooks."""

    def __init__(self, conversation: "Conversation", original: Agent[Any]) -> None:
        self.conversation = conversation
        self.original = original
        self._own = original.hooks or AgentHooks()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        if not self.conversation.replay:
            await self.conversation.run_hooks.on_agent_start(context, agent)
            await self._own.on_start(context, agent)

    async def on_llm_start(self, context: Any, agent: Agent[Any], instructions: Any, input: Any) -> None:
        if not self.conversation.replay:
            await self.conversation.run_hooks.on_llm_start(context, agent, instructions, input)
            await self._own.on_llm_start(context, agent, instructions, input)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if not self.conversation.replay:
            await self._own.on_llm_end(context, agent, response)
            await self.conversation.run_hooks.on_llm_end(context, agent, response)
        await self.conversation.after_model(response)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: Any) -> None:
        if isinstance(tool, FunctionTool):
            self.conversation.after_tool(agent, context.tool_call_id, result)
        await self._own.on_tool_end(context, agent, tool, result)


def other_run_hooks(hooks: RunHooks[Any]) -> RunHooks[Any]:
    """Those of `hooks` that the runner still calls itself."""
    others: RunHooks[Any] = RunHooks()
    for name in dir(others):
        if name.startswith("on_") and name not in _TAKEN_OVER:
            setattr(others, name, getattr(hooks, name))
    return others


def conversation_of(agent: Agent[Any]) -> "Conversation | None":
    hooks: object = agent.hooks
    return hooks.conversation if isinstance(hooks, Hooks) else None


def original_of(agent: Agent[Any]) -> Agent[Any]:
    hooks: object = agent.hooks
    return hooks.original if isinstance(hooks, Hooks) else agent
