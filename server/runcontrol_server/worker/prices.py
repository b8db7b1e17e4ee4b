"""What a model call costs."""

from contextlib import suppress

from genai_prices import Usage, calc_price


def price(
    overrides: dict[str, tuple[float, float]], model: str, input_tokens: int, output_tokens: int, cached: int
) -> float | None:
    """None if the model's price is unknown. Frameworks put a provider or "models/" before the name."""
    names = dict.fromkeys([model, model.rpartition("/")[2], model.rpartition(":")[2]])
    for name in names:
        if rates := overrides.get(name):
            return (input_tokens * rates[0] + output_tokens * rates[1]) / 1e6
    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached or None)
    for name in names:
        with suppress(LookupError):
            return float(calc_price(usage, name).total_price)
    return None
