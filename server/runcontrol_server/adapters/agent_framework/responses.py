"""Handles what `agent.run` gives, which is a stream or a response to await, in one way."""

import copy
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from agent_framework import AgentResponse, AgentResponseUpdate, ChatResponse, ResponseStream

from runcontrol_server.adapters.agent_framework.speech import Speaker


def followed(
    started: Any,
    speaker: Speaker | None,
    on_end: Callable[[AgentResponse[Any]], None],
    on_error: Callable[[], None],
) -> Any:
    """It is outside all middleware, so it sees only what that lets through."""

    def end(response: AgentResponse[Any] | None) -> AgentResponse[Any] | None:
        # Middleware can end a call without a response.
        known = AgentResponse() if response is None else response
        if speaker:
            speaker.end_response(known.messages)
        on_end(known)
        return response

    async def whole() -> AgentResponse[Any] | None:
        try:
            response = await started
        except Exception:
            on_error()
            raise
        return end(response)

    async def updates() -> AsyncIterator[AgentResponseUpdate]:
        try:
            async with started:
                async for update in started:
                    if speaker:
                        speaker.update(update)
                    yield update
                response = await started.get_final_response()
        except Exception:
            on_error()
            raise
        end(response)

    if not isinstance(started, ResponseStream):
        return whole()
    if speaker:
        speaker.streams = True
    return ResponseStream(updates(), finalizer=lambda _: started.get_final_response())


def pieces(response: AgentResponse[Any] | ChatResponse[Any]) -> Iterator[Any]:
    """One update for each content, since a workflow's agent drops the text of an update that has a call."""
    for update in response.to_updates():
        for content in update.contents:
            piece = copy.copy(update)
            piece.contents = [content]
            yield piece


def given(response: AgentResponse[Any] | ChatResponse[Any]) -> ResponseStream[Any, Any]:
    """A response that is already whole, as a stream."""

    async def updates() -> AsyncIterator[Any]:
        for update in pieces(response):
            yield update

    return ResponseStream(updates(), finalizer=lambda _: response)


async def finished(started: Any) -> Any:
    if not isinstance(started, ResponseStream):
        return await started
    async with started:
        return await started.get_final_response()
