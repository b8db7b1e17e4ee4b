"""Follows an agent's model calls from outside its chat middleware, where a reply has passed its checks."""

import json
from collections.abc import Hashable
from functools import partial
from typing import Any

from agent_framework import (
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    ResponseStream,
)
from agent_framework._sessions import PerServiceCallHistoryPersistingMiddleware

from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting, Next
from runcontrol_server.adapters.agent_framework.history import Json, is_local_call
from runcontrol_server.adapters.agent_framework.responses import given
from runcontrol_server.adapters.common.calls import unique_call_id
from runcontrol_server.agent import AgentError, Step, clone

# The other members of a stored reply are not arguments of `ChatResponse`.
_FIELDS = (
    "messages",
    "response_id",
    "conversation_id",
    "model",
    "created_at",
    "finish_reason",
    "usage_details",
)


class ModelSteps(ChatMiddleware):
    """A reply that an earlier attempt had is given again, and neither middleware nor the model is asked."""

    def __init__(self, hosting: Hosting, agent_call: AgentCall) -> None:
        self._hosting = hosting
        self._agent_call = agent_call
        self._step: Step | None = None

    async def process(self, context: ChatContext, call_next: Next) -> None:
        hosting, agent_call = self._hosting, self._agent_call
        self._end_step()
        if agent_call.memory:
            agent_call.memory.note_results(context.messages)
        hosting.note_tools(agent_call.author, context.options or {})
        hosting.call_ids.update(
            content.call_id for message in context.messages for content in message.contents
        )
        if reply := self._earlier_reply():
            await self._give_again(context, reply)
            return
        self._step = hosting.run.step(within=hosting.unstored)
        # A steering message would lose a message that was stopped here, before the model had it.
        if not (agent_call.memory and agent_call.memory.is_screening):
            await self._step.wait()
        self._step.enter()
        try:
            await self._ask(context, call_next)
        finally:
            if isinstance(stream := context.result, ResponseStream):
                stream.with_cleanup_hook(lambda: self._end_step() if stream._stream_error else None)
            else:
                self._end_step()

    def follow_history_of(self, middleware: list[Any]) -> None:
        """Middleware that loads history for each model call comes with the first call's, and must drop it."""
        if self._earlier_reply():
            for member in middleware:
                if isinstance(member, PerServiceCallHistoryPersistingMiddleware):
                    member._prepared_context = None

    def _earlier_reply(self) -> Json | None:
        replies, number = self._agent_call.progress.value.get("replies", []), self._agent_call.replies
        return replies[number] if number < len(replies) else None

    def _end_step(self) -> None:
        if self._step:
            self._step.end()

    async def _ask(self, context: ChatContext, call_next: Next) -> None:
        self._agent_call.changes.begin_step(context.session)
        call_ids = _CallIds(self._hosting.call_ids)
        if context.stream:
            context.stream_update_transforms.append(partial(_rename_streamed, call_ids))
            context.stream_result_transforms.append(self._end)
        await call_next()
        if isinstance(context.result, ChatResponse):
            for call in filter(is_local_call, _contents(context.result)):
                call_ids.rename(call, occurrence=id(call))
            await self._end(context.result)

    async def _end(self, response: ChatResponse[Any]) -> None:
        agent_call = self._agent_call
        progress, memory = agent_call.progress, agent_call.memory
        # A reply without calls is the last. It is kept when the agent returns, or else as cut-off text.
        calls = list(filter(is_local_call, _contents(response)))
        for call in calls:
            await self._refuse_if_cut_off(call, response)
        with self._hosting.document.together():
            changes = agent_call.changes.end_step()
            if progress.is_kept and (calls or not (memory and memory.ends_at_once)):
                reply = _stored(response) | changes
                progress.update(replies=[*progress.value.get("replies", []), reply])
                if calls and memory:
                    memory.note(reply["messages"])
            self._end_speech(response)
        await self._store_providers_calls(response)
        agent_call.replies += 1
        self._end_step()

    async def _give_again(self, context: ChatContext, reply: Json) -> None:
        response = _restored(reply, (context.options or {}).get("response_format"))
        self._hosting.call_ids.update(content.call_id for content in _contents(response))
        self._agent_call.changes.repeat_step(context.session, reply)
        self._agent_call.replies += 1

        async def end(response: ChatResponse[Any]) -> None:
            self._end_speech(response)
            await self._store_providers_calls(response)

        if context.stream:
            context.result = given(response).with_result_hook(end)
        else:
            context.result = response
            await end(response)

    def _end_speech(self, response: ChatResponse[Any]) -> None:
        if self._agent_call.speaker and any(map(is_local_call, _contents(response))):
            self._agent_call.speaker.end_step(response.messages)

    async def _store_providers_calls(self, response: ChatResponse[Any]) -> None:
        contents = _contents(response)
        results = {content.call_id: content for content in contents if content.type.endswith("_result")}
        for call in filter(_was_run_by_provider, contents):
            use = self._hosting.prepare_call(call, self._agent_call.author)
            if not use.recall():
                await use.start()
                use.end(results[call.call_id].to_dict() if call.call_id in results else None)

    async def _refuse_if_cut_off(self, call: Content, response: ChatResponse[Any]) -> None:
        """The framework would offer half a call to the user. Its Anthropic client fails the run too."""
        tool = self._hosting.tools.get((self._agent_call.author, call.name or ""))
        if tool and (tool.approval_mode == "always_require" or tool.declaration_only) and _is_cut_off(call):
            self._end_speech(response)
            error = AgentError(
                f"The model's call of {call.name} was cut off: its arguments are not whole JSON"
            )
            use = await self._hosting.prepare_call(call, self._agent_call.author).start()
            use.fail(error)
            raise error


def _stored(response: ChatResponse[Any]) -> Json:
    # The framework gives a reply a conversation id of its own when it has saved the history.
    return {"messages": [], **response.to_dict(), "is_saved": response.has_internal_conversation_id()}


def _restored(reply: Json, response_format: Any) -> ChatResponse[Any]:
    fields = {name: clone(reply[name]) for name in _FIELDS if name in reply}
    response: ChatResponse[Any] = ChatResponse(**fields, response_format=response_format)
    if reply["is_saved"]:
        response.mark_internal_conversation_id()
    return response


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
        ids = self._given.setdefault(call.call_id, {})
        if occurrence is None and ids:
            occurrence = next(reversed(ids))
        if occurrence not in ids:
            ids[occurrence] = unique_call_id(call.call_id, self._taken)
        call.call_id = ids[occurrence]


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
