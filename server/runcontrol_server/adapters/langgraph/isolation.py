"""Gives each tool call of a node its own answers and subgraph checkpoints."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, RESUME
from langgraph.prebuilt import ToolRuntime

from runcontrol_server.adapters.langgraph.kept import Call


def isolate(
    call: Call, siblings: list[Call], input: Any, options: dict[str, Any], on_subgraph: Callable[[], object]
) -> None:
    """LangGraph hands a node's answers and subgraph checkpoints to its calls in the order that they ask.

    With parallel calls, or one that is not run again, a call would get another's. So each keeps its own.
    """
    shared = (options.get("config") or {}).get("configurable") or {}
    if not (pad := shared.get(CONFIG_KEY_SCRATCHPAD)):
        return
    numbers = iter(list(call.subgraphs))
    for _ in call.subgraphs:
        pad.subgraph_counter()

    def next_subgraph() -> int:
        number = next(numbers, None)
        if number is None:
            taken = {number for sibling in siblings for number in sibling.subgraphs}
            number = next(free for free in iter(pad.subgraph_counter, None) if free not in taken)
            call.subgraphs.append(number)
            on_subgraph()
        return number

    own = {
        CONFIG_KEY_SCRATCHPAD: replace(
            pad,
            resume=list(call.answers),
            get_null_resume=lambda consume=False: None,
            interrupt_counter=count().__next__,
            subgraph_counter=next_subgraph,
        ),
        CONFIG_KEY_SEND: lambda writes: shared[CONFIG_KEY_SEND](
            [write for write in writes if write[0] != RESUME]
        ),
    }
    options["config"] = {**options["config"], "configurable": shared | own}
    for name, value in input.items() if isinstance(input, dict) else ():
        if isinstance(value, ToolRuntime):
            input[name] = copy.copy(value)
            input[name].config = {**value.config, "configurable": value.config["configurable"] | own}
