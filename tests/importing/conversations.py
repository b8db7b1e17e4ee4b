"""Holds the sample conversations through whichever ADK release runs this file. See `stores.py`.

Its arguments are `sqlite` or `database` for ADK's session service, that service's address, and a folder for
artifacts. It imports nothing of RunControl.
"""

import asyncio
import json
import sys
from contextlib import suppress

from google.adk.artifacts import InMemoryArtifactService
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.genai import errors, types

from tests.importing.apps.shop.agent import IS_MODERN, root_agent


class Talk:
    def __init__(self, runner, user, id):
        self.runner, self.where = runner, {"user_id": user, "session_id": id}

    async def begin(self, **state):
        await self.runner.session_service.create_session(
            app_name=self.runner.app_name, state=state, **self.where
        )
        return self

    def stream(self, *parts):
        return self.runner.run_async(new_message=types.Content(role="user", parts=parts), **self.where)

    async def say(self, text, *parts):
        return [event async for event in self.stream(types.Part(text=text), *parts)]

    async def call(self, tool, **arguments):
        return await self.say(f"call {tool} {json.dumps(arguments)}")

    async def answer(self, events, name, response):
        *_, call = (call for event in events for call in event.get_function_calls() if call.name == name)
        part = types.Part(function_response=types.FunctionResponse(id=call.id, name=name, response=response))
        return [event async for event in self.stream(part)]

    async def rewind(self, events):
        await self.runner.rewind_async(rewind_before_invocation_id=events[0].invocation_id, **self.where)

    async def patch(self, **delta):
        """As `PATCH .../sessions/S` does."""
        service = self.runner.session_service
        event = Event(
            invocation_id=f"p-{Event.new_id()}", author="user", actions=EventActions(state_delta=delta)
        )
        await service.append_event(await service.get_session(app_name="shop", **self.where), event)


async def in_every_release(runner):
    await Talk(runner, "ann", "empty").begin(plan="free")

    plain = await Talk(runner, "ann", "plain").begin(**{"plan": "gold", "user:tier": "first"})
    await plain.say("hello from Köln")
    await plain.call("remember", key="cart", value="apples")
    await plain.call("remember", key="user:city", value="Rome")
    await plain.call("remember", key="app:sale", value="spring")
    # This session writes the shared keys last, and the other is the last to change.
    other = await Talk(runner, "ann", "a/b 100%").begin()
    await other.call("remember", key="user:city", value="Oslo")
    await other.call("remember", key="user:city", value="Paris")
    await plain.patch(cart="pears")
    await plain.say("look", types.Part.from_bytes(data=b"\x89PNG\r\n\x1a\n\xff\xfe", mime_type="image/png"))

    transferred = await Talk(runner, "bob", "plain").begin()
    await transferred.call("transfer_to_agent", agent_name="billing")
    await transferred.say("my bill")

    for id in "cut", "cut-earlier":
        cut = await Talk(runner, "bob", id).begin()
        stream = cut.stream(types.Part(text='call remember {"key": "cart", "value": "lost"}'))
        await anext(stream)
        with suppress(Exception):
            await stream.aclose()
    # 1.x sends the call without a result, which the provider refuses.
    with suppress(errors.ClientError):
        await cut.say("still there?")

    await (await Talk(runner, "bob", "ordering").begin()).call("order", item="desk")
    ordered = await Talk(runner, "bob", "ordered").begin()
    events = await ordered.call("order", item="lamp")
    await ordered.say("any news?")
    await ordered.answer(events, "order", {"status": "shipped"})


async def since_1_18(runner):
    from google.adk.apps.app import App, EventsCompactionConfig

    for id, confirmed in ("approved", True), ("denied", False):
        talk = await Talk(runner, "cy", id).begin()
        events = await talk.call("refund", amount=5)
        await talk.answer(events, "adk_request_confirmation", {"confirmed": confirmed})
    waiting = await Talk(runner, "cy", "waiting").begin()
    await waiting.say("hello")
    await waiting.call("refund", amount=7)
    ignored = await Talk(runner, "cy", "ignored").begin()
    await ignored.call("refund", amount=9)
    await ignored.say("never mind")

    rewound = await Talk(runner, "di", "rewound").begin(plan="gold")
    await rewound.call("remember", key="cart", value="apples")
    events = await rewound.call("remember", key="cart", value="volcanoes")
    await rewound.call("remember", key="user:city", value="Lima")
    await rewound.rewind(events)
    await rewound.say("after the rewind")
    await rewound.rewind(await rewound.say("more volcanoes"))

    files = await Talk(runner, "di", "files").begin()
    await files.call("save", name="notes.txt", text="first")
    await files.call("save", name="notes.txt", text="second")
    await files.call("save", name="user:profile.txt", text="Di")
    await files.rewind(await files.call("save", name="gone.txt", text="volcanoes"))
    upload = types.Part.from_bytes(data=b"a,b", mime_type="text/csv")
    await runner.artifact_service.save_artifact(
        app_name="shop", filename="up.csv", artifact=upload, **files.where
    )
    await files.say("I have uploaded it")

    config = EventsCompactionConfig(compaction_interval=2, overlap_size=0)
    app = App(name="shop", root_agent=root_agent, events_compaction_config=config)
    compacted = await Talk(Runner(app=app, session_service=runner.session_service), "di", "compacted").begin()
    for text in "volcanoes one", "volcanoes two", "three":
        # 1.18 cannot read its own summary back from a database.
        with suppress(AttributeError):
            await compacted.say(text)
        # Some releases compact in the background.
        await asyncio.gather(*(task for task in asyncio.all_tasks() if "compaction" in repr(task.get_coro())))


async def main(service, address, folder):
    artifacts = InMemoryArtifactService()
    if service == "sqlite":
        from google.adk.artifacts.file_artifact_service import FileArtifactService
        from google.adk.sessions.sqlite_session_service import SqliteSessionService

        sessions, artifacts = SqliteSessionService(address), FileArtifactService(folder)
    else:
        from google.adk.sessions import DatabaseSessionService

        sessions = DatabaseSessionService(address)
    runner = Runner(app_name="shop", agent=root_agent, session_service=sessions, artifact_service=artifacts)
    await in_every_release(runner)
    if IS_MODERN:
        await since_1_18(runner)
    if hasattr(sessions, "close"):
        await sessions.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
