"""What every edge shares: the table of RPCs, and the translation of errors."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import code_pb2, error_details_pb2, status_pb2

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.service import Service
from runcontrol_server.control.sessions import ledger_failed
from runcontrol_server.ledger.database import LedgerFailed
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.edge")

SERVICE = api.DESCRIPTOR.services_by_name["RunControl"]


@dataclass(frozen=True)
class Rpc:
    name: str
    request: type[Message]
    response: type[Message]
    streaming: bool
    # The service's method: it takes the request and the `Caller`.
    call: Any


def rpcs(service: Service) -> list[Rpc]:
    return [
        Rpc(
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            method.server_streaming,
            getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()),
        )
        for method in SERVICE.methods
    ]


def refusal(error: Exception) -> Refused:
    """The text of an unexpected error stays in the log."""
    if isinstance(error, LedgerFailed):
        error = ledger_failed(error)
    elif not isinstance(error, Refused):
        log.error("A call failed", exc_info=error)
        error = Refused("INTERNAL", "The server failed. Its log has the cause")
    observer.refused(error.reason, error.message)
    return error


def status_of(error: Refused) -> status_pb2.Status:
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code), message=error.message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain="runcontrol", metadata=error.metadata)
    status.details.add().Pack(info)
    if error.reason == "INVALID_FIELD":
        violation = {"field": error.metadata["field"], "description": error.message}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.reason in ("SERVER_FULL", "QUEUE_FULL"):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
    return status
