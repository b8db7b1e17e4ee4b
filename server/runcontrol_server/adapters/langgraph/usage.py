"""Counts the tokens of one model call."""

from langchain_core.messages import AIMessage

from runcontrol_server.agent import Run


def count(run: Run, model: str, message: AIMessage) -> None:
    if usage := message.usage_metadata:
        run.add_usage(
            usage["input_tokens"],
            usage["output_tokens"],
            model=message.response_metadata.get("model_name") or model,
            cached_tokens=usage.get("input_token_details", {}).get("cache_read") or 0,
        )
