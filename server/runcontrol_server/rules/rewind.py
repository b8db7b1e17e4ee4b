"""Moving a session's head."""

from dataclasses import dataclass, field

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.rules import files, progress, titles, undoing
from runcontrol_server.rules.session import Session
from runcontrol_server.rules.transcript import add_effect
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(frozen=True, slots=True)
class MovedRun:
    """A run that a move takes out of the conversation or puts back."""

    number: int
    run_id: str
    effects: bytes


@dataclass(slots=True)
class Move:
    head: stored.RunRecord | None
    # Both are oldest first.
    undone: list[MovedRun] = field(default_factory=list)
    restored: list[MovedRun] = field(default_factory=list)
    # The session's artifacts afterwards; None if the move leaves them as they are.
    artifacts: list[pb.Blob] | None = None
    # The runs with undo actions among those that are undone, by number and oldest first.
    undoable: dict[int, stored.RunRecord] = field(default_factory=dict)
    # The id of a run that would be restored although an effect of it has been undone.
    unrestorable: str = ""
    # What it does to the session's files, and whether this server has a folder to do that in.
    file_moves: list[stored.FileMove] = field(default_factory=list)
    has_folder: bool = False
    # The title that the conversation gives afterwards; None if the move leaves it as it is.
    drawn_title: str | None = None

    def __bool__(self) -> bool:
        return bool(self.undone or self.restored)


def preview(session: Session, move: Move, pending: stored.Pending) -> pb.Rewound:
    rewound = pb.Rewound(
        head_run_id=move.head.run.run_id if move.head else "",
        previous_head_run_id=session.public.head_run_id,
        reason=pending.reason,
        requested_by=pending.requested_by,
    )
    size = 0
    for ids, runs in (rewound.rewound_run_ids, move.undone), (rewound.restored_run_ids, move.restored):
        for moved in runs:
            size += len(moved.run_id.encode()) + 4
            if size > limits.PAGE:
                rewound.truncated = True
                break
            ids.append(moved.run_id)
    # A run's stored effects lag behind while it is active, and until its end is committed.
    fresh = {ending.record.number: ending.effects for ending in session.change.endings}
    if session.active:
        fresh[session.active.record.number] = session.active.transcript.effects()
    size = 0
    for moved in move.undone:
        effects = fresh.get(moved.number) or stored.Effects.FromString(moved.effects)
        rewound.truncated |= effects.truncated
        for effect in undoing.with_states(move.undoable.get(moved.number), effects.effects):
            size = add_effect(rewound, effect, size)
    for record in move.undoable.values() if pending.undo_run_id else ():
        for effect in undoing.with_states(record, ()):
            size = add_effect(rewound, effect, size)
    return rewound


def apply(session: Session, move: Move, pending: stored.Pending) -> pb.Rewound:
    """The session must have no active run."""
    rewound = preview(session, move, pending)
    if not move:
        return rewound
    files.move_head(session, move.file_moves, rewound)
    head = session.head = move.head
    if head:
        head.run.rewound = False
    session.summary.head = head.number if head else 0
    session.public.head_run_id = rewound.head_run_id
    waiting = pb.Run(interrupts=head.run.interrupts if head and not head.declined_sequence else [])
    if move.drawn_title is not None:
        titles.set_drawn(session.summary, move.drawn_title)
    session.close_interrupts(lambda _: "rewound", pending.requested_by)
    session.open_interrupts(list(waiting.interrupts))
    rewound.reopened_interrupts.extend(session.public.open_interrupts)
    if move.artifacts is not None:
        progress.set_artifacts(session, move.artifacts)
    session.change.moves += [(moved.number, False) for moved in move.undone]
    session.change.moves += [(moved.number, True) for moved in move.restored]
    session.emit(None, pb.Event(rewound=rewound))
    session.touch()
    return rewound
