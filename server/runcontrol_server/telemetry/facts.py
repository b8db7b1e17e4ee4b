"""What logs, spans and metrics say of a run. Reasons, labels and messages are free text, so they stay out."""

from runcontrol.v1 import ledger_pb2 as pb

STATUSES = {number: name.removeprefix("RUN_STATUS_").lower() for name, number in pb.RunStatus.items()}
CAUSES = {number: name.removeprefix("STOP_CAUSE_").lower() for name, number in pb.StopCause.items()}
METHODS = {number: name.removeprefix("STOP_METHOD_").lower() for name, number in pb.StopMethod.items()}
CONTINUE_CAUSES = {
    number: name.removeprefix("CONTINUE_CAUSE_").lower()
    for name, number in pb.ContinueCause.items()
    if number
}


def seconds(run: pb.Run) -> float:
    """From its start to its end."""
    start, end = run.start_time, run.end_time
    return max(0, end.seconds - start.seconds + (end.nanos - start.nanos) / 1e9) if start.seconds else 0


def of(tenant: str, run: pb.Run) -> dict[str, str | int]:
    facts: dict[str, str | int] = {
        "session_id": run.session_id,
        "run_id": run.run_id,
        "agent": run.agent,
        "status": STATUSES[run.status],
    }
    if tenant:
        facts["tenant"] = tenant
    if run.continuations:
        facts["continuations"] = run.continuations
    if run.proceeds:
        facts["proceeds_from"] = run.previous_run_id
    if run.status == pb.RUN_STATUS_FAILED:
        facts["failure"] = run.failure.code
    elif run.status == pb.RUN_STATUS_CANCELLED:
        facts["cause"], facts["method"] = CAUSES[run.stop.cause], METHODS[run.stop.method]
        if run.stop.requested_by:
            facts["requested_by"] = run.stop.requested_by
    return facts
