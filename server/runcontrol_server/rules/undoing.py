"""Undo actions: storing them, telling which a rewind has to run, and recording what became of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored

# An action, with the run that stored it.
Due = tuple[stored.RunRecord, stored.UndoAction]

# A call with several actions shows the first of these that any of them has.
_PRECEDENCE = [pb.UNDO_FAILED, pb.UNDO_UNDER_WAY, pb.UNDO_POSSIBLE, pb.UNDO_DONE, pb.UNDO_UNSPECIFIED]


def add(session: Session, active: ActiveRun, action: stored.UndoAction) -> bytes:
    """Empty once the action is stored, and otherwise the limit that it passes."""
    record = active.record
    if call := active.transcript.open_calls.get(action.call.tool_call_id):
        action.call.name = call.call.name
    # One without a function only keeps its effect listed when the run goes on in another process.
    action.state = pb.UNDO_POSSIBLE if action.function else pb.UNDO_UNSPECIFIED
    # A call or an agent that runs again after a crash gives the same action again.
    if action in record.undo_actions:
        return b""
    size = sum(each.ByteSize() for each in (*record.undo_actions, action))
    if len(record.undo_actions) >= limits.UNDO_ACTIONS or size > limits.OUTPUT:
        return f"A run holds at most {limits.UNDO_ACTIONS} undo actions, of 1 MiB together".encode()
    record.undo_actions.append(action)
    if record.number not in session.summary.runs_with_undo[-1:]:
        session.summary.runs_with_undo.append(record.number)
    session.touch(record)
    return b""


def due(session: Session, pending: stored.Pending, records: Iterable[stored.RunRecord]) -> list[Due]:
    """What the request has yet to try of these runs' actions, newest first. `records` is oldest first."""
    if pending.keep_effects:
        return []
    since = pending.sequence or session.public.last_sequence
    return [
        (record, action)
        for record in records
        for action in record.undo_actions
        if action.function and action.state != pb.UNDO_DONE and action.failed_sequence <= since
    ][::-1]


def begin(session: Session, record: stored.RunRecord, action: stored.UndoAction) -> None:
    """Its event also keeps another replica, which has not heard of the request, from changing the session."""
    _set_state(session, record, action, pb.UNDO_UNDER_WAY, "")


def finish(session: Session, record: stored.RunRecord, action: stored.UndoAction, problem: str) -> None:
    _set_state(session, record, action, pb.UNDO_FAILED if problem else pb.UNDO_DONE, problem[:300])
    action.failed_sequence = session.public.last_sequence if problem else 0


def _set_state(
    session: Session,
    record: stored.RunRecord,
    action: stored.UndoAction,
    state: "pb.Undo.ValueType",
    error: str,
) -> None:
    action.state, action.error = state, error
    session.emit(None, pb.Event(undo_changed=_effect_of(record, [action])))
    session.touch(record)


def has_undone(record: stored.RunRecord) -> bool:
    return any(action.state == pb.UNDO_DONE for action in record.undo_actions)


def with_states(record: stored.RunRecord | None, effects: Iterable[pb.Effect]) -> Iterator[pb.Effect]:
    """A run's effects, each with the state of its actions, and then one for each action that has none."""
    by_call: defaultdict[str, list[stored.UndoAction]] = defaultdict(list)
    for index, action in enumerate(record.undo_actions if record else ()):
        by_call[action.call.tool_call_id or f"\0{index}"].append(action)
    for effect in effects:
        if record and (actions := by_call.pop(effect.call.tool_call_id, None)):
            state = _effect_of(record, actions)
            yield pb.Effect(
                run_id=effect.run_id,
                call=effect.call,
                outcome=effect.outcome,
                undo=state.undo,
                undo_error=state.undo_error,
            )
        else:
            yield effect
    if record:
        yield from (_effect_of(record, actions) for actions in by_call.values())


def _effect_of(record: stored.RunRecord, actions: list[stored.UndoAction]) -> pb.Effect:
    action = min(actions, key=lambda action: _PRECEDENCE.index(action.state))
    return pb.Effect(run_id=record.run.run_id, call=action.call, undo=action.state, undo_error=action.error)
