"""Turns any exception into the refusal that a caller is given."""

import logging

from google.rpc import code_pb2, error_details_pb2, status_pb2

from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.replica import ledger_failed
from runcontrol_server.ledger.database import LedgerFailed
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.edge")


def refusal(error: Exception) -> Refused:
    """The text of an unexpected error stays in the log."""
    if isinstance(error, Refused):
        refused = error
    elif isinstance(error, LedgerFailed):
        refused = ledger_failed(error)
    else:
        log.error("A call failed", exc_info=error)
        refused = Refused("INTERNAL", "The server failed. Its log has the cause")
    # The frames of a traceback hold the request, in cycles that would last until the next full collection.
    error.__traceback__ = error.__context__ = None
    observer.refused(refused.reason, refused.message)
    return refused


def status_of(error: Refused) -> status_pb2.Status:
    status = status_pb2.Status(code=code_pb2.Code.Value(error.code), message=error.message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain="runcontrol", metadata=error.metadata)
    status.details.add().Pack(info)
    if error.reason == "INVALID_FIELD":
        violation = {"field": error.metadata["field"], "description": error.message}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.code == "RESOURCE_EXHAUSTED":
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
    return status
