"""A memory service of the operator's own, with a file for each memory."""

from pathlib import Path

from google.adk.cli.service_registry import get_service_registry
from google.adk.memory import BaseMemoryService


class FileMemory(BaseMemoryService):
    def __init__(self, uri, **_):
        self.folder = Path(uri.removeprefix("files://"))

    async def add_session_to_memory(self, session):
        for event in session.events:
            (self.folder / event.id).write_text(event.content.parts[0].text)

    async def delete_memory(self, *, app_name, user_id, memory_id=None):
        (self.folder / memory_id).unlink(missing_ok=True)

    async def search_memory(self, **_):
        raise NotImplementedError


get_service_registry().register_memory_service("files", FileMemory)
