"""What the clients saw, what the agent did, and what the ledger held at the end."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import kind


class Entry(NamedTuple):
    run_id: str
    event: pb.Event


@dataclass
class Call:
    """One attempt at an RPC. One that failed may still have had its effect."""

    method: str
    request: object
    start: float
    end: float = 0
    response: object = None
    # For a stream.
    seen: list[Entry] = field(default_factory=list)
    # The status code, or LEFT if the client itself cancelled the call.
    code: str = "OK"
    reason: str = ""


class Mark(NamedTuple):
    session_id: str
    run_id: str
    attempt: str
    what: str
    pid: int
    time: float


class Fault(NamedTuple):
    name: str
    start: float
    end: float


@dataclass
class Final:
    """A session once its runs have ended."""

    ledger: list[Entry]
    session: pb.Session
    runs: list[pb.Run]
    messages: list[pb.Message]
    # A last run, started after all the faults.
    probe: pb.Run

    def of(self, wanted):
        return [(run_id, getattr(event, wanted)) for run_id, event in self.ledger if kind(event) == wanted]


@dataclass
class History:
    """Times are on the monotonic clock, which all processes share."""

    calls: list[Call] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    # The id of each server process, with its start and end.
    servers: list = field(default_factory=list)
    logs: str = ""
    finals: dict[str, Final] = field(default_factory=dict)
    clock_offset: float = field(default_factory=lambda: time.time() - time.monotonic())

    def monotonic(self, timestamp):
        return timestamp.ToMicroseconds() / 1e6 - self.clock_offset

    def answered(self, *methods):
        return [call for call in self.calls if call.method in methods and call.code == "OK"]

    def figures(self):
        runs = [run for final in self.finals.values() for run in final.runs]
        endings = Counter(
            run.failure.code or pb.RunStatus.Name(run.status).removeprefix("RUN_STATUS_") for run in runs
        )
        return {
            "faults in all": len(self.faults),
            "faults": dict(Counter(fault.name for fault in self.faults)),
            "calls": len(self.calls),
            "events seen": sum(len(call.seen) for call in self.calls),
            "sessions": len(self.finals),
            "runs": len(runs),
            "endings": dict(endings),
            "continuations": dict(
                Counter(
                    pb.ContinueCause.Name(continued.cause).removeprefix("CONTINUE_CAUSE_")
                    for final in self.finals.values()
                    for _, continued in final.of("run_continued")
                )
            ),
            "rewinds": sum(len(final.of("rewound")) for final in self.finals.values()),
        }


def read_marks(path, start=0):
    with open(path) as file:
        if start:
            # It may be in the middle of a line.
            file.seek(start - 1)
            file.readline()
        return [Mark(*json.loads(line)) for line in file if line.endswith("\n")]
