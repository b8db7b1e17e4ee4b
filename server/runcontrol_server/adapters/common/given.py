"""The history that a session was created with, in a form that every provider accepts.

No model here wrote it, so it has none of the signatures that providers demand with reasoning. Reasoning is
left out. Authors are too, since a framework would hand the next turn to whichever agent spoke last.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runcontrol_server.adapters.common.files import with_refused_files, without_files
from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import Input, PastRun, Run, ToolCall, ToolResult, json_text

# Gemini and Bedrock refuse a conversation that the model begins.
_OPENING = Input("[The conversation begins.]", [], None, [])
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64


@dataclass(frozen=True, slots=True)
class Reply:
    """One message of the model's. It has text or calls, and each call has an object as its arguments."""

    text: str
    calls: list[tuple[ToolCall, ToolResult]]


async def given_history(run: Run) -> list[Input | Reply]:
    """A note stands for each file that the provider has refused."""
    refused = set(with_refused_files(run, run.past))
    entries: list[Input | Reply] = []
    for past in run.past:
        if past.given:
            entries += await given_turn(run, past, not entries, past in refused)
    return entries


async def given_turn(
    run: Run, past: PastRun, is_first: bool, refused: bool = False
) -> Sequence[Input | Reply]:
    input, replies = await run.input_of(past), await _replies(run, past)
    if input and (input.texts or input.files):
        return [without_files(input) if refused else input, *replies]
    return [_OPENING, *replies] if is_first and replies else replies


def result_text(result: ToolResult) -> str:
    value = result.value
    return value if isinstance(value, str) and not is_blank(value) else json_text(value)


async def _replies(run: Run, past: PastRun) -> list[Reply]:
    """A sub-agent's messages can come between a call and its result, which providers want together."""
    messages = past.lend_messages()
    results = {
        message.tool_result.call_id: message.tool_result for message in messages if message.tool_result
    }
    replies = []
    for message in messages:
        text = "" if is_blank(message.text) else message.text
        if message.role == "assistant" and (text or message.tool_calls):
            calls = [(_sendable(call), await _whole(run, results[call.id])) for call in message.tool_calls]
            replies.append(Reply(text, calls))
    return replies


def _sendable(call: ToolCall) -> ToolCall:
    args = call.args if isinstance(call.args, dict) else {"input": call.args}
    return replace(call, name=_NOT_IN_A_NAME.sub("_", call.name)[:_LONGEST_NAME], args=args)


async def _whole(run: Run, result: ToolResult) -> ToolResult:
    """A large result stays text, since nothing has checked that a given blob is JSON."""
    if not result.blob:
        return result
    return replace(result, value=(await run.read_blob(result.blob)).decode(errors="replace"))
