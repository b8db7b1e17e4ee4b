"""Drives the rules directly: no ledger, no worker and no loop."""

from itertools import count

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.reports import Done
from runcontrol_server.rules import lifecycle
from runcontrol_server.rules.rewind import Move, MovedRun
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def new_session():
    return Session.new("session", "agent", "", count(1).__next__)


def accept(session, run_id, **fields):
    record = stored.RunRecord(run=pb.Run(run_id=run_id), **fields)
    lifecycle.accept(session, record, pb.RunAccepted(text=run_id))
    return record


def start(session, run_id, **fields):
    record = accept(session, run_id, **fields)
    lifecycle.start(session, record, pb.RunAccepted(text=run_id))
    return record


def enqueue(session, run_id):
    session.set_queue([*session.queue, accept(session, run_id)])
    return session.queue[-1]


def add_successor(session, run_id):
    session.add_successor(accept(session, run_id))
    return session.successors[-1]


def end(session, **outcome):
    record = session.active.record
    lifecycle.end(session, session.active, Done(pb.Run(**outcome).SerializeToString()))
    return record


def complete(session, run_id, **outcome):
    start(session, run_id)
    return end(session, **outcome)


def move(head, *undone):
    return Move(head, [MovedRun(record.number, record.run.run_id, b"") for record in undone])


def cancel_command(**fields):
    return stored.Command(requested_by="operator", cancel=api.CancelRequest(**fields))


def rewind_command(**fields):
    return stored.Command(requested_by="operator", rewind=api.RewindRequest(**fields))


def event_kinds(session):
    """The kinds of the events since the last call."""
    segments = session.take_change().segments
    return [event.WhichOneof("kind") for segment in segments for event in segment.body.events]
