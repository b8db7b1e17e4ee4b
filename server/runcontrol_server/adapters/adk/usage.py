"""Counts the tokens of one model call."""

from collections import Counter

from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from runcontrol_server.agent import Run

# From this `ttl_seconds` on, ADK asks Anthropic for its longer cache, whose writes cost more.
_HOUR = 3600


class Meter:
    def __init__(self, run: Run, model: BaseLlm, request: LlmRequest) -> None:
        self._run = run
        self._model = request.model or model.model
        self._url = str(getattr(model, "base_url", None) or "")
        self._long_cache = bool(request.cache_config and request.cache_config.ttl_seconds >= _HOUR)
        # The chunks of a stream carry running totals, so only the latest matters.
        self._latest: LlmResponse | None = None
        self._counted: Counter[str] = Counter()
        self._finished = False

    def read(self, response: LlmResponse) -> None:
        if response.usage_metadata:
            self._latest = response
        if not response.partial:
            self._finished = bool(response.content or not response.error_code)
            self._count()

    def close(self) -> None:
        self._count()
        if self._finished and not self._counted:
            self._run.add_unknown_usage(model=self._model)

    def _count(self) -> None:
        """Reports what has not been reported yet."""
        latest, self._latest = self._latest, None
        if not latest or not latest.usage_metadata:
            return
        totals = token_counts(latest.usage_metadata)
        totals["cache_write_tokens"] = latest.cache_creation_token_count or 0
        totals["cache_write_1h_tokens"] = totals["cache_write_tokens"] if self._long_cache else 0
        new, self._counted = totals - self._counted, totals
        if new:
            self._run.add_usage(
                new.pop("input_tokens", 0),
                new.pop("output_tokens", 0),
                model=self._model,
                provider_url=self._url,
                cached_tokens=new.pop("cache_read_tokens", 0),
                cache_write_tokens=new.pop("cache_write_tokens", 0),
                details=new,
            )


def token_counts(usage: types.GenerateContentResponseUsageMetadata) -> Counter[str]:
    """The counts, under the names that genai-prices has for them."""
    given = (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0)
    made = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    # Gemini counts reasoning apart from the answer, and other providers within it.
    if usage.total_token_count and usage.total_token_count >= given:
        made = min(made, usage.total_token_count - given)
    totals = Counter(
        input_tokens=given, output_tokens=made, cache_read_tokens=usage.cached_content_token_count or 0
    )
    for name, details in (
        ("input_{}_tokens", usage.prompt_tokens_details),
        ("cache_{}_read_tokens", usage.cache_tokens_details),
        ("output_{}_tokens", usage.candidates_tokens_details),
    ):
        for detail in details or ():
            if detail.modality in ("AUDIO", "IMAGE", "VIDEO"):
                totals[name.format(detail.modality.lower())] += detail.token_count or 0
    return totals
