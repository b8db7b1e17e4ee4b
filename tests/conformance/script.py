"""What every scripted model says. The latest user message is the script, so a model needs no state.

A script is a list of replies, and a reply is a list of actions:

    ["think", text]   ["say", text]   ["call", tool, args]   ["usage", input, output]   ["output", value]
    ["pause", seconds]   ["hang"]   ["fail"]

The model gives the first reply whose calls have no results yet. Past the last reply, and to any other
message, it says "ok".

`player.py` plays scripts to real clients.
"""

import asyncio
import json
import os
from itertools import chain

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


# Scripts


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


def report(prompt, tool_names):
    return {"entries": _renumbered(prompt), "tools": sorted(tool_names)}


def _turn_start(prompt):
    return max(index for index, entry in enumerate(prompt) if entry[0] == "user")


def next_actions(prompt):
    """The reply that the script in the prompt has come to."""
    turn = prompt[_turn_start(prompt) :]
    text = turn[0][1]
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
