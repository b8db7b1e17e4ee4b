"""The earlier messages of a CreateSession request: who may give them, and their way into the ledger."""

import asyncio
from collections.abc import Sequence

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.replica import Replica
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.backfill import Backfill
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.rules.history import History

# Other calls get the loop after so many bytes of messages, each of which counts as at least a kibibyte.
_SLICE = 64 * limits.KIB


async def read(replica: Replica, caller: Caller, agent: str, messages: Sequence[pb.Message]) -> History:
    history, size = History(), 0
    if messages:
        _check_allowed(replica, caller, agent)
    for more in history.read(messages):
        if (size := size + more + limits.KIB) > _SLICE:
            size = 0
            await asyncio.sleep(0)
    await _find_borrowed(replica.ledger, caller, history)
    return history


def _check_allowed(replica: Replica, caller: Caller, agent: str) -> None:
    if not replica.pool.agents[agent].takes_history:
        raise invalid("messages", f"cannot be given to the agent {agent!r}, which takes no history")
    check_trusted(replica, caller)


def is_trusted(replica: Replica, tied_user_id: str) -> bool:
    """No guardrail sees a history, and an agent believes the replies and tool results in it."""
    return not tied_user_id or replica.policy.user_history


def check_trusted(replica: Replica, caller: Caller) -> None:
    if not is_trusted(replica, caller.user_id):
        raise Refused(
            "PERMISSION_DENIED",
            "A caller that is tied to a user cannot give earlier messages, "
            "unless the server has --user-history",
            field="messages",
        )


async def _find_borrowed(ledger: Ledger, caller: Caller, history: History) -> None:
    """A caller may name the blobs that it could read."""
    for borrowed in history.borrowed:
        blob = borrowed.blob
        rows = await ledger.read("readable_blob", blob.blob_id, caller.tenant, caller.user_id)
        if not rows:
            problem = f"{borrowed.field} is {blob.blob_id!r}, which no session has. Give the file's data"
            raise Refused("BLOB_NOT_FOUND", problem, field=borrowed.field)
        _, _, _, _, blob.size, _, _ = tables.BLOB_LINKS.check(rows[0])
        # SQLite's short reads never yield.
        await asyncio.sleep(0)


async def store(ledger: Ledger, caller: Caller, history: History, new: Backfill) -> None:
    for run in history.finished():
        await new.add(run)
    if history.borrowed:
        # If the blobs are still there once their new links are stored, any later erasure will see those.
        await new.store_piece()
        await _find_borrowed(ledger, caller, history)
