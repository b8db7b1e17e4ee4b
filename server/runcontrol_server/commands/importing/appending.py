"""Stores a session's turns in the ledger, with its artifacts between and in them."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby

from google.adk.artifacts.base_artifact_service import ArtifactVersion
from msgspec.structs import replace

from runcontrol_server.adapters.adk.import_runs import nanoseconds
from runcontrol_server.adapters.adk.import_turns import Turn
from runcontrol_server.commands.importing.artifacts import Artifact
from runcontrol_server.commands.importing.cursors import Cursor
from runcontrol_server.commands.importing.reading import Reading
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import no_run
from runcontrol_server.ledger.backfill import Backfill
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(frozen=True, slots=True)
class Save:
    name: str
    version: ArtifactVersion

    @property
    def time(self) -> int:
        return nanoseconds(self.version.create_time)


def saves_after(cursor: Cursor, files: dict[str, Artifact]) -> list[Save]:
    saves = [Save(name, version) for name, file in files.items() for version in file.versions]
    return sorted((save for save in saves if save.time > cursor.artifacts_time), key=lambda save: save.time)


class Appender:
    def __init__(
        self, ledger: Ledger, address: Address, backfill: Backfill, cursor: Cursor, files: dict[str, Artifact]
    ) -> None:
        self._ledger = ledger
        self._address = address
        self._backfill = backfill
        self._cursor = cursor
        self._files = files
        self._saves = deque(saves_after(cursor, files))

    async def add_all(self, reading: Reading) -> None:
        for number, turn in enumerate(reading.turns, 1):
            if number == len(reading.turns) and (corrections := reading.corrections):
                change = turn.run.items.add().state
                change.set_json = jsontext.join({key: text for key, text in corrections.items() if text})
                change.removed_keys.extend(key for key, text in corrections.items() if not text)
            await self._add_turn(turn)
        await self._add_uploads(list(self._saves))
        await self._backfill.commit()

    async def _add_turn(self, turn: Turn) -> None:
        run = turn.run
        named = [save.time for save in self._saves if turn.artifacts.get(save.name) == save.version.version]
        await self._add_uploads(self._take_saves(min([run.time, *named]) - 1))
        saves = self._take_saves(max([*(item.time for item in run.items), *named]))
        if turn.rewind_before_run_id:
            await self._rewind(turn)
            saves = await self._lost_in_rewind(saves) + saves
        self._cursor = replace(self._cursor, event_count=turn.event_count, last_event_id=turn.last_event_id)
        await self._add(run, saves)

    def _take_saves(self, until: int) -> list[Save]:
        taken = []
        while self._saves and self._saves[0].time <= until:
            taken.append(self._saves.popleft())
        return taken

    async def _add_uploads(self, saves: list[Save]) -> None:
        """A caller has saved these outside any invocation, so a rewind of the next turn must leave them."""
        for _, together in groupby(saves, lambda save: save.time):
            group = list(together)
            run = stored.FinishedRun(time=group[0].time)
            run.run.run_id = f"artifact-{self._cursor.run + 1}"
            await self._add(run, group)

    async def _rewind(self, turn: Turn) -> None:
        await self._backfill.commit()
        first = await self._ledger.run(self._address.key, turn.rewind_before_run_id)
        if first is None:
            raise no_run(turn.rewind_before_run_id)
        # Every event is in a run, so the head before a run's first event was the run stored before it.
        await self._backfill.move_head(first.number - 1, turn.run.time)

    async def _lost_in_rewind(self, saves: list[Save]) -> list[Save]:
        """ADK's rewind leaves the versions that no event names."""
        current, lost = (await self._ledger.values(self._address))[1] if self._files else {}, []
        for name in self._files.keys() - {save.name for save in saves}:
            versions = (Save(name, version) for version in reversed(self._files[name].versions))
            latest = next((save for save in versions if save.time <= self._cursor.artifacts_time), None)
            kept = stored.Artifact.FromString(current[name]).version if name in current else None
            if latest and latest.version.version != kept:
                lost.append(latest)
        return lost

    async def _add(self, run: stored.FinishedRun, saves: list[Save]) -> None:
        for index, save in enumerate(saves):
            run.items.insert(index, await self._files[save.name].item(save.version))
        latest = max([self._cursor.artifacts_time, *(save.time for save in saves)])
        self._cursor = replace(self._cursor, run=self._cursor.run + 1, artifacts_time=latest)
        self._backfill.session.change.receipts.append(self._cursor.receipt())
        await self._backfill.add(run, is_imported=True)
