"""Replays a session's events, and checks that the rest of its rows agree with them."""

from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import Refused
from runcontrol_server.ledger import history, tables
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.database import MAINTENANCE, Damaged, Row
from runcontrol_server.ledger.ledger import Ledger, record_of
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import RunColumns
from runcontrol_server.rules import status
from runcontrol_server.rules.transcript import Transcript
from runcontrol_server.stored.v1 import stored_pb2 as stored


class Disagreement(Exception):
    pass


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Disagreement(otherwise)


def _digest(message: pb.Message) -> int:
    return crc32(message.SerializeToString(deterministic=True))


@dataclass
class _Run:
    """A run between its RunAccepted and its RunEnded."""

    record: stored.RunRecord
    transcript: Transcript
    # The digest of each settled message, by position.
    messages: dict[int, int]
    started: bool = False
    # Its last write of each of the session's own keys.
    state: dict[bytes, bytes | None] = field(default_factory=dict)

    def require(self, holds: object, otherwise: str) -> None:
        _require(holds, f"run {self.record.run.run_id!r} {otherwise}")


class Replay:
    """It holds the runs that are open, and a few numbers for each other one."""

    def __init__(self, connection: AdminConnection, address: Address) -> None:
        self.sequence = 0
        self.places: dict[int, int] = {}
        self._connection = connection
        self._ledger = Ledger(connection)
        self._address = address
        self._open: dict[int, _Run] = {}
        self._numbers = {"": 0}
        self._previous: dict[int, int] = {}
        self._waiting: dict[int, list[str]] = {}
        self._head = self._active = 0

    async def _read(self, name: str, *parameters: Any) -> list[Row]:
        return [
            tuple(row)
            for row in await self._connection.fetch(MAINTENANCE[name], self._address.key, *parameters)
        ]

    async def play(self) -> None:
        batches, reached = await self._ledger.batches(self._address.key, 0)
        while batches:
            for batch in batches:
                events = batch.events().events
                for event in events:
                    self.sequence += 1
                    _require(event.sequence == self.sequence, f"event {self.sequence} is missing")
                    await self._apply(batch.run, event)
                held = events and (events[0].sequence, self.sequence, events[-1].HasField("run_ended"))
                _require(
                    held == (batch.first, batch.last, batch.final),
                    f"the index of the events from {batch.first} does not match them",
                )
            batches, reached = await self._ledger.batches(self._address.key, reached)
        for run in self._open.values():
            run.require(not status.is_final(run.record.run), "is stored as ended, but has no RunEnded")
            run.require(run.started == (run.record.run.status != status.QUEUED), "has the wrong status")
            await self._check_state(run)

    async def _apply(self, number: int, event: pb.Event) -> None:
        kind = event.WhichOneof("kind")
        if kind == "rewound":
            _require(event.rewound.head_run_id in self._numbers, f"event {self.sequence} rewinds to no run")
            self._head = self._numbers[event.rewound.head_run_id]
        if not number:
            return
        if kind == "run_accepted":
            await self._accept(number)
        if number not in self._open:
            raise Disagreement(
                f"event {self.sequence} is outside its run: before its RunAccepted or after its RunEnded"
            )
        run = self._open[number]
        try:
            run.transcript.apply(event)
        except KeyError:
            run.require(False, f"closes a call or a message that is not open, at event {self.sequence}")
        match kind:
            case "run_accepted":
                for blob in event.run_accepted.files:
                    await self._check_blob(blob)
            case "run_started":
                self._start(run)
            case "tool_result" if event.tool_result.HasField("result_blob"):
                await self._check_blob(event.tool_result.result_blob)
            case "artifact_saved" if self._is_own(event.artifact_saved.name, True):
                await self._check_blob(event.artifact_saved)
            case "state_changed":
                changed = event.state_changed
                values = dict.fromkeys(changed.removed_keys) | jsontext.split(changed.set_json)
                for key, text in values.items():
                    if self._is_own(key, False):
                        run.state[tables.STATE + key.encode()] = None if text is None else text.encode()
            case "run_ended":
                await self._end(self._open.pop(number), event.run_ended)

    def _is_own(self, key: str, artifact: bool) -> bool:
        """What sessions share is not copied by a fork, and can go with another session."""
        return self._address.scope_of(key, artifact) == self._address.scopes[0]

    async def _accept(self, number: int) -> None:
        _require(number not in self.places, f"event {self.sequence} accepts a run again")
        address = self._address
        found = await self._ledger.read("run_by_number", address.key, number)
        _require(found, f"the run of event {self.sequence} is missing from the index")
        columns, record = RunColumns(*found[0][:-1]), record_of(found[0])
        messages: dict[int, int] = {}

        def keep(position: int, message: pb.Message) -> None:
            messages[position] = _digest(message)

        run = self._open[number] = _Run(record, Transcript(record, keep), messages)
        self._numbers[record.run.run_id], self.places[number] = number, columns.place
        run.require(
            (columns.run_id, columns.previous, columns.depth, columns.status, number, self.sequence)
            == (
                record.run.run_id,
                record.previous,
                record.depth,
                record.run.status,
                record.number,
                record.first_sequence,
            )
            and (columns.tenant, columns.agent, columns.user_id)
            == (address.tenant, address.agent, address.user_id),
            "is indexed wrongly",
        )
        labels = {(*label, columns.created) for label in record.run.labels.items()}
        run.require(
            set(await self._read("labels_of_run", number)) == labels, "has labels that its index has not"
        )

    def _start(self, run: _Run) -> None:
        record = run.record
        run.require(not self._active, "started while another was active")
        run.require(record.previous == self._head, "does not continue from the head")
        inherited = [waiting.call.tool_call_id for waiting in record.inherited_calls]
        run.require(
            inherited == self._waiting.get(self._head, []), "does not take over the calls that waited"
        )
        self._previous[record.number] = self._head
        self._head = self._active = record.number
        run.started = True

    async def _end(self, run: _Run, ended: pb.Run) -> None:
        record, transcript = run.record, run.transcript
        record.run.rewound = ended.rewound
        run.require((record.run, record.last_sequence) == (ended, self.sequence), "is not stored as it ended")
        waiting = [waiting.call.tool_call_id for waiting in record.waiting_calls]
        if run.started:
            self._active = 0
            run.require(transcript.open_calls.keys() == set(waiting), "has a tool call without a result")
            run.require(not transcript.open_messages, "has a message without an end")
        if waiting:
            self._waiting[record.number] = waiting
        folded = [(record.depth, digest) for _, digest in sorted(run.messages.items()) if run.started]
        found, after = [], tables.LOWEST
        while page := await history.page_of_run(
            self._ledger, self._address.key, tables.MESSAGES, record.number, after
        ):
            found += [(row[3], _digest(pb.Message.FromString(row[-1]))) for row in page]
            after = page[-1][2]
        run.require(found == folded, "has a stored transcript that differs from its events")
        await self._check_state(run)

    async def _check_state(self, run: _Run) -> None:
        found = await self._read("state_of_run", run.record.number, self._address.scopes[0], tables.STATE)
        written = {row[0]: row[1] for row in found}
        run.require(written == run.state, "has stored state that differs from its events")

    async def _check_blob(self, blob: pb.Blob) -> None:
        try:
            size = await self._ledger.blob_size(self._address, blob.blob_id)
        except Damaged:
            raise
        except Refused:
            size = None
        _require(size == blob.size, f"the blob {blob.blob_id} is missing or has the wrong size")

    async def compare(self, summary: stored.Summary, owner: str | None, run_count: int) -> None:
        session, address = summary.session, self._address
        _require(run_count == len(self.places), "a run in the index has no events")
        _require(session.last_sequence <= self.sequence, f"event {self.sequence + 1} is missing")
        _require(
            (session.session_id, session.agent, session.user_id)
            == (address.session_id, address.agent, address.user_id),
            "its summary is another session's",
        )
        head, active = (self._numbers.get(run_id) for run_id in (session.head_run_id, session.active_run_id))
        _require(summary.head == head == self._head, "its head is not the one that its events lead to")
        queued = {run.record.run.run_id for run in self._open.values() if not run.started}
        _require(
            active == self._active and set(session.queued_run_ids) == queued,
            "its active and queued runs are not those without a RunEnded",
        )
        _require(owner is not None or not active, "it has an active run, but no owner to be recovered from")
        expected = dict.fromkeys(self.places, tables.NEVER_STARTED) | dict.fromkeys(
            self._previous, tables.REWOUND
        )
        number = self._head
        while number:
            expected[number] = tables.IN_CONVERSATION
            number = self._previous.get(number, 0)
        _require(self.places == expected, "the runs marked as rewound are not those off the path to its head")
        artifacts = await self._ledger.artifacts(address, lambda _, is_live: is_live)
        _require(
            sorted(artifacts, key=lambda blob: blob.name) == list(session.artifacts),
            "the artifacts that it lists are not those that are stored",
        )
