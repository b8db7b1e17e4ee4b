"""The SDK's errors in words for the run's caller. Its own can quote the prompt or a refused answer."""

from typing import Any

from agents import (
    InputGuardrailTripwireTriggered,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelRefusalError,
    OutputGuardrailTripwireTriggered,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
)

from runcontrol_server.agent import AgentError, LimitExceeded, ProviderError

HOST = "runcontrol_server.adapters.openai_agents.host"


def explained(error: Exception, max_turns: int | None) -> AgentError | None:
    match error:
        case InputGuardrailTripwireTriggered(guardrail_result=checked):
            return AgentError(f"The guardrail {checked.guardrail.get_name()!r} refused the input")
        case OutputGuardrailTripwireTriggered(guardrail_result=result):
            return AgentError(f"The guardrail {result.guardrail.get_name()!r} refused the answer")
        case ToolInputGuardrailTripwireTriggered():
            return AgentError(f"The guardrail {error.guardrail.get_name()!r} refused a tool call")
        case ToolOutputGuardrailTripwireTriggered():
            return AgentError(f"The guardrail {error.guardrail.get_name()!r} refused a tool's result")
        case MaxTurnsExceeded():
            return LimitExceeded(
                f"The agent needs more than the {max_turns} model calls that the SDK's max_turns allows. "
                f"To raise that, serve {HOST}(agent, max_turns=...)"
            )
        case ModelRefusalError():
            return AgentError("The model refused to answer")
    return error.__cause__ if isinstance(error.__cause__, AgentError) else None


def with_cause(error: ModelBehaviorError, source: Any) -> ModelBehaviorError:
    """Keeps what the SDK puts only in its message. `source` is a failed response or an error event."""
    if details := getattr(source, "incomplete_details", None):
        error.__cause__ = AgentError(f"The model's reply was cut short ({details.reason})")
    else:
        code = getattr(getattr(source, "error", None) or source, "code", None)
        error.__cause__ = ProviderError(code=str(code or ""))
    return error
