"""What `runcontrol ledger import-adk` takes for 100,000 events, and for a tenth as many."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.measure import print_table

# Sessions, and turns of four events in each.
SHAPES = [(100, 25), (1000, 25), (12_500, 2), (1, 25_000)]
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


async def write_store(path, sessions, turns):
    from google.adk.sessions.sqlite_session_service import SqliteSessionService

    service = SqliteSessionService(str(path))
    for number in range(sessions):
        session = await service.create_session(app_name="shop", user_id=f"user{number % 100}")
        for first in range(0, turns, 250):
            numbers = range(first, min(first + 250, turns))
            await service.append_events(session, [event for turn in numbers for event in _turn(turn)])
            session.events.clear()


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
    for sessions, turns in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            source, ledger = Path(folder, "adk.db"), Path(folder, "ledger.db")
            # A child's peak begins at its parent's size, so this process never imports ADK.
            subprocess.run([sys.executable, "-m", __name__, source, str(sessions), str(turns)], check=True)
            first, again = measure(source, ledger), measure(source, ledger)
        rows.append((f"{sessions * turns * 4:,}", f"{sessions:,}", *first, again[0]))
    header = "Events", "Sessions", "Seconds", "CPU, s", "Peak memory, MiB", "With nothing new, s"
    print_table("Importing from ADK", header, rows)


if __name__ == "__main__":
    asyncio.run(write_store(sys.argv[1], *map(int, sys.argv[2:])))
