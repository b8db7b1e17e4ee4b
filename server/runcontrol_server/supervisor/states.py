"""The life of a worker, as a table."""

from enum import Enum, auto


class WorkerState(Enum):
    # It is being forked, or is importing agents.
    STARTING = auto()
    IDLE = auto()
    BUSY = auto()
    # It holds what a session's completed runs have left, and takes only that session's runs.
    RESERVED = auto()
    # It shares runs, takes no more of them, and is ended after the last.
    DRAINING = auto()
    # It is being killed, with what it has started.
    ENDING = auto()
    # It is dead, and its keeper holds the processes that a session's completed runs have left.
    KEEPING = auto()
    GONE = auto()


TRANSITIONS = {
    WorkerState.STARTING: {WorkerState.IDLE, WorkerState.ENDING},
    WorkerState.IDLE: {WorkerState.BUSY, WorkerState.ENDING},
    WorkerState.BUSY: {WorkerState.IDLE, WorkerState.RESERVED, WorkerState.DRAINING, WorkerState.ENDING},
    WorkerState.RESERVED: {WorkerState.BUSY, WorkerState.IDLE, WorkerState.ENDING},
    WorkerState.DRAINING: {WorkerState.ENDING},
    WorkerState.ENDING: {WorkerState.KEEPING, WorkerState.GONE},
    WorkerState.KEEPING: {WorkerState.ENDING},
}
# The states in which the worker's process is alive and means to stay so for now.
LIVE = WorkerState.STARTING, WorkerState.IDLE, WorkerState.BUSY, WorkerState.RESERVED, WorkerState.DRAINING
