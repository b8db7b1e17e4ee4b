"""Stands between the SDK's runner and a model, which is where every attempt at a reply can be seen."""

from collections.abc import AsyncIterator
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import Any

from agents import Model, ModelBehaviorError, ModelResponse, ModelSettings

from runcontrol_server.adapters.openai_agents import clients, usage
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Conversations
from runcontrol_server.adapters.openai_agents.speech import DELTAS
from runcontrol_server.agent import encodable

_ENDS = {"response.completed", "response.incomplete", "response.failed"}


class WatchedModel:
    """It is no subclass of `Model`, so that all else that the runner asks is answered by the model itself."""

    def __init__(self, model: Model, group: Conversations, conversation: Conversation | None) -> None:
        """`conversation` is None for an agent that was not copied, such as one from a stored `RunState`."""
        clients.prepare(model)
        self._model = model
        self._group = group
        self._conversation = conversation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def get_response(
        self, system_instructions: str | None, input: Any, **options: Any
    ) -> ModelResponse:
        run = self._group.run
        try:
            response = await self._model.get_response(
                system_instructions=encodable(system_instructions), input=encodable(input), **options
            )
        except ModelBehaviorError as error:
            if error._terminal_usage:
                usage.count(run, self._model, error._terminal_usage)
            raise
        usage.count(run, self._model, response.usage)
        self._take_in(response)
        return response

    async def stream_response(
        self, instructions: str | None, input: Any, settings: ModelSettings, *args: Any, **options: Any
    ) -> AsyncIterator[Any]:
        if settings.include_usage is None:
            # The SDK asks for it only of OpenAI's own host, and a budget would not hold elsewhere.
            settings = replace(settings, include_usage=True)
        conversation = self._conversation
        speech = conversation.speech if conversation else None
        if speech:
            # This may be a retry.
            speech.withdraw()
        stream: Any = self._model.stream_response(
            encodable(instructions), encodable(input), settings, *args, **options
        )
        async with aclosing(stream) if hasattr(stream, "aclose") else nullcontext():
            async for event in stream:
                if conversation and speech and event.type in DELTAS:
                    if conversation.screening.pending:
                        await conversation.screening.passed()
                    speech.stream(event)
                    # Nothing else reads the served agent's deltas, so they are spared the SDK's queue.
                    continue
                if event.type in _ENDS:
                    self._end_stream(event.type, event.response)
                yield event

    def _end_stream(self, kind: str, response: Any) -> None:
        if response.usage or kind != "response.failed":
            usage.count(self._group.run, self._model, response.usage, getattr(response, "model", None))
        if kind == "response.completed":
            self._take_in(response)

    def _take_in(self, response: Any) -> None:
        response.output = self._group.calls.with_unique_ids(response.output)
        if self._conversation:
            self._conversation.reply_is_whole = True
