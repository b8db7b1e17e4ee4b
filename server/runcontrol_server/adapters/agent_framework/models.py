"""One request to a model, beneath all middleware. Retries, summaries and private calls come here too."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from agent_framework import BaseChatClient, ChatResponse, ChatResponseUpdate, Content, Message, ResponseStream

from runcontrol_server.adapters.agent_framework import prompts, usage
from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.agent import ProviderError, RunStopped


class ModelCall:
    def __init__(self, hosting: Hosting, client: BaseChatClient[Any]) -> None:
        self._hosting = hosting
        self._client = client
        self._model = ""
        self._usage_report: Content | None = None

    def send(self, *, messages: Sequence[Message], options: Mapping[str, Any], **others: Any) -> Any:
        """Stands in for the client's `_inner_get_response`."""
        if self._hosting.run.signal.aborted:
            raise RunStopped
        client = self._client
        self._model = options.get("model") or getattr(client, "model", None) or ""
        prompt = prompts.sendable(messages, client)
        return self._follow(client._inner_get_response(messages=prompt, options=options, **others))

    def _follow(self, started: Any) -> Any:
        if isinstance(started, ResponseStream):
            return started.with_transform_hook(self._note_usage).with_result_hook(self._end)
        if inspect.isawaitable(started):
            return self._follow_later(started)
        self._end(started)
        return started

    async def _follow_later(self, started: Any) -> Any:
        return self._follow(await started)

    def _note_usage(self, update: ChatResponseUpdate) -> None:
        for content in update.contents:
            if content.type == "usage":
                self._usage_report = content

    def _end(self, response: ChatResponse[Any]) -> None:
        failure = _failure(response.raw_representation)
        # A client that wraps another, as for a fallback, passes on what that one has reported.
        report = self._usage_report or response
        if id(report) not in self._hosting.counted and (response.usage_details or not failure):
            self._hosting.counted[id(report)] = report
            usage.count(self._hosting.run, self._client, self._model, response)
        if failure:
            raise failure


def _failure(raw: Any) -> ProviderError | None:
    """The client for OpenAI's Responses takes a response that failed for one that has ended."""
    last = raw[-1] if isinstance(raw, list) and raw else raw
    response = getattr(last, "response", last)
    if getattr(response, "status", None) != "failed":
        return None
    return ProviderError(code=getattr(getattr(response, "error", None), "code", None) or "")
