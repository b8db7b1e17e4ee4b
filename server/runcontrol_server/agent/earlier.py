"""The tool calls of the earlier attempts at a run's task."""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from runcontrol_server.agent.files import read_blob
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import Message, PastRun, ToolResult
from runcontrol_server.contract import jsontext


async def whole_result(host: Host, result: ToolResult) -> ToolResult:
    """With a large value read back in."""
    if not result.blob:
        return result
    value = jsontext.loads((await read_blob(host, result.blob.id)).decode())
    return ToolResult(result.call_id, result.outcome, value, result.blob)


def conversation(runs: Sequence[PastRun]) -> list[Message]:
    """Their messages. Cut-off text, and a call that was made again, give way to a later attempt's."""
    messages: list[Message] = []
    first = 0
    for past in runs:
        first = first if past.proceeds else len(messages)
        messages[first:] = [message for message in messages[first:] if not message.incomplete]
        messages += past.lend_messages()
        if past.went_on:
            messages[first:] = _without_repeats(messages[first:])
    return messages


def _without_repeats(messages: list[Message]) -> Iterator[Message]:
    results = {message.tool_result.call_id: message for message in messages if message.tool_result}
    made: set[str] = set()
    for message in messages:
        if result := message.tool_result:
            if result.call_id in results:
                yield results.pop(result.call_id)
        else:
            calls = [call for call in message.tool_calls if call.id not in made]
            if calls or message.text or not message.tool_calls:
                yield replace(message, tool_calls=calls)
        made.update(call.id for call in message.tool_calls)


def _likeness(name: str, args: Any) -> str:
    return json.dumps([name, args], sort_keys=True)


def _last_failures(attempt: PastRun) -> set[str]:
    """The ids of the failed calls after which the agent did nothing, other than to try them again."""
    made: dict[str, str] = {}
    failed: set[str] = set()
    for message in attempt.lend_messages():
        if message.role == "assistant" and message.text and not message.incomplete:
            failed.clear()
        for call in message.tool_calls:
            made[call.id] = _likeness(call.name, call.args)
            failed = {id for id in failed if made.get(id) == made[call.id]}
        if (result := message.tool_result) and result.outcome == "failed":
            failed.add(result.call_id)
    return failed


class EarlierCalls:
    def __init__(self) -> None:
        self.results: dict[str, ToolResult] = {}
        # The calls that run again if their tools are marked: those cut off, and those that a run failed with.
        self.unsettled: set[str] = set()
        # The ids of the calls that no call of this attempt has been taken for, oldest first.
        self._unclaimed: defaultdict[str, deque[str]] = defaultdict(deque)

    async def load(self, host: Host, attempts: Sequence[PastRun], barred: Collection[str]) -> None:
        seen = {id for attempt in attempts for id in attempt.left_call_ids}
        for attempt in attempts:
            for message in attempt.lend_messages():
                for call in message.tool_calls:
                    self.results.pop(call.id, None)
                    self.unsettled.discard(call.id)
                    if call.id not in seen:
                        seen.add(call.id)
                        self._unclaimed[_likeness(call.name, call.args)].append(call.id)
                result = message.tool_result
                # A call that was stopped before it began is still to run, unless the user declined it.
                if result and (result.outcome != "not_run" or result.call_id in barred):
                    self.results[result.call_id] = await whole_result(host, result)
            if attempt.status == "failed":
                self.unsettled |= _last_failures(attempt)
        self.unsettled.update(id for id, result in self.results.items() if result.outcome == "unknown")

    def claim_alike(self, name: str, args_json: str, among: Collection[str] | None = None) -> str | None:
        """The id of the oldest call with this name and these arguments. Each is given only once."""
        if self._unclaimed:
            ids = self._unclaimed[_likeness(name, jsontext.loads(args_json))]
            for id in ids:
                if among is None or id in among:
                    ids.remove(id)
                    return id
        return None
