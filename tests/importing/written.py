"""Stores of made-up events, which ADK's own service writes."""

import asyncio
import time
from itertools import count

from google.adk.events import Event
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

# ADK orders events by their time, and refuses one that is older than its session.
_seconds = count(int(time.time()) + 3600)


def event(invocation_id, author, *parts, **fields):
    parts = [types.Part(text=part) if isinstance(part, str) else part for part in parts]
    role = "user" if author == "user" or any(part.function_response for part in parts) else "model"
    content = types.Content(role=role, parts=parts) if parts else None
    return Event(
        invocation_id=invocation_id, author=author, content=content, timestamp=next(_seconds), **fields
    )


def call(id, name, **args):
    return types.Part(function_call=types.FunctionCall(id=id, name=name, args=args))


def response(id, name, **value):
    return types.Part(function_response=types.FunctionResponse(id=id, name=name, response=value))


def append(path, id, events, user="ann", **state):
    """Makes the session if there is none."""

    async def write():
        service, where = (
            SqliteSessionService(str(path)),
            {"app_name": "shop", "user_id": user, "session_id": id},
        )
        session = await service.get_session(**where) or await service.create_session(state=state, **where)
        await service.append_events(session, events)

    asyncio.run(write())
    return path
