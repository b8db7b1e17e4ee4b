"""Counts the tokens of one model call."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.messages import AIMessage

from runcontrol_server.agent import Run


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    provider: str
    url: str

    @classmethod
    def of(cls, serialized: Mapping[str, Any] | None, metadata: Mapping[str, Any]) -> Self:
        url = (serialized or {}).get("kwargs", {}).get("openai_api_base")
        name, provider = metadata.get("ls_model_name"), metadata.get("ls_provider")
        return cls(name or "", provider or "", url if isinstance(url, str) else "")


def count(run: Run, model: Model, reply: AIMessage | None, llm_output: Mapping[str, Any] | None) -> None:
    name = (reply and reply.response_metadata.get("model_name")) or model.name
    usage: Any = reply and reply.usage_metadata
    # A completion model has no message, and reports in OpenAI's terms if at all.
    if not usage and (tokens := (llm_output or {}).get("token_usage")) and "prompt_tokens" in tokens:
        usage = {"input_tokens": tokens["prompt_tokens"], "output_tokens": tokens.get("completion_tokens", 0)}
    if not usage:
        run.add_unknown_usage(model=name)
    # This is how LangChain marks a reply from its own cache, for which no provider was called.
    elif usage.get("total_cost") != 0:
        given, made = _details(usage, "input_token_details"), _details(usage, "output_token_details")
        for_an_hour = given["ephemeral_1h_input_tokens"]
        run.add_usage(
            usage["input_tokens"],
            usage["output_tokens"],
            model=name,
            provider=model.provider,
            provider_url=model.url,
            cached_tokens=given["cache_read"],
            cache_write_tokens=given["cache_creation"] or given["ephemeral_5m_input_tokens"] + for_an_hour,
            details={
                "cache_write_1h_tokens": for_an_hour,
                "input_audio_tokens": given["audio"],
                "output_audio_tokens": made["audio"],
            },
        )


def _details(usage: Any, key: str) -> Counter[str]:
    """OpenAI's client puts the service tier before a count's name."""
    details = usage.get(key) or {}
    return Counter(
        {name.removeprefix("priority_").removeprefix("flex_"): count or 0 for name, count in details.items()}
    )
