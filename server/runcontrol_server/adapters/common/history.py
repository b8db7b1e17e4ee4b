"""What the ledger knows of runs that were cut off, and a framework's own history lacks."""

import json
from collections.abc import Sequence
from typing import Self

from runcontrol_server.adapters.common.files import with_refused_files, without_files
from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import NOT_BEGUN, Document, File, Input, Message, PastRun, Run, ToolResult


def is_taken_up(run: Run, past: PastRun) -> bool:
    """Whether a later attempt, which may be this one, went on from where `past` ended."""
    return run.past[past.index + 1].proceeds if past.index + 1 < len(run.past) else bool(run.attempts)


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
        if not self._since:
            return None
        first = self._since[0]
        # A run that proceeded can have recorded something while the calls of the one before were still open.
        while first.proceeds:
            first = self._run.past[first.index - 1]
        return await self._run.result_of(first, call_id)

    async def result(self, call_id: str, otherwise: str = NOT_BEGUN) -> ToolResult:
        """What closes a call that has no result in the history, and may never have reached the ledger."""
        stored = await self.stored_result(call_id)
        return stored or ToolResult(call_id, "not_run", {"error": otherwise}, None)

    async def result_text(self, call_id: str) -> str:
        value = (await self.result(call_id)).value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def unfinished(self) -> list[Message]:
        """The answers that were cut off, but for blank ones and those that a later attempt gives anew."""
        standing = [past for past in self._since if not is_taken_up(self._run, past)]
        return [message for past in standing for message in past.unfinished if not is_blank(message.text)]

    def unfinished_texts(self, author: str) -> list[str]:
        return [message.text for message in self.unfinished() if message.author == author]

    async def inputs(self) -> list[Input]:
        """The user messages of all these runs. A note stands for each file that the provider refused."""
        return await self._inputs(self._since)

    async def missed(self) -> list[Input]:
        """Like `inputs`, for the runs that recorded nothing, other than attempts at this run's own input."""
        attempts = self._run.attempts
        return await self._inputs([past for past in self._since if not (past.records or past in attempts)])

    async def refused_files(self) -> list[File]:
        """The files to replace with their `left_out_note`, where the framework's history has them."""
        inputs = [await self._run.input_of(past) for past in with_refused_files(self._run, self._since)]
        return [file for input in inputs if input for file in input.files]

    async def _inputs(self, runs: Sequence[PastRun]) -> list[Input]:
        refused = with_refused_files(self._run, self._since)
        return [
            without_files(input) if past in refused else input
            for past in runs
            if not past.given and (input := await self._run.input_of(past))
        ]
