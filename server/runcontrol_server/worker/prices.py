"""What a model call costs."""

import re
from collections.abc import Iterator
from contextlib import suppress

from genai_prices import Usage, calc_price

from runcontrol_server.agent.usage import ModelCall

# Frameworks put a provider before the name, as in "groq/llama-3.3-70b-versatile" or "openai:gpt-5".
_PREFIXED = re.compile(r"([\w-]+)[/:](?:converse/|invoke/)?(.+)")
# Bedrock puts the model's maker before the name, and may put a region before that.
_BEDROCK = re.compile(r"([a-z-]+\.){1,2}[a-z].*")


def price(overrides: dict[str, tuple[float, float]], call: ModelCall) -> float | None:
    """None if the model's price is unknown."""
    for name in _names(call.model):
        if rates := overrides.get(name):
            return (call.input_tokens * rates[0] + call.output_tokens * rates[1]) / 1e6
    cached = min(call.cached_tokens, call.input_tokens)
    totals: dict[str, float] = {
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens,
        "cache_read_tokens": cached,
        "cache_write_tokens": min(call.cache_write_tokens, call.input_tokens - cached),
    }
    try:
        return _listed_price(call, {**call.details, **totals})
    except ValueError:
        # The details contradict the totals, or do not say enough for this model's rates.
        with suppress(ValueError):
            return _listed_price(call, totals)
    return None


def _listed_price(call: ModelCall, counts: dict[str, float]) -> float | None:
    usage = Usage(**{key: count for key, count in counts.items() if count})
    for name, provider, url in _listings(call):
        with suppress(LookupError):
            return float(calc_price(usage, name, provider_id=provider, provider_api_url=url).total_price)  # type: ignore[call-overload]
    return None


def _names(model: str) -> list[str]:
    prefixed = _PREFIXED.fullmatch(model)
    return list(dict.fromkeys([model, prefixed[2] if prefixed else model, model.rpartition("/")[2]]))


def _listings(call: ModelCall) -> Iterator[tuple[str, str | None, str | None]]:
    """Where to look for the price, the surest first. One provider's client can call another's address."""
    names = _names(call.model)
    if call.provider_url:
        yield from ((name, None, call.provider_url) for name in names)
    if call.provider:
        yield from ((name, call.provider, None) for name in names)
    if prefixed := _PREFIXED.fullmatch(call.model):
        yield prefixed[2], prefixed[1], None
    for name in names:
        if _BEDROCK.fullmatch(name):
            yield name, "aws", None
        yield name, None, None
