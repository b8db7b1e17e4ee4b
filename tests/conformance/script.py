"""What every scripted model says. The latest user message is the script, so a model needs no state.

A script is a list of replies, and a reply is a list of actions:

    ["think", text]   ["say", text]   ["call", tool, args]   ["usage", input, output]   ["output", value]
    ["pause", seconds]   ["hang"]   ["fail"]   ["listen", port]

The model gives the first reply whose calls have no results yet. Past the last reply, and to any other
message, it says "ok".

`player.py` plays scripts to real clients. `play` and its pieces are for a model inside the agent's process,
which alone knows "listen", and reports each prompt as a Custom event unless "quiet" precedes the script.
"""

import asyncio
import json
import os
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple
from uuid import uuid4

from runcontrol_server.agent import current_run

# The entries of a prompt


def user(text):
    return ["user", text]


def file(media_type, data):
    return ["file", media_type, data.hex()]


def assistant(text):
    return ["assistant", text]


def call(id, name, args):
    return ["call", id, name, args]


def result(id, value):
    """`value` is whatever the framework shows the model, as JSON or as text."""
    return ["result", id, value]


# The pieces of a reply


class Think(NamedTuple):
    text: str


class Say(NamedTuple):
    text: str


class Call(NamedTuple):
    id: str
    name: str
    args: dict


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int


class Output(NamedTuple):
    """The structured output, to be given in the way that the framework asks its model to."""

    value: Any


_PIECES = {"think": Think, "say": Say, "usage": Usage, "output": Output}


def script(*replies):
    return json.dumps(replies)


def with_action(replies, action):
    """Yields the script with the action at each place in turn, and the text that comes before it."""
    for number, reply in enumerate(replies):
        for place in range(len(reply) + 1):
            before = chain(*replies[:number], reply[:place])
            # The rest stays, so that the reply still counts as the one with those calls.
            changed = [*reply[:place], action, *reply[place:]]
            yield script(*replies[:number], changed), "".join(step[1] for step in before if step[0] == "say")


async def hang():
    current_run().emit("hanging", os.getpid())
    await asyncio.Event().wait()


async def play(prompt, tool_names=()):
    """Yields the pieces of the next reply of a model inside the agent's process."""
    if not prompt[_turn_start(prompt)][1].startswith("quiet"):
        current_run().emit("prompt", report(prompt, tool_names))
    for name, *arguments in next_actions(prompt):
        if name in _PIECES:
            yield _PIECES[name](*arguments)
        elif name == "call":
            yield Call(f"call_{uuid4().hex[:16]}", *arguments)
        elif name == "pause":
            await asyncio.sleep(*arguments)
        elif name == "hang":
            await hang()
        elif name == "fail":
            raise RuntimeError("the model broke")
        else:
            assert name == "listen", name
            reader, writer = await asyncio.open_connection("127.0.0.1", *arguments)
            with closing(writer):
                async for line in reader:
                    yield Say(line.decode())


def report(prompt, tool_names):
    return {"entries": _renumbered(prompt), "tools": sorted(tool_names)}


def _turn_start(prompt):
    return max(index for index, entry in enumerate(prompt) if entry[0] == "user")


def next_actions(prompt):
    """The reply that the script in the prompt has come to."""
    turn = prompt[_turn_start(prompt) :]
    text = turn[0][1].removeprefix("quiet")
    results = sum(entry[0] == "result" for entry in turn)
    for reply in json.loads(text) if text.startswith("[") else []:
        calls = sum(action[0] == "call" for action in reply)
        if calls == 0 or results < calls:
            return reply
        results -= calls
    return [["say", "ok"]]


def _renumbered(prompt):
    """Call ids become 0, 1, 2..., so that two sessions' prompts can be compared."""
    numbers = {}
    return [
        [kind, numbers.setdefault(rest[0], len(numbers)), *rest[1:]]
        if kind in ("call", "result")
        else [kind, *rest]
        for kind, *rest in prompt
    ]
