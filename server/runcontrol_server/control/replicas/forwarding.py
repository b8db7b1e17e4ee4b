"""Commands between replicas. They go through the database, with a notice to speed them up."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn
from uuid import uuid4

from runcontrol_server.contract.errors import Refused
from runcontrol_server.ledger.database import LedgerFailed, Row
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.control")

_POLL_SECONDS = 0.5
# A reply can be lost while both replicas live. Commands carry ids, so sending one again is safe.
_RESEND_SECONDS = 60


class Forwarder:
    """The `mail` table holds each command or reply until its recipient has read it."""

    def __init__(
        self, ledger: Ledger, execute: Callable[[stored.Command, str], Coroutine[Any, Any, stored.Reply]]
    ) -> None:
        self.arrived = asyncio.Event()
        self._ledger = ledger
        self._execute = execute
        self._expected: dict[str, asyncio.Future[bytes]] = {}
        # What was read last. It comes again if its deletion failed.
        self._last_read: set[str] = set()

    async def forward(self, replica: str, command: stored.Command) -> stored.Reply | None:
        """None means that the command should be routed again."""
        for request in command.cancel, command.rewind:
            if request.session_id and not request.request_id:
                request.request_id = uuid4().hex
        id, sender, give_up = uuid4().hex, self._ledger.database.replica, time.monotonic() + _RESEND_SECONDS
        answer = self._expected[id] = asyncio.get_running_loop().create_future()
        try:
            await self._post(id, replica, sender, command.SerializeToString())
            while not (await asyncio.wait([answer], timeout=_POLL_SECONDS))[0]:
                alive = sender == self._ledger.database.replica and await self._ledger.read(
                    "replica_exists", replica
                )
                if not alive or time.monotonic() > give_up:
                    return None
        finally:
            del self._expected[id]
        reply = stored.Reply.FromString(answer.result())
        if reply.error_reason == "SHUTTING_DOWN":
            return None
        if reply.error_reason:
            raise Refused(reply.error_reason, reply.error_message, **reply.error_metadata)
        return reply

    async def collect(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.arrived.wait(), _POLL_SECONDS)
            self.arrived.clear()
            with suppress(LedgerFailed):
                await self._read_all()

    async def _read_all(self) -> None:
        replica = self._ledger.database.replica
        rows = await self._ledger.read("mail", replica)
        for id, sender, data in rows:
            if sender and id not in self._last_read:
                spawn(self._serve(id, sender, replica, stored.Command.FromString(data)))
            elif not sender and (answer := self._expected.get(id)) and not answer.done():
                answer.set_result(data)
        self._last_read = {row[0] for row in rows}
        if read := list[Row]((replica, id) for id in self._last_read):
            await self._ledger.writer.write(Transaction({"delete_mail": read}))

    async def _serve(self, id: str, sender: str, recipient: str, command: stored.Command) -> None:
        try:
            reply = await self._execute(command, recipient)
        except Refused as error:
            reply = stored.Reply(
                error_reason=error.reason, error_message=error.message, error_metadata=error.metadata
            )
        except Exception:
            log.exception("A command from another replica failed")
            reply = stored.Reply(
                error_reason="INTERNAL", error_message="The session's replica failed. Its log has the cause"
            )
        if recipient == self._ledger.database.replica:
            with suppress(LedgerFailed):
                await self._post(id, sender, "", reply.SerializeToString())

    async def _post(self, id: str, recipient: str, sender: str, data: bytes) -> None:
        rows: dict[str, list[Row]] = {"insert_mail": [(id, recipient, sender, data)]}
        await self._ledger.writer.write(Transaction(rows, len(data), [recipient]))
