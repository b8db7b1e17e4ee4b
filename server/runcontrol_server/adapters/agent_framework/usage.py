"""Counts the tokens of one model call."""

from typing import Any

from agent_framework import ChatResponse

from runcontrol_server.agent import Run


def count(run: Run, model: str | None, response: ChatResponse[Any]) -> None:
    if usage := response.usage_details:
        run.add_usage(
            usage.get("input_token_count") or 0,
            usage.get("output_token_count") or 0,
            model=model or response.model or "",
            cached_tokens=usage.get("cache_read_input_token_count") or 0,
        )
