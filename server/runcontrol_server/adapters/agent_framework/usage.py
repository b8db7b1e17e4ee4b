"""Counts the tokens of one model call."""

from typing import Any

from agent_framework import BaseChatClient, ChatResponse

from runcontrol_server.agent import Run

_GEMINI = "gcp.gemini"
# The providers whose name in the framework is not their name in the price list.
_PROVIDERS = {
    _GEMINI: "google",
    "aws.bedrock": "aws",
    "azure.ai.foundry": "azure",
    "azure.ai.openai": "azure",
    "google.vertex.ai": "google",
}


def count(run: Run, client: BaseChatClient[Any], asked_model: str, response: ChatResponse[Any]) -> None:
    model = asked_model or response.model or ""
    usage = {name: tokens or 0 for name, tokens in dict[str, Any](response.usage_details or {}).items()}
    if not usage:
        run.add_unknown_usage(model=model)
        return
    provider = client.OTEL_PROVIDER_NAME
    # Only Gemini's client leaves the reasoning out of the output.
    reasoning = usage.get("reasoning_output_token_count", 0) if provider == _GEMINI else 0
    run.add_usage(
        usage.get("input_token_count", 0),
        usage.get("output_token_count", 0) + reasoning,
        model=model,
        provider=_PROVIDERS.get(provider, provider),
        provider_url=client.service_url(),
        cached_tokens=usage.get("cache_read_input_token_count", 0),
        cache_write_tokens=usage.get("cache_creation_input_token_count", 0),
        details={"cache_write_1h_tokens": _written_for_an_hour(response.raw_representation)},
    )


def _written_for_an_hour(raw: Any) -> int:
    """Claude's longer cache costs more. Only its own message, or a stream's first event, tells of it."""
    first = raw[0] if isinstance(raw, list) and raw else raw
    usage = getattr(getattr(first, "message", first), "usage", None)
    return getattr(getattr(usage, "cache_creation", None), "ephemeral_1h_input_tokens", 0) or 0
