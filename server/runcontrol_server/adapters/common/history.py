"""What the ledger knows of runs that were cut off, and a framework's own history lacks."""

import json
from collections.abc import Sequence
from typing import Self

from runcontrol_server.agent import NOT_BEGUN, Document, Input, Message, PastRun, Run, ToolResult


class Repair:
    def __init__(self, run: Run, since: Sequence[PastRun]) -> None:
        """`since` is the last run that the framework's history has something of, and the runs after it."""
        self._run = run
        self._since = since

    @classmethod
    def of(cls, document: Document) -> Self:
        """A run's first update of its document should take in all that this gives."""
        return cls(document.run, document.since)

    async def stored_result(self, call_id: str) -> ToolResult | None:
        """None if the ledger never saw the call, or if this run is to give the result."""
        return await self._run.result_of(self._since[0], call_id) if self._since else None

    async def result(self, call_id: str, otherwise: str = NOT_BEGUN) -> ToolResult:
        """What closes a call that has no result in the history, and may never have reached the ledger."""
        stored = await self.stored_result(call_id)
        return stored or ToolResult(call_id, "not_run", {"error": otherwise}, None)

    async def result_text(self, call_id: str) -> str:
        value = (await self.result(call_id)).value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def unfinished(self) -> list[Message]:
        """The answers that were cut off."""
        return [message for past in self._since for message in past.unfinished if message.text]

    def unfinished_texts(self, author: str) -> list[str]:
        return [message.text for message in self.unfinished() if message.author == author]

    async def inputs(self) -> list[Input]:
        """The user messages of all these runs."""
        return [input for past in self._since if (input := await self._run.input_of(past))]

    async def missed(self) -> list[Input]:
        """The user messages of the runs that ended before they recorded anything."""
        return await Repair(self._run, [past for past in self._since if not past.records]).inputs()
