"""Gives its memory service the calls that its message names, after a colon."""

import json

from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.adk.memory.memory_entry import MemoryEntry
from google.genai import types


def said(text):
    return types.Content(role="model", parts=[types.Part(text=text)])


class Keeper(BaseAgent):
    async def _run_async_impl(self, context):
        service, owner = context.memory_service, {"app_name": context.app_name, "user_id": context.user_id}
        verb, _, text = context.user_content.parts[0].text.partition(": ")
        if verb == "keep":
            await service.add_session_to_memory(context.session)
        elif verb == "note":
            await service.add_memory(**owner, memories=[MemoryEntry(content=said(text))])
        elif verb in ("find", "forget"):
            found = (await service.search_memory(**owner, query=text)).memories
            for memory in found if verb == "forget" else ():
                await service.delete_memory(**owner, memory_id=memory.id)
            texts = [memory.content.parts[0].text for memory in found]
            yield Event(
                author=self.name, invocation_id=context.invocation_id, content=said(json.dumps(texts))
            )


root_agent = Keeper(name="keeper")
