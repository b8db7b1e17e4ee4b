"""Follows each model call: its usage, its reply, and the tools that its provider ran."""

import functools
from typing import Any

from agent_framework import (
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    Content,
    FunctionTool,
)

from runcontrol_server.adapters.agent_framework import usage
from runcontrol_server.adapters.agent_framework.guards import Next
from runcontrol_server.adapters.agent_framework.watching import AgentCall, FrameworkRun
from runcontrol_server.agent import RunStopped


class ModelCalls(ChatMiddleware):
    def __init__(self, framework_run: FrameworkRun, agent_call: AgentCall) -> None:
        self._framework_run = framework_run
        self._agent_call = agent_call

    async def process(self, context: ChatContext, call_next: Next) -> None:
        agent_call, options = self._agent_call, context.options or {}
        if agent_call.memory:
            agent_call.memory.note_results(context.messages)
        if self._framework_run.run.signal.aborted:
            raise RunStopped
        note_tools(self._framework_run, agent_call, options)
        after = functools.partial(self._after, options.get("model") or getattr(context.client, "model", ""))
        if context.stream:
            context.stream_result_transforms.append(after)
        await call_next()
        if isinstance(context.result, ChatResponse):
            await after(context.result)

    async def _after(self, model: str | None, response: ChatResponse[Any]) -> ChatResponse[Any]:
        run, agent_call = self._framework_run.run, self._agent_call
        usage.count(run, model, response)
        contents = [it for message in response.messages for it in message.contents]
        # A reply without calls is the last. It is kept when the agent returns, or else as cut-off text.
        if any(it.type == "function_call" and not _is_hosted(it) for it in contents):
            if agent_call.memory:
                agent_call.memory.note(response.messages)
            if agent_call.speaker:
                agent_call.speaker.end()
        results = {it.call_id: it for it in contents if it.type.endswith("_result")}
        for call in filter(_is_hosted, contents):
            name = call.name or call.tool_name or call.type.removesuffix("_tool_call")
            use = await run.tool(
                name, call.parse_arguments(), id=call.call_id or "", author=agent_call.author
            ).start()
            use.end(results[call.call_id].to_dict() if call.call_id in results else None)
        return response


def _is_hosted(content: Content) -> bool:
    """The provider has already run it, as with a web search."""
    if content.type == "function_call":
        return bool(content.informational_only or content.hosted)
    return content.type.endswith("_tool_call") and not content.user_input_request


def note_tools(framework_run: FrameworkRun, agent_call: AgentCall, options: Any) -> None:
    tools = options.get("tools") or []
    framework_run.tools.update(
        {(agent_call.author, it.name): it for it in tools if isinstance(it, FunctionTool)}
    )
