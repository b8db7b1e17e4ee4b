"""How a server that is shutting down lets go of its runs and its callers."""

import asyncio
import time

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.driver import RunDriver
from runcontrol_server.control.replica import Replica
from runcontrol_server.control.streams.presence import Presences
from runcontrol_server.worker import wire


async def drain(replica: Replica, presences: Presences, seconds: float, hurry: asyncio.Event) -> None:
    """Hands runs over, and lets those finish that cannot move. Then ends every stream.

    After `seconds`, or at `hurry`, whatever is still running is stopped.
    """
    deadline = time.monotonic() + seconds
    replica.draining = True
    for line in replica.lines.values():
        line.wind_down()
    while True:
        impatient = presences.impatient
        moving = {
            driver
            for driver in replica.running
            if driver.can_move and (driver.session_key, driver.record.number) not in impatient
        }
        for driver in moving:
            driver.hand_over()
        # A caller here may be following a run on another replica, which its leaving would stop.
        is_busy = replica.running or replica.chores or replica.lines
        is_done = not (is_busy or (replica.ledger.database.shared and impatient))
        if is_done or time.monotonic() >= deadline or hurry.is_set():
            break
        await asyncio.sleep(0.02)
    deadline = time.monotonic() + wire.SHIELD + wire.CLEAN_UP + 1
    stopped: set[RunDriver] = set()
    for line in replica.lines.values():
        line.close_for_shutdown()
    while (replica.running or replica.lines) and time.monotonic() < deadline:
        # A run that superseded one of these begins as that ends.
        for driver in replica.running - stopped:
            stopped.add(driver)
            if driver in moving:
                driver.cut_off()
            else:
                driver.stop(pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN))
        await asyncio.sleep(0.01)
    await replica.ledger.writer.idle()
    presences.closed = True
    replica.endings.close()
    for subscription in replica.feed.of(None):
        subscription.fail(0, Refused("SHUTTING_DOWN", "The server is shutting down"))
