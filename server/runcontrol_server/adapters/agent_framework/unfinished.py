"""The user's messages of a workflow's turns that were cut off, for the agents that they had yet to reach.

A new turn drops what was in flight. An agent that had got the message remembers it, and a later one would
get the steering message without the message that it amends.
"""

from collections.abc import Sequence

from agent_framework import Message

from runcontrol_server.adapters.agent_framework.history import Json, user_message
from runcontrol_server.adapters.agent_framework.progress import digest
from runcontrol_server.agent import Document, Input, clone


def with_new_turn(document: Document, memories: dict[str, Json], input: Input) -> list[Json]:
    """The document's "turns", since the last completed one: each one's text, and where it began."""
    has_completed = any(past.status == "completed" for past in document.since)
    lengths = {key: len(memory["messages"]) for key, memory in memories.items()}
    new = {"text": _first_text(user_message(input).to_dict()), "lengths": lengths}
    return [*([] if has_completed else document.value.get("turns", [])), new]


def missed_by(key: str, inputs: Sequence[Message], document: Document) -> list[Message]:
    """A message is passed on only if an agent has accepted it, and only to one that is given the user's own
    words in this turn. So none gets round a check, or round an executor that rewrites it.
    """
    turns, memories = document.value.get("turns", []), document.value["agents"]
    if len(turns) < 2:
        return []
    given = [message.to_dict() for message in inputs]
    if not _find(turns[-1], given):
        return []
    missed = []
    for turn in turns[:-1]:
        held = {
            name: _find(turn, memory["messages"][turn["lengths"].get(name, 0) :])
            for name, memory in memories.items()
        }
        if not (held.get(key) or _find(turn, given)) and (found := next(filter(None, held.values()), None)):
            missed.append(Message.from_dict(clone(found)))
    return missed


def _find(turn: Json, messages: list[Json]) -> Json | None:
    users = (message for message in messages if message["role"] == "user")
    return next((message for message in users if _first_text(message) == turn["text"]), None)


def _first_text(message: Json) -> str:
    """A message is known by this digest, since a note may have taken the place of one of its files."""
    return digest(next((each["text"] for each in message["contents"] if each["type"] == "text"), ""))
