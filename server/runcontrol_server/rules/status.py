"""The life of a run, as a table."""

from runcontrol.v1 import ledger_pb2 as pb

QUEUED = pb.RUN_STATUS_QUEUED
RUNNING = pb.RUN_STATUS_RUNNING
STOPPING = pb.RUN_STATUS_STOPPING
COMPLETED = pb.RUN_STATUS_COMPLETED
INPUT_REQUIRED = pb.RUN_STATUS_INPUT_REQUIRED
CANCELLED = pb.RUN_STATUS_CANCELLED
FAILED = pb.RUN_STATUS_FAILED

TRANSITIONS = {
    QUEUED: {RUNNING, CANCELLED},
    RUNNING: {STOPPING, COMPLETED, INPUT_REQUIRED, FAILED},
    # A run completes despite a stop only if it was sealed first (see `Run.on_complete`), or if the stop
    # let it finish its step and that was its last.
    STOPPING: {CANCELLED, FAILED, COMPLETED},
}


def is_final(run: pb.Run) -> bool:
    return run.status not in TRANSITIONS


def may_work(run: pb.Run) -> bool:
    """Whether its agent is free to carry on with the step under way."""
    return run.status == RUNNING or (run.status == STOPPING and run.stop.after_step)


def advance(run: pb.Run, status: "pb.RunStatus.ValueType") -> None:
    if status not in TRANSITIONS.get(run.status, ()):
        raise AssertionError(
            f"a run cannot go from {pb.RunStatus.Name(run.status)} to {pb.RunStatus.Name(status)}"
        )
    run.status = status
