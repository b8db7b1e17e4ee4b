"""Which snapshot holds a session's files, and what runs and rewinds do to that."""

from collections.abc import Iterable

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.rules import lifecycle
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def current(summary: stored.Summary, head: stored.RunRecord | None) -> bytes:
    """Empty if the session has never had a folder."""
    return summary.workspace.snapshot or (head.files.after if head else b"")


def workspace_of(session: Session, more: Iterable[stored.FileMove] = ()) -> stored.Workspace:
    """The session's snapshot, with all the moves that are still to be made."""
    workspace = session.summary.workspace
    return stored.Workspace(
        snapshot=current(session.summary, session.head),
        moves=[*workspace.moves, *more],
        rewinding=workspace.rewinding,
    )


# Runs


def apply(session: Session, active: ActiveRun, report: stored.FilesReport) -> None:
    if report.HasField("failure"):
        _fail(session, active, report.failure)
        return
    active.record.files.CopyFrom(report.run)
    session.store_progress(active.record)
    if session.summary.HasField("workspace"):
        session.summary.ClearField("workspace")
        session.touch()


def end_visit(session: Session, active: ActiveRun, failure: pb.Failure | None) -> None:
    """What the attempt wrote and the ledger does not have by now is dropped when the folder is next used."""
    active.record.files.visit = ""
    session.store_progress(active.record)
    if failure:
        _fail(session, active, failure)


def _fail(session: Session, active: ActiveRun, failure: pb.Failure) -> None:
    lifecycle.fail(session, active, failure.message, failure.code)
    if not active.record.run.HasField("failure"):
        # It was stopping already, and its caller would otherwise not hear that its files are not stored.
        active.record.run.failure.CopyFrom(failure)


def announce(session: Session) -> None:
    """The event keeps a replica that has not heard of the work on the folder from changing the session."""
    session.emit(None, pb.Event(settling_files=pb.SettlingFiles()))
    session.touch()


# Rewinds


def moves_between(undone: list[stored.RunFiles], restored: list[stored.RunFiles]) -> list[stored.FileMove]:
    """Both are oldest first. Runs with no person's change between them make one move."""
    pairs = [(run.after, run.before) for run in reversed(undone)] + [
        (run.before, run.after) for run in restored
    ]
    moves: list[stored.FileMove] = []
    for source, target in pairs:
        if moves and moves[-1].target == source:
            moves[-1].target = target
        elif source != target:
            moves.append(stored.FileMove(source=source, target=target))
    return moves


def is_rewound(session: Session) -> bool:
    """Whether the rewind that is under way has dealt with the folder."""
    return session.summary.workspace.HasField("outcome")


def begin_rewind(session: Session, moves: list[stored.FileMove]) -> None:
    _owe(session, moves)
    announce(session)


def _owe(session: Session, moves: list[stored.FileMove]) -> None:
    if not session.summary.workspace.rewinding:
        session.summary.workspace.CopyFrom(workspace_of(session, moves))
        session.summary.workspace.rewinding = True


def note_caught_up(session: Session, report: stored.FilesReport) -> None:
    """A disk that was behind may have brought a person's changes, which the new snapshot has too."""
    session.summary.workspace.snapshot = report.rewound.snapshot
    session.touch()


def note_rewound(session: Session, rewound: stored.Workspace) -> None:
    session.summary.workspace.CopyFrom(rewound)
    session.summary.workspace.rewinding = True
    session.touch()


def end_rewind(session: Session, failure: pb.Failure | None) -> None:
    """After a failure the moves stay, for the next run or rewind to make."""
    if not is_rewound(session):
        session.summary.workspace.outcome.files_error = failure.message if failure else ""
        session.touch()


def move_head(session: Session, moves: list[stored.FileMove], rewound: pb.Rewound) -> None:
    """Call it before the head moves. A server without workspaces leaves the moves for one that has them."""
    if current(session.summary, session.head):
        _owe(session, moves)
        workspace = session.summary.workspace
        rewound.MergeFrom(workspace.outcome)
        workspace.ClearField("outcome")
        workspace.rewinding = False
