"""The scripted agent, with steps for all that a rewind reaches: memory, files and bookings."""

import json
from pathlib import Path

from tests.agents.scripted import Steps


def cancel_booking(path):
    Path(path).unlink()


class ReachingSteps(Steps):
    async def keep(self, key, value):
        await self.run.memory.put((self.run.session_id,), key, {"value": value})
        Path(key).write_text(json.dumps(value))

    async def drop(self, key):
        await self.run.memory.delete((self.run.session_id,), key)
        Path(key).unlink(missing_ok=True)

    async def book(self, path):
        self.run.on_rewind(cancel_booking, path=path)
        Path(path).touch()

    async def look_around(self):
        items = await self.run.memory.search((self.run.session_id,))
        self.run.emit("memory", {item.key: item.value["value"] for item in items})
        self.run.emit("files", {file.name: json.loads(file.read_text()) for file in Path().iterdir()})


async def agent(run):
    await ReachingSteps(run).play(*json.loads(run.input.text))
