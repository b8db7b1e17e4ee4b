"""The life of a worker, as a table."""

from enum import Enum, auto


class State(Enum):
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
    State.STARTING: {State.IDLE, State.ENDING},
    State.IDLE: {State.BUSY, State.ENDING},
    State.BUSY: {State.IDLE, State.RESERVED, State.DRAINING, State.ENDING},
    State.RESERVED: {State.BUSY, State.IDLE, State.ENDING},
    State.DRAINING: {State.ENDING},
    State.ENDING: {State.KEEPING, State.GONE},
    State.KEEPING: {State.ENDING},
}
# The states in which the worker's process is alive and means to stay so for now.
LIVE = State.STARTING, State.IDLE, State.BUSY, State.RESERVED, State.DRAINING
