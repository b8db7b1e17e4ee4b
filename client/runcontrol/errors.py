"""Typed exceptions: one class for each gRPC status code, and under it one for each error reason."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from runcontrol.result import Result, describe_failure

_BY_CODE: dict[str, type[RunControlError]] = {}
_BY_REASON: dict[tuple[str, str], type[RunControlError]] = {}


class RunControlError(Exception):
    """The base of every error that a call can end with."""

    code: str = ""
    """The name of the gRPC status code."""
    reason: str = ""
    """The server's `ErrorInfo.reason`. Empty if the error came from the network or a proxy."""
    retry_after: float | None = None
    """The seconds that the server asks the caller to wait, if it does."""
    metadata: Mapping[str, str]
    exit_code: ClassVar[int] = 1
    """What the `runcontrol` command exits with."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.metadata = {}

    def __init_subclass__(cls) -> None:
        # A subclass defined elsewhere must not take over a reason.
        if "reason" in vars(cls):
            _BY_REASON.setdefault((cls.code, cls.reason), cls)
        elif "code" in vars(cls):
            _BY_CODE.setdefault(cls.code, cls)


def from_status(code: str, message: str, details: bytes | None) -> RunControlError:
    """The exception for a gRPC status. `details` is a serialised google.rpc.Status."""
    # Imported here because most commands never fail, and these take a tenth of their start-up.
    from google.rpc import error_details_pb2, status_pb2

    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status_pb2.Status.FromString(details or b"").details:
        detail.Unpack(retry)
        candidate = error_details_pb2.ErrorInfo()
        if detail.Unpack(candidate) and candidate.domain == "runcontrol":
            info = candidate

    kind = _BY_REASON.get((code, info.reason)) or _BY_CODE.get(code, RunControlError)
    # A proxy or a stopping server that resets the stream shows as one of these.
    if not info.reason and code in ("CANCELLED", "INTERNAL"):
        kind = Unavailable
    error = kind(message)
    error.code, error.reason, error.metadata = code, info.reason, dict(info.metadata)
    if retry.HasField("retry_delay"):
        error.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
    return error


def of_reason(reason: str, message: str) -> RunControlError:
    """The exception for an error that a response reports by its reason alone."""
    error = next((kind for (_, known), kind in _BY_REASON.items() if known == reason), RunControlError)(
        message
    )
    error.reason = reason
    return error


class InvalidArgument(RunControlError):
    code = "INVALID_ARGUMENT"
    exit_code = 2


class NotFound(RunControlError):
    code = "NOT_FOUND"
    exit_code = 5


class AlreadyExists(RunControlError):
    code = "ALREADY_EXISTS"
    exit_code = 6


class Conflict(RunControlError):
    code = "ABORTED"
    exit_code = 6


class FailedPrecondition(RunControlError):
    code = "FAILED_PRECONDITION"
    exit_code = 6


class ResourceExhausted(RunControlError):
    code = "RESOURCE_EXHAUSTED"
    exit_code = 7


class Unavailable(RunControlError):
    """The server could not be reached, or cannot serve now. The call may or may not have acted."""

    code = "UNAVAILABLE"
    exit_code = 7


class DeadlineExceeded(RunControlError):
    code = "DEADLINE_EXCEEDED"
    exit_code = 7


class Unauthenticated(RunControlError):
    code = "UNAUTHENTICATED"
    exit_code = 8


class PermissionDenied(RunControlError):
    code = "PERMISSION_DENIED"
    exit_code = 8


class DataLoss(RunControlError):
    code = "DATA_LOSS"


class NeedsGrpc(RunControlError):
    """The server gives it only over Connect, so these clients never get it."""

    code = "UNIMPLEMENTED"
    reason = "NEEDS_GRPC"


class InvalidField(InvalidArgument):
    reason = "INVALID_FIELD"

    @property
    def field(self) -> str:
        return self.metadata.get("field", "")


class ResumeIncomplete(InvalidArgument):
    reason = "RESUME_INCOMPLETE"


class ResumeDuplicate(InvalidArgument):
    reason = "RESUME_DUPLICATE"


class ResumePayloadInvalid(InvalidArgument):
    reason = "RESUME_PAYLOAD_INVALID"


class AgentNotFound(NotFound):
    reason = "AGENT_NOT_FOUND"


class SessionNotFound(NotFound):
    reason = "SESSION_NOT_FOUND"


class RunNotFound(NotFound):
    reason = "RUN_NOT_FOUND"


class BlobNotFound(NotFound):
    reason = "BLOB_NOT_FOUND"


class RunIdReused(AlreadyExists):
    reason = "RUN_ID_REUSED"


class SessionExists(AlreadyExists):
    reason = "SESSION_EXISTS"


class SessionBusy(Conflict):
    reason = "SESSION_BUSY"


class HeadMoved(Conflict):
    reason = "HEAD_MOVED"


class AgentFailed(Conflict):
    """A live call has ended, since its agent failed outside an exchange, or again and again."""

    reason = "AGENT_FAILED"


class AgentMismatch(FailedPrecondition):
    reason = "AGENT_MISMATCH"


class ResumeRequired(FailedPrecondition):
    reason = "RESUME_REQUIRED"


class InterruptUnknown(FailedPrecondition):
    reason = "INTERRUPT_UNKNOWN"


class InterruptExpired(FailedPrecondition):
    reason = "INTERRUPT_EXPIRED"


class InterruptAlreadyAnswered(FailedPrecondition):
    reason = "INTERRUPT_ALREADY_ANSWERED"


class RunAlreadyRewound(FailedPrecondition):
    reason = "RUN_ALREADY_REWOUND"


class RunNotLatest(FailedPrecondition):
    reason = "RUN_NOT_LATEST"


class RunNotStarted(FailedPrecondition):
    reason = "RUN_NOT_STARTED"


class RunNotEnded(FailedPrecondition):
    reason = "RUN_NOT_ENDED"


class StateTooLarge(FailedPrecondition):
    reason = "STATE_TOO_LARGE"


class NothingToProceed(FailedPrecondition):
    reason = "NOTHING_TO_PROCEED"


class CannotProceed(FailedPrecondition):
    reason = "CANNOT_PROCEED"


class CannotGoLive(FailedPrecondition):
    reason = "CANNOT_GO_LIVE"


class EffectsUndone(FailedPrecondition):
    """A run cannot be restored, since an effect of it has been taken back."""

    reason = "EFFECTS_UNDONE"

    @property
    def run_id(self) -> str:
        return self.metadata.get("run_id", "")


class SessionDamaged(DataLoss):
    reason = "SESSION_DAMAGED"


class QueueFull(ResourceExhausted):
    reason = "QUEUE_FULL"


class ServerFull(ResourceExhausted):
    reason = "SERVER_FULL"


class TenantFull(ServerFull):
    """The server has room only for other tenants' runs."""

    reason = "TENANT_FULL"


