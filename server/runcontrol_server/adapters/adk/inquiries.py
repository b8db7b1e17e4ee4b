"""Answers what ADK's REST API asks about an app, outside any session."""

from typing import Any

import msgspec
from google.adk.events import Event, EventActions
from google.adk.events._internal_metadata import mark_restored
from google.adk.utils.agent_info import get_agents_dict
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from runcontrol_server.adapters.adk.import_turns import turns_of
from runcontrol_server.adapters.adk.open_calls import HIDDEN, INPUT
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.common.adk_rest import Inquiry, Refusal


async def answer(served: Served, language: str, question: bytes) -> list[bytes]:
    inquiry, root = msgspec.json.decode(question, type=Inquiry), served.root
    if inquiry.about == "events":
        return _runs_of(inquiry.events)
    info = {"rootAgentName": root.name, "description": root.description}
    if inquiry.about == "agents":
        # ADK says "python" here even of an app in YAML.
        more = {"language": "python", "isComputerUse": False, "agents": await get_agents_dict(root)}
        return [to_json(info | more, exclude_none=True, by_alias=True)]
    kinds = {kind.__name__ for tool in getattr(root, "tools", ()) for kind in type(tool).__mro__}
    return [
        to_json(info | {"language": language, "isComputerUse": "ComputerUseToolset" in kinds, "agents": None})
    ]


def _runs_of(given: list[dict[str, Any]]) -> list[bytes]:
    try:
        events = TypeAdapter(list[Event]).validate_python(given, from_attributes=True)
    except ValidationError as error:
        problems = [
            {"type": each["type"], "loc": ["body", "events", *each["loc"]], "msg": each["msg"]}
            for each in error.errors()[:100]
        ]
        return _refusal(422, problems)
    for index, event in enumerate(events):
        if claim := _adks_own_part(event):
            return _refusal(400, f"Session initialization event {index} cannot include {claim}.")
    try:
        turns = turns_of(mark_restored(event) for event in events if not event.partial)
    except (ValueError, OverflowError) as error:
        return _refusal(400, f"The events cannot be stored. Is each timestamp in seconds? {error}")
    return [b"", *(turn.run.SerializeToString() for turn in turns)]


def _adks_own_part(event: Event) -> str:
    """What only ADK may put in an event. With it a caller could, for one, confirm a call never made."""
    if event.long_running_tool_ids:
        return "long-running tool IDs"
    if event.actions != EventActions():
        return "event actions"
    names = {call.name for call in event.get_function_calls()}
    names |= {response.name for response in event.get_function_responses()}
    return "ADK protocol function calls" if names & {*HIDDEN, INPUT} else ""


def _refusal(status: int, detail: Any) -> list[bytes]:
    return [msgspec.json.encode(Refusal(status, detail))]
