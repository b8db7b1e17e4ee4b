"""Counts the tokens of one model call."""

from typing import Any

from agents import Model

from runcontrol_server.agent import Run


def count(run: Run, model: Model, usage: Any, reported_name: str | None = None) -> None:
    """`usage` is the SDK's or the Responses API's, which have the same fields."""
    name = getattr(model, "model", None)
    name = name if isinstance(name, str) else reported_name or ""
    # The SDK fills in zeros where the provider reported nothing.
    if usage is None or not (usage.input_tokens or usage.output_tokens):
        run.add_unknown_usage(model=name)
        return
    # OpenAI's models have the address in their client, and LiteLLM's have it themselves.
    url = getattr(getattr(model, "_client", model), "base_url", None)
    details = usage.input_tokens_details
    run.add_usage(
        usage.input_tokens or 0,
        usage.output_tokens or 0,
        model=name,
        provider_url=str(url or ""),
        cached_tokens=getattr(details, "cached_tokens", 0) or 0,
        cache_write_tokens=getattr(details, "cache_write_tokens", 0) or 0,
    )