class FramesLimited(ResourceExhausted):
    reason = "FRAMES_LIMITED"


class SignInsLimited(ResourceExhausted):
    reason = "SIGN_INS_LIMITED"


class CursorExpired(FailedPrecondition):
    """Endings that follow the cursor are no longer kept."""

    reason = "CURSOR_EXPIRED"


class CursorUnknown(FailedPrecondition):
    """The cursor is of another ledger, or of commits that this one has lost."""

    reason = "CURSOR_UNKNOWN"


class LedgerFailed(Unavailable):
    reason = "LEDGER_FAILED"


class ShuttingDown(Unavailable):
    reason = "SHUTTING_DOWN"


class RunFailed(RunControlError):
    """The run ended as FAILED. `reason` is its `Failure.code`, and `result` has what it did."""

    http_status: int
    """For PROVIDER_ERROR, the status that the model's provider gave. Otherwise, or if it gave none, 0."""
    retryable: bool
    """Whether the provider may accept the same request later, as after a rate limit."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.args = (result,)
        self.result = result
        self._failure = failure = result.run.failure
        self.reason, self.http_status, self.retryable = failure.code, failure.http_status, failure.retryable

    def __str__(self) -> str:
        return f"{describe_failure(self._failure)}: {self._failure.message}"


class NoWinner(RunControlError):
    """No run of a race completed. `outcomes` has the result or the error of each, in order."""

    def __init__(self, outcomes: Sequence[Result | Exception]) -> None:
        super().__init__()
        self.args = (outcomes,)
        self.outcomes = outcomes

    def __str__(self) -> str:
        ends = (str(end) if isinstance(end, Exception) else end.status for end in self.outcomes)
        return f"no run completed: {'; '.join(ends)}"
