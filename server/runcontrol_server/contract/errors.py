"""The errors that callers and operators see."""

import errno
import socket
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
    "AGENT_FAILED": "ABORTED",
    "FRAMES_LIMITED": "RESOURCE_EXHAUSTED",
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
    "EFFECTS_UNDONE": "FAILED_PRECONDITION",
    "CANNOT_PROCEED": "FAILED_PRECONDITION",
    "CANNOT_GO_LIVE": "FAILED_PRECONDITION",
    "CURSOR_EXPIRED": "FAILED_PRECONDITION",
    "CURSOR_UNKNOWN": "FAILED_PRECONDITION",
    "SESSION_DAMAGED": "DATA_LOSS",
    "UNAUTHENTICATED": "UNAUTHENTICATED",
    "PERMISSION_DENIED": "PERMISSION_DENIED",
    "LEDGER_FAILED": "UNAVAILABLE",
    "SHUTTING_DOWN": "UNAVAILABLE",
    "NEEDS_GRPC": "UNIMPLEMENTED",
    "INTERNAL": "INTERNAL",
}

_BIND_ERRORS: Final = {
    errno.EADDRINUSE: "the port is taken, by another program or by another option of this server",
    errno.EADDRNOTAVAIL: "the address is not this machine's",
    errno.EACCES: "this user may not use that port. Those below 1024 need CAP_NET_BIND_SERVICE",
    errno.EAFNOSUPPORT: "this machine has no IPv6",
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


def cannot_listen(address: str, otherwise: str = "the cause is not known") -> StartupError:
    """gRPC does not say why it failed, so this tries HOST:PORT again to find out."""
    host, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
        cause = otherwise
    except (socket.gaierror, UnicodeError):
        cause = "no address has that name"
    except OSError as error:
        cause = _BIND_ERRORS.get(error.errno or 0, str(error))
    return StartupError(f"Cannot listen on {address}: {cause}")


def invalid(field: str, problem: str) -> Refused:
    return Refused("INVALID_FIELD", f"{field} {problem}", field=field)


def too_large(field: str, limit: int) -> Refused:
    amount = f"{limit // limits.MIB} MiB" if limit >= limits.MIB else f"{limit // limits.KIB} KiB"
    return invalid(field, f"is over {amount}")


def no_session(session_id: str) -> Refused:
    return Refused("SESSION_NOT_FOUND", f"There is no session {session_id!r}")


def no_run(run_id: str) -> Refused:
    return Refused("RUN_NOT_FOUND", f"The session has no run {run_id!r}")
