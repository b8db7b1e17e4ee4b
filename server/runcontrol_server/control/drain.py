"""How a server that is shutting down lets go of its runs and its callers."""

import asyncio
import time

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.replica import Replica
from runcontrol_server.control.streams.presence import Presences
from runcontrol_server.worker import wire


async def drain(replica: Replica, presences: Presences, seconds: float, hurry: asyncio.Event) -> None:
    """Lets runs finish for `seconds`, or until `hurry`, and stops the rest. Then ends every stream."""
    deadline = time.monotonic() + seconds
    replica.draining = True
    # A caller here may be following a run on another replica, which its leaving would stop.
    while replica.running or (replica.ledger.database.shared and presences.connected):
        if time.monotonic() >= deadline or hurry.is_set():
            break
        await asyncio.sleep(0.02)
    for driver in list(replica.running):
        driver.stop(pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN))
    deadline = time.monotonic() + wire.SHIELD + wire.CLEAN_UP + 1
    while replica.running and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    await replica.ledger.writer.idle()
    presences.closed = True
    for subscription in replica.feed.of(None):
        subscription.fail(0, Refused("SHUTTING_DOWN", "The server is shutting down"))
