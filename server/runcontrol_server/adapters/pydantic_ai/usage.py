"""Counts the tokens of model calls."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import ModelRequestAttempt, ModelResponse, RequestUsage
from pydantic_ai.models import StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from runcontrol_server.agent import current_run

# A usage's other attributes are counts under the names of genai-prices.
_NOT_COUNTS = {"details", "cost", "unmeasured_requests"}


def count_response(response: ModelResponse) -> None:
    model = response.model_name or ""
    if response.usage.total_tokens:
        # A gateway bills as the provider that it names, whatever its own address.
        url = None if response.pricing_provider else response.provider_url
        _add(response.usage, model, response.pricing_provider or response.provider_name, url)
    elif model and response.state == "complete":
        # A response that a capability made up names no model.
        current_run().add_unknown_usage(model=model)


def count_attempt(attempt: ModelRequestAttempt) -> None:
    """For an attempt that a fallback or a retry has discarded."""
    if attempt.usage and attempt.usage.total_tokens:
        _add(attempt.usage, attempt.model_name, attempt.provider_name, None)


def _add(usage: RequestUsage, model: str, provider: str | None, url: str | None) -> None:
    current_run().add_usage(
        usage.input_tokens,
        usage.output_tokens,
        model=model,
        provider=provider or "",
        provider_url=url or "",
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        details={name: count for name, count in vars(usage).items() if name not in _NOT_COUNTS},
    )


class CountedModel(WrapperModel):
    """For a call through `pydantic_ai.direct`, which no agent counts."""

    async def request(self, *arguments: Any, **options: Any) -> ModelResponse:
        response = await super().request(*arguments, **options)
        _count_with_attempts(response)
        return response

    @asynccontextmanager
    async def request_stream(self, *arguments: Any, **options: Any) -> AsyncGenerator[StreamedResponse]:
        async with super().request_stream(*arguments, **options) as stream:
            yield stream
        _count_with_attempts(stream.get())


def _count_with_attempts(response: ModelResponse) -> None:
    for attempt in response.failed_attempts or ():
        count_attempt(attempt)
    count_response(response)
