"""The operations that a framework's own API needs, and that no RPC offers."""

import asyncio
from collections.abc import AsyncGenerator

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import Start
from runcontrol_server.contract.storage import PART, ReadPast
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.catalog import Catalog
from runcontrol_server.control.routing import Router
from runcontrol_server.ledger import history, rows
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import fields, status
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placed import PlacedRun
from runcontrol_server.system.tasks import spawn

_INQUIRY_SECONDS = 60


class NativeOperations(Catalog):
    _router: Router

    async def session_summary(self, session_id: str, caller: Caller) -> pb.Session:
        """The session without its state, which costs one read."""
        return (await self._find(caller, session_id)).summary.session

    async def run_record(self, session_id: str, run_id: str, caller: Caller) -> stored.RunRecord:
        return await self._run(await self._find(caller, session_id), run_id)

    async def read_records(
        self, session_id: str, caller: Caller, run_id: str = ""
    ) -> AsyncGenerator[stored.RunRecord | bytes, None]:
        """Each run of the conversation, or only the given one, followed by its adapter's records."""
        found = await self._find(caller, session_id)
        key = found.address.key
        last = await self._ledger.run(key, run_id or found.summary.head)
        if last is None or not last.depth:
            return
        question = ReadPast(0, last.number, last.depth if run_id else 1, last.depth)
        unfinished: dict[int, list[bytes]] = {}
        while question.rest or question.low <= question.high:
            page = await history.past(self._ledger, key, question)
            question.rest = page.rest
            for piece in page.pieces:
                if piece.record:
                    question.low += 1
                    unfinished = {}
                    yield stored.RunRecord.FromString(piece.record)
                for series, is_last, data in piece.records:
                    unfinished.setdefault(series, []).append(data)
                    if is_last:
                        yield b"".join(unfinished.pop(series))
                # Neither SQLite's short reads nor the parsing of the records would let other calls in.
                await asyncio.sleep(0)

    async def artifact_names(self, session: pb.Session, caller: Caller) -> list[str]:
        return sorted((await self._ledger.values(await self._address(session, caller)))[1])

    async def artifact_versions(
        self, session: pb.Session, name: str, caller: Caller
    ) -> list[stored.Artifact]:
        """Oldest first."""
        versions = await self._ledger.versions(await self._address(session, caller), name)
        return [stored.Artifact.FromString(data) for data in versions]

    async def read_artifact(
        self, session: pb.Session, artifact: stored.Artifact, caller: Caller
    ) -> AsyncGenerator[bytes, None]:
        # A part is held as it is stored, and again as it is sent.
        await caller.call.response.hold(2 * min(artifact.blob.size, PART))
        async for part in self._ledger.blob(await self._address(session, caller), artifact.blob.blob_id):
            yield part

    async def _address(self, session: pb.Session, caller: Caller) -> Address:
        """A session without an id has only the values that its user's sessions share."""
        if session.session_id:
            return (await self._find(caller, session.session_id)).address
        return Address(rows.new_key(), caller.tenant, "", session.agent, caller.user(session.user_id))

    async def append_run(self, session_id: str, given: stored.FinishedRun, caller: Caller) -> None:
        """Stores changes to state and artifacts that need no agent. Only the latter can join a run."""
        command = caller.command(session_id)
        for item in given.items:
            fields.state("state", item.state.set_json)
            caller.must_own("state", item.state.set_json)
            if item.HasField("artifact"):
                fields.artifact(item.artifact.file, item.artifact.metadata_json)
        command.append.CopyFrom(given)
        await asyncio.shield(spawn(self._router.execute(command)))

    async def inquire(self, agent: str, question: bytes, caller: Caller) -> list[bytes]:
        """Has a worker put a question to the agent's adapter."""
        self._replica.check_room(caller.tenant)
        named = stored.RunRecord(run=pb.Run(agent=self._replica.agent(agent)))
        start = Start.of_chore(rows.new_key(), caller.tenant, "")
        start.record, start.inquiry = named.SerializeToString(), question
        # A worker that has been claimed must be given back, even if the caller leaves.
        return await asyncio.shield(spawn(self._inquire(start)))

    async def _inquire(self, start: Start) -> list[bytes]:
        pool, loop = self._replica.pool, asyncio.get_running_loop()
        claim = pool.claim(start.tenant, start.session_key)
        timer = loop.call_later(_INQUIRY_SECONDS, pool.withdraw, claim)
        worker = await pool.place(claim)
        timer.cancel()
        if worker is None:
            raise Refused("SERVER_FULL", f"No worker was free within {_INQUIRY_SECONDS} s")
        start.ticket = claim.ticket
        placed = PlacedRun(worker, start, 0, lambda reports: None)
        timer = loop.call_later(_INQUIRY_SECONDS, placed.stop, 0, "timeout")
        done = await placed.wait()
        timer.cancel()
        placed.release()
        await self._replica.holdings.forget(start.session_key)
        outcome = pb.Run.FromString(done.outcome)
        if outcome.status != status.COMPLETED:
            late = f"The agent did not answer within {_INQUIRY_SECONDS} s"
            raise Refused("INTERNAL", outcome.failure.message or late)
        return done.contexts
