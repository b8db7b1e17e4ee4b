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

from runcontrol_server.adapters.adk import checks
from runcontrol_server.adapters.adk.served import Served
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


def may_go_live(served: Served) -> bool:
    """ADK's live mode skips or delays guardrails, so a caller must not choose it for an app made for text."""
    is_guarded = _has_callback(
        served, "on_user_message_callback", "before_model_callback", "after_model_callback"
    )
    return can_go_live(served.root) and (not is_guarded or any(map(_is_made_for_calls, served.nodes())))


def check_modalities(served: Served, config: RunConfig) -> None:
    if types.Modality.TEXT in (config.response_modalities or ()) and _has_callback(
        served, "after_model_callback"
    ):
        raise AgentError("The agent cannot answer in text, since ADK would skip its after_model_callback")


def _has_callback(served: Served, *names: str) -> bool:
    of_agents = (getattr(node, name, None) for node in served.nodes() for name in names)
    return any(of_agents) or not all(map(checks.only_observes, checks.overrides(served.app.plugins, *names)))


def _is_made_for_calls(node: BaseNode) -> bool:
    if not isinstance(node, BaseAgent) or not can_go_live(node):
        return False
    if type(node)._run_live_impl is SequentialAgent._run_live_impl:
        return False
    if not isinstance(node, LlmAgent) or type(node)._run_live_impl is not LlmAgent._run_live_impl:
        return True
    if not node.model:
        # Only `set_default_live_model` replaces this object, even if with the same name.
        return node._default_live_model is not LlmAgent.DEFAULT_LIVE_MODEL
    model = node.canonical_live_model
    while isinstance(model, FallbackModel):
        model = model._delegate(model.models[0])
    return type(model).connect is not Gemini.connect or bool(re.search("live|native-audio", model.model))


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
