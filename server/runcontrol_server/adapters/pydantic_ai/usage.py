"""Counts the tokens of one model call."""

from pydantic_ai import ModelResponse

from runcontrol_server.agent import Run


def count(run: Run, response: ModelResponse) -> None:
    usage = response.usage
    if usage.input_tokens or usage.output_tokens:
        model, cached = response.model_name or "", usage.cache_read_tokens
        run.add_usage(usage.input_tokens, usage.output_tokens, model=model, cached_tokens=cached)
