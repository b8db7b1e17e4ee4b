"""Gives a handoff's input filter its three parts as they would be, had the turn never been resumed.

A resumed runner takes the whole history for its input, so it would put this turn's items in `input_history`.
"""

from typing import Any

from agents import (
    Agent,
    HandoffInputData,
    MessageOutputItem,
    ReasoningItem,
    RunItem,
    ToolCallItem,
    ToolCallOutputItem,
)
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.items import Item

_OUTPUT: TypeAdapter[Any] = TypeAdapter(ResponseOutputItem)


def as_undisturbed(data: HandoffInputData, given: int, agent: Agent[Any]) -> HandoffInputData:
    """The first `given` items are those that the turn began with, or that the last filter left as input."""
    if isinstance(data.input_history, str) or len(data.input_history) <= given:
        return data
    history: tuple[Any, ...] = data.input_history
    if not all(map(_is_generated, history[given:])):
        return data
    made = tuple(_run_item(item, agent) for item in history[given:])
    # If the handoff was in the replay, the text and reasoning of its reply come last.
    split = len(made)
    while split and not (data.pre_handoff_items or items.is_output(history[given + split - 1])):
        split -= 1
    return data.clone(
        input_history=history[:given],
        pre_handoff_items=(*made[:split], *data.pre_handoff_items),
        new_items=(*made[split:], *data.new_items),
    )


def _is_generated(item: Item) -> bool:
    return "role" not in item or (item["role"] == "assistant" and "id" in item)


def _run_item(item: Any, agent: Agent[Any]) -> RunItem:
    if items.is_output(item):
        return ToolCallOutputItem(agent, item, item.get("output"))
    if item["type"] == "message":
        return MessageOutputItem(agent, _OUTPUT.validate_python(item))
    if item["type"] == "reasoning":
        return ReasoningItem(agent, _OUTPUT.validate_python(item))
    return ToolCallItem(agent, _OUTPUT.validate_python(item) if items.is_call(item) else item)
