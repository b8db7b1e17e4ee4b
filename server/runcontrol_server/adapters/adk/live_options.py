"""Which apps can hold a live call, and the options that a caller can give for one."""

import re
from contextlib import suppress
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.run_config import RunConfig
from google.adk.models import BaseLlm
from google.adk.models._fallback_model import FallbackModel
from google.adk.models.google_llm import Gemini
from google.adk.workflow import BaseNode, Workflow
from google.genai import types
from pydantic import ValidationError

from runcontrol_server.agent import AgentError

# The fields of RunConfig that the setting "live" can have. The others would store media, take a resumption
# handle, turn the transcripts off or reach another address.
_OPTIONS = (
    *("avatar_config", "context_window_compression", "enable_affective_dialog", "explicit_vad_signal"),
    *("input_audio_transcription", "output_audio_transcription", "proactivity", "realtime_input_config"),
    *("response_modalities", "speech_config", "translation_config"),
)
_TEXT_ONLY_GEMINI = re.compile(r"(.*/)?gemini-(?!.*(live|native-audio|-exp)).*")
_NEVER_LIVE = {kind._run_live_impl for kind in (BaseAgent, LoopAgent, ParallelAgent)}


def can_go_live(node: BaseNode) -> bool:
    if isinstance(node, Workflow):
        nodes = node.graph.nodes if node.graph else []
        return any(getattr(step, "mode", None) != "single_turn" and can_go_live(step) for step in nodes)
    if not isinstance(node, BaseAgent) or type(node).__name__ == "RemoteA2aAgent":
        return False
    code = type(node)._run_live_impl
    if code is SequentialAgent._run_live_impl:
        return bool(node.sub_agents) and all(map(can_go_live, node.sub_agents))
    if isinstance(node, LlmAgent) and code is LlmAgent._run_live_impl:
        # An unknown model or a missing package is for a run to report.
        with suppress(ValueError, ImportError):
            return is_live_model(node.canonical_live_model)
        return False
    return code not in _NEVER_LIVE or type(node).run_live is not BaseAgent.run_live


def is_live_model(model: BaseLlm) -> bool:
    if isinstance(model, FallbackModel):
        return is_live_model(model._delegate(model.models[0]))
    if type(model).connect is Gemini.connect:
        return not _TEXT_ONLY_GEMINI.fullmatch(model.model)
    return type(model).connect is not BaseLlm.connect


def run_config(settings: dict[str, Any]) -> RunConfig:
    options = settings.get("live", {})
    if not isinstance(options, dict):
        raise AgentError("The setting 'live' must be an object")
    if unknown := options.keys() - set(_OPTIONS):
        raise AgentError(f"The setting 'live' cannot have {min(unknown)!r}. It takes {', '.join(_OPTIONS)}")
    # Without compression, the provider ends a session after 15 minutes of audio.
    compression = types.ContextWindowCompressionConfig(sliding_window=types.SlidingWindow())
    given = {name: value for name, value in options.items() if value is not None}
    try:
        config = RunConfig(**{"context_window_compression": compression, **given})
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise AgentError(f"The setting 'live' is not valid at {where}: {problem['msg']}") from None
    config.custom_metadata = {key: value for key, value in settings.items() if key != "live"} or None
    return config


def detects_speech(config: RunConfig) -> bool:
    """Whether the provider does, rather than the caller."""
    detection = config.realtime_input_config and config.realtime_input_config.automatic_activity_detection
    return not (detection and detection.disabled)
