"""The errors that callers and operators see."""

from typing import Final

from runcontrol_server.contract import limits

# Each reason with the name of its gRPC status code.
CODES: Final = {
    "INVALID_FIELD": "INVALID_ARGUMENT",
    "RESUME_INCOMPLETE": "INVALID_ARGUMENT",
    "RESUME_DUPLICATE": "INVALID_ARGUMENT",
    "RESUME_PAYLOAD_INVALID": "INVALID_ARGUMENT",
    "AGENT_NOT_FOUND": "NOT_FOUND",
    "SESSION_NOT_FOUND": "NOT_FOUND",
    "RUN_NOT_FOUND": "NOT_FOUND",
    "BLOB_NOT_FOUND": "NOT_FOUND",
    "RUN_ID_REUSED": "ALREADY_EXISTS",
    "SESSION_EXISTS": "ALREADY_EXISTS",
    "SESSION_BUSY": "ABORTED",
    "HEAD_MOVED": "ABORTED",
    "QUEUE_FULL": "RESOURCE_EXHAUSTED",
    "SERVER_FULL": "RESOURCE_EXHAUSTED",
    "TENANT_FULL": "RESOURCE_EXHAUSTED",
    "SIGN_INS_LIMITED": "RESOURCE_EXHAUSTED",
    "AGENT_MISMATCH": "FAILED_PRECONDITION",
    "RESUME_REQUIRED": "FAILED_PRECONDITION",
    "INTERRUPT_UNKNOWN": "FAILED_PRECONDITION",
    "INTERRUPT_EXPIRED": "FAILED_PRECONDITION",
    "INTERRUPT_ALREADY_ANSWERED": "FAILED_PRECONDITION",
    "RUN_ALREADY_REWOUND": "FAILED_PRECONDITION",
    "RUN_NOT_LATEST": "FAILED_PRECONDITION",
    "RUN_NOT_STARTED": "FAILED_PRECONDITION",
    "RUN_NOT_ENDED": "FAILED_PRECONDITION",
    "STATE_TOO_LARGE": "FAILED_PRECONDITION",
    "NOTHING_TO_PROCEED": "FAILED_PRECONDITION",
    "CANNOT_PROCEED": "FAILED_PRECONDITION",
    "SESSION_DAMAGED": "DATA_LOSS",
    "UNAUTHENTICATED": "UNAUTHENTICATED",
    "PERMISSION_DENIED": "PERMISSION_DENIED",
    "LEDGER_FAILED": "UNAVAILABLE",
    "SHUTTING_DOWN": "UNAVAILABLE",
    "INTERNAL": "INTERNAL",
}


class Refused(Exception):
    """A call failed for a reason in `CODES`. Its message is safe to show to the caller."""

    def __init__(self, reason: str, message: str, **metadata: str) -> None:
        # gRPC sends errors as metadata, which clients cap at 8 KiB.
        self.message = message[:600]
        super().__init__(self.message)
        self.reason = reason
        self.code = CODES[reason]
        self.metadata = {key: value[:300] for key, value in metadata.items()}


class StartupError(Exception):
    """The server cannot start. The message is all that the operator needs."""


def cannot_listen(address: str) -> StartupError:
    return StartupError(
        f"Cannot listen on {address}: the port is taken, or the address is not this machine's"
    )


def invalid(field: str, problem: str) -> Refused:
    return Refused("INVALID_FIELD", f"{field} {problem}", field=field)


def too_large(field: str, limit: int) -> Refused:
    amount = f"{limit // limits.MIB} MiB" if limit >= limits.MIB else f"{limit // limits.KIB} KiB"
    return invalid(field, f"is over {amount}")


def no_session(session_id: str) -> Refused:
    return Refused("SESSION_NOT_FOUND", f"There is no session {session_id!r}")


def no_run(run_id: str) -> Refused:
    return Refused("RUN_NOT_FOUND", f"The session has no run {run_id!r}")
