"""What one model call used."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ModelCall:
    """The fields are the arguments of `Run.add_usage`."""

    model: str
    provider: str
    provider_url: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    details: Mapping[str, float]
