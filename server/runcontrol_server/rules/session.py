"""A session as the rules see it: a summary, the runs that matter now, and the change being built."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from google.protobuf.timestamp_pb2 import Timestamp

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import Done
from runcontrol_server.rules import titles
from runcontrol_server.rules.change import Change, Segment
from runcontrol_server.rules.transcript import Transcript
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(slots=True)
class ActiveRun:
    record: stored.RunRecord
    transcript: Transcript
    # Its settled messages by position, for its worker's cache. None once the run is too large to hold.
    messages: list[tuple[int, bytes]] | None = field(default_factory=list)
    record_count: int = 0
    # The grace of a stop that the worker has yet to be told of, in seconds.
    grace: float | None = None
    # The same for a stop after the step: how long that may take.
    step_grace: float | None = None
    # It is to stop between two steps, and go on at another server.
    handing_over: bool = False
    # It needs a secret that only this server has.
    stays: bool = False
    # Set while it has no process: how it ends if it does not go on.
    loss: Done | None = None

    @property
    def pausing(self) -> bool:
        """Whether no new step may begin."""
        return self.handing_over or self.record.run.stop.after_step


def interrupt_receipt(interrupt_id: str) -> str:
    return f"interrupt:{interrupt_id}"


def closing_receipt(interrupt_id: str) -> str:
    return f"closing:{interrupt_id}"


class Session:
    def __init__(
        self, summary: stored.Summary, records: list[stored.RunRecord], clock: Callable[[], int]
    ) -> None:
        """`records` holds the head and the queued runs. `clock` gives nanoseconds since the epoch."""
        self.summary = summary
        self.public = summary.session
        self.head = next((record for record in records if record.number == summary.head), None)
        by_id = {record.run.run_id: record for record in records}
        self.queue = [by_id[run_id] for run_id in self.public.queued_run_ids]
        self.active: ActiveRun | None = None
        self.change = Change()
        self.clock = clock

    @classmethod
    def new(cls, session_id: str, agent: str, user_id: str, clock: Callable[[], int]) -> Self:
        self = cls(
            stored.Summary(session=pb.Session(session_id=session_id, agent=agent, user_id=user_id)), [], clock
        )
        self.stamp(self.public.create_time)
        return self

    def find(self, run_id: str) -> stored.RunRecord | None:
        return next(
            (record for record in (self.head, *self.queue) if record and record.run.run_id == run_id), None
        )

    def is_behind(self, record: stored.RunRecord) -> bool:
        """Whether the record shows an event that the summary does not, having been read after it."""
        latest = max(record.first_sequence, record.last_sequence, record.declined_sequence)
        started = bool(record.depth) and record.run.run_id in self.public.queued_run_ids
        return started or latest > self.public.last_sequence

    @property
    def next_in_queue(self) -> stored.RunRecord | None:
        """The queued run that may start now."""
        if not self.queue or self.public.active_run_id or self.public.open_interrupts or self.summary.pending:
            return None
        return self.queue[0] if self.summary.successors or not self.public.queue_held else None

    @property
    def successors(self) -> list[stored.RunRecord]:
        return self.queue[: self.summary.successors]

    @property
    def has_impatient_successor(self) -> bool:
        """Such a run has ended the one before it, and would be lost if it were left for another server."""
        return any(
            record.on_disconnect != api.ON_DISCONNECT_CONTINUE and not record.disconnect_grace
            for record in self.successors
        )

    @property
    def run_under_way(self) -> str:
        """The id of the active run, or of the queued one that waits for nothing but a worker."""
        waiting = self.next_in_queue
        return waiting.run.run_id if waiting else self.public.active_run_id

    @property
    def needs_owner(self) -> bool:
        return bool(
            self.public.active_run_id or self.summary.pending or self.next_in_queue or self.public.live
        )

    def activate(self, record: stored.RunRecord) -> ActiveRun:
        self.active = ActiveRun(record, Transcript(record, self.store_message))
        return self.active

    def store_message(self, position: int, message: pb.Message) -> None:
        assert self.active
        data = message.SerializeToString()
        self.change.add_message(self.active.record, position, data)
        if self.active.messages is not None:
            self.active.messages.append((position, data))
        self.draw_title(self.active.record, message)

    def draw_title(self, record: stored.RunRecord, message: pb.Message) -> None:
        may_give_title = not self.summary.drawn_title and record.depth <= titles.OPENING_RUNS
        if may_give_title and (title := titles.drawn_from(message)):
            titles.set_drawn(self.summary, title)
            self.touch()

    def take_change(self) -> Change:
        change, self.change = self.change, Change()
        return change

    def stamp(self, time: Timestamp) -> None:
        time.seconds, time.nanos = divmod(self.clock(), 1_000_000_000)

    def touch(self, record: stored.RunRecord | None = None) -> None:
        """Marks the summary, and `record`, as needing to be stored."""
        self.change.summary_changed = True
        self.stamp(self.public.update_time)
        if record:
            self.change.runs.pop(record.number, None)
            self.change.runs[record.number] = record

    def store_progress(self, record: stored.RunRecord) -> None:
        """Like `touch`, for a change that leaves the summary as it is."""
        self.change.runs[record.number] = record

    def set_queue(self, queue: list[stored.RunRecord]) -> None:
        self.summary.successors = sum(record in queue for record in self.successors)
        self.queue = queue
        self.public.queued_run_ids[:] = [record.run.run_id for record in queue]

    def add_successor(self, record: stored.RunRecord) -> None:
        self.set_queue([*self.successors, record, *self.queue[self.summary.successors :]])
        self.summary.successors += 1

    def hold_queue(self, held: bool) -> None:
        held = held and bool(self.queue)
        if held != self.public.queue_held:
            self.public.queue_held = held
            self.emit(None, pb.Event(queue_changed=pb.QueueChanged(held=held)))
            self.touch()

    def open_interrupts(self, interrupts: list[pb.Interrupt]) -> None:
        """Gives each an id that the session has never used, and offers them."""
        for index, interrupt in enumerate(interrupts):
            interrupt.id = f"i{self.public.last_sequence + 1}.{index}-{self.clock() % 16**8:08x}"
            self.change.receipts.append((interrupt_receipt(interrupt.id), b""))
        del self.public.open_interrupts[:]
        self.public.open_interrupts.extend(interrupts)
        if interrupts:
            self.stamp(self.public.wait_time)

    def close_interrupts(
        self, outcome: Callable[[pb.Interrupt], str], requested_by: str, run_id: str = ""
    ) -> None:
        """Notes what became of each, for whoever answers it too late."""
        for interrupt in self.public.open_interrupts:
            closing = stored.Closing(
                outcome=outcome(interrupt), requested_by=requested_by, run_id=run_id, time=self.clock()
            )
            self.change.receipts.append((closing_receipt(interrupt.id), closing.SerializeToString()))
        del self.public.open_interrupts[:]
        self.public.ClearField("wait_time")

    def segment(self, record: stored.RunRecord | None, size: int) -> Segment:
        """The segment that takes `size` more bytes of events of `record`'s run."""
        segments = self.change.segments
        number = record.number if record else 0
        if not segments or segments[-1].run != number or segments[-1].size + size > limits.PAGE:
            segments.append(
                Segment(number, record.run.run_id if record else "", self.public.last_sequence + 1)
            )
        segments[-1].size += size
        self.change.size += size
        return segments[-1]

    def emit(self, record: stored.RunRecord | None, event: pb.Event) -> Segment:
        segment = self.segment(record, event.ByteSize() + 32)
        event.sequence = self.public.last_sequence = self.public.last_sequence + 1
        self.stamp(event.time)
        segment.body.events.append(event)
        return segment

    def emit_active(self, active: ActiveRun, event: pb.Event) -> None:
        """Emits an event that is a part of the active run's transcript."""
        self.emit(active.record, event)
        active.transcript.apply(event)
