"""Counts the tokens of one model call."""

from agents import Model, ModelResponse
from agents.models import get_default_model

from runcontrol_server.agent import Run


def count(run: Run, model: Model | str | None, streamed_name: str, response: ModelResponse) -> None:
    usage = response.usage
    if usage.input_tokens or usage.output_tokens:
        model = model or get_default_model()
        name = model if isinstance(model, str) else getattr(model, "model", "") or streamed_name
        cached = usage.input_tokens_details.cached_tokens or 0
        run.add_usage(usage.input_tokens, usage.output_tokens, model=name, cached_tokens=cached)
