"""Turns an agent's exception into what the run's caller is told."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.provider_errors import ProviderError, recognise
from runcontrol_server.agent.values import AgentError, LimitExceeded
from runcontrol_server.contract import limits
from runcontrol_server.contract.unicode import printable


def ungrouped(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def failure_of(error: BaseException) -> pb.Failure:
    error = ungrouped(error)
    # An AgentError is what the agent chose to say, whatever caused it.
    if not isinstance(error, AgentError):
        error = recognise(error) or error
    if isinstance(error, ProviderError):
        return pb.Failure(
            code="PROVIDER_ERROR",
            message=str(error),
            http_status=error.http_status,
            retryable=error.retryable,
            reason=error.reason,
        )
    shown = str(error) if isinstance(error, AgentError) else f"The agent raised {type(error).__name__}"
    code = "LIMIT_EXCEEDED" if isinstance(error, LimitExceeded) else "AGENT_ERROR"
    return pb.Failure(code=code, message=printable(shown)[: limits.REASON])
