"""Follows an agent's model calls from outside its chat middleware, where a reply has passed its checks."""

import json
from collections.abc import Hashable
from functools import partial
from typing import Any

from agent_framework import ChatContext, ChatMiddleware, ChatResponse, ChatResponseUpdate, Content

from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting, Next
from runcontrol_server.adapters.agent_framework.history import is_local_call
from runcontrol_server.adapters.common.calls import unique_call_id
from runcontrol_server.agent import AgentError


class ModelSteps(ChatMiddleware):
    def __init__(self, hosting: Hosting, agent_call: AgentCall) -> None:
        self._hosting = hosting
        self._agent_call = agent_call

    async def process(self, context: ChatContext, call_next: Next) -> None:
        hosting, agent_call = self._hosting, self._agent_call
        if agent_call.memory:
            agent_call.memory.note_results(context.messages)
        hosting.note_tools(agent_call.author, context.options or {})
        hosting.call_ids.update(
            content.call_id for message in context.messages for content in message.contents
        )
        call_ids = _CallIds(hosting.call_ids)
        if context.stream:
            context.stream_update_transforms.append(partial(_rename_streamed, call_ids))
            context.stream_result_transforms.append(self._end)
        await call_next()
        if isinstance(context.result, ChatResponse):
            for call in filter(is_local_call, _contents(context.result)):
                call_ids.rename(call, occurrence=id(call))
            await self._end(context.result)

    async def _end(self, response: ChatResponse[Any]) -> None:
        agent_call, contents = self._agent_call, _contents(response)
        # A reply without calls is the last. It is kept when the agent returns, or else as cut-off text.
        if calls := list(filter(is_local_call, contents)):
            if agent_call.speaker:
                agent_call.speaker.end_step(response.messages)
            for call in calls:
                await self._refuse_if_cut_off(call)
            if agent_call.memory:
                agent_call.memory.note(response.messages)
        results = {content.call_id: content for content in contents if content.type.endswith("_result")}
        for call in filter(_was_run_by_provider, contents):
            use = await self._hosting.prepare_call(call, agent_call.author).start()
            use.end(results[call.call_id].to_dict() if call.call_id in results else None)

    async def _refuse_if_cut_off(self, call: Content) -> None:
        """The framework would offer half a call to the user. Its Anthropic client fails the run too."""
        tool = self._hosting.tools.get((self._agent_call.author, call.name or ""))
        if tool and (tool.approval_mode == "always_require" or tool.declaration_only) and _is_cut_off(call):
            error = AgentError(
                f"The model's call of {call.name} was cut off: its arguments are not whole JSON"
            )
            use = await self._hosting.prepare_call(call, self._agent_call.author).start()
            use.fail(error)
            raise error


class _CallIds:
    """Some providers give every call one id, or count from 0 in each reply. The ledger needs them apart."""

    def __init__(self, taken: set[str | None]) -> None:
        self._taken = taken
        # For each id that the provider gave in this reply, the id of each call that had it.
        self._given: dict[str, dict[Hashable, str]] = {}

    def rename(self, call: Content, occurrence: Hashable) -> None:
        """A piece of a stream that has no `occurrence` belongs to the latest call with its id."""
        if not call.call_id:
            return
        given = self._given.setdefault(call.call_id, {})
        if occurrence is None and given:
            occurrence = next(reversed(given))
        if occurrence not in given:
            given[occurrence] = unique_call_id(call.call_id, self._taken)
        call.call_id = given[occurrence]


def _rename_streamed(call_ids: _CallIds, update: ChatResponseUpdate) -> ChatResponseUpdate:
    for content in update.contents:
        if is_local_call(content):
            call_ids.rename(content, content.additional_properties.get("output_index", content.id))
    return update


def _contents(response: ChatResponse[Any]) -> list[Content]:
    return [content for message in response.messages for content in message.contents]


def _was_run_by_provider(content: Content) -> bool:
    if content.type == "function_call":
        return not is_local_call(content)
    return content.type.endswith("_tool_call") and not content.user_input_request


def _is_cut_off(call: Content) -> bool:
    try:
        if isinstance(call.arguments, str):
            json.loads(call.arguments or "{}")
    except ValueError:
        return True
    return False
