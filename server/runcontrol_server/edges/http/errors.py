"""Errors as HTTP responses, in the shape that Connect clients read too."""

from base64 import b64encode
from typing import Final

from starlette.responses import JSONResponse

from runcontrol_server.contract.errors import Refused
from runcontrol_server.edges.common.errors import status_of

_STATUSES: Final = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "DATA_LOSS": 500,
    "UNAVAILABLE": 503,
}


def http_status(error: Refused) -> int:
    return _STATUSES[error.code]


def error_response(error: Refused, status: int = 0) -> JSONResponse:
    details = [
        {"type": detail.TypeName(), "value": b64encode(detail.value).decode().rstrip("=")}
        for detail in status_of(error).details
    ]
    return JSONResponse(
        {"code": error.code.lower(), "reason": error.reason, "message": error.message, "details": details},
        status or http_status(error),
        {"www-authenticate": "Bearer"} if error.code == "UNAUTHENTICATED" else None,
    )
