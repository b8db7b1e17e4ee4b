"""What `runcontrol ledger import-adk` takes for 100,000 events, and for a tenth as many."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.measure import print_table

# ADK's session service, the sessions, and the turns of four events in each.
SHAPES = [
    ("Sqlite", 100, 25),
    ("Sqlite", 1000, 25),
    ("Sqlite", 1, 25_000),
    ("Database", 1000, 25),
    ("Database", 12_500, 2),
]
_TEXT = "A sentence of about the length that people write, and that models answer with. " * 3


def _turn(number):
    from google.adk.events import Event

    def event(author, role, part, **fields):
        content = {"role": role, "parts": [part]}
        return Event(invocation_id=f"e-{Event.new_id()}", author=author, content=content, **fields)

    call, usage = {"id": f"adk-{number}", "name": "look_up"}, {"prompt_token_count": 900}
    changes = {"state_delta": {"turn": number, "user:seen": number}}
    events = [
        event("user", "user", {"text": _TEXT}),
        event("shop", "model", {"function_call": {**call, "args": {"item": number}}}, usage_metadata=usage),
        event("shop", "user", {"function_response": {**call, "response": {"found": _TEXT}}}, actions=changes),
        event("shop", "model", {"text": _TEXT * 2}, usage_metadata=usage),
    ]
    for each in events:
        each.invocation_id = events[0].invocation_id
    return events


async def write_store(path, kind, sessions, turns):
    from google.adk.sessions import DatabaseSessionService
    from google.adk.sessions.schemas.v1 import StorageEvent
    from google.adk.sessions.sqlite_session_service import SqliteSessionService

    is_database = kind == "Database"
    service = (
        DatabaseSessionService(f"sqlite+aiosqlite:///{path}") if is_database else SqliteSessionService(path)
    )
    for number in range(sessions):
        state = {"turn": turns - 1, "user:seen": turns - 1}
        session = await service.create_session(app_name="shop", user_id=f"user{number % 100}", state=state)
        for first in range(0, turns, 250):
            events = [event for turn in range(first, min(first + 250, turns)) for event in _turn(turn)]
            if is_database:
                # Its `append_event` would take ten minutes.
                async with service.database_session_factory.begin() as database:
                    database.add_all(StorageEvent.from_event(session, event) for event in events)
            else:
                await service.append_events(session, events)
                session.events.clear()
    await service.close()


def measure(source, ledger):
    """Seconds on the clock and of CPU, and the peak of its memory in MiB, with the start of the process."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "runcontrol", "ledger", "import-adk", source, "--db", ledger]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


async def importing():
    rows = []
    for kind, sessions, turns in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            source, ledger = Path(folder, "adk.db"), Path(folder, "ledger.db")
            # A child's peak begins at its parent's size, so this process never imports ADK.
            subprocess.run(
                [sys.executable, "-m", __name__, source, kind, str(sessions), str(turns)], check=True
            )
            first, again = measure(source, ledger), measure(source, ledger)
        rows.append((kind, f"{sessions * turns * 4:,}", f"{sessions:,}", *first, again[0]))
    header = "Service", "Events", "Sessions", "Seconds", "CPU, s", "Peak memory, MiB", "With nothing new, s"
    print_table("Importing from ADK", header, rows)


if __name__ == "__main__":
    asyncio.run(write_store(*sys.argv[1:3], *map(int, sys.argv[3:])))
