"""Finds each command its session's owner, here or on another replica."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused, no_session
from runcontrol_server.control.commands import append, start, stop, title
from runcontrol_server.control.live.call import open_call
from runcontrol_server.control.locks import SessionLock
from runcontrol_server.control.owner import Owner
from runcontrol_server.control.replica import Replica, SessionName, ledger_failed
from runcontrol_server.control.replicas.forwarding import Forwarder
from runcontrol_server.ledger import rows
from runcontrol_server.ledger.database import BACKUP, Conflict, Damaged, LedgerFailed
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import admission, live, stopping
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored

_COMMANDS = {
    "cancel": stop.cancel,
    "rewind": stop.rewind,
    "release_queue": stop.release_queue,
    "abandon": stop.abandon,
    "recover": stop.recover,
    "set_title": title.set_title,
}
_MOST_ATTEMPTS = 100


class _TryAgain(Exception):
    """The command is to be carried out anew."""


def _name(command: stored.Command) -> SessionName:
    return command.tenant, command.session_id


async def _wait_outside(lock: SessionLock, quiet: asyncio.Event) -> NoReturn:
    """What the command waits for needs the lock that it holds."""
    lock.release()
    await quiet.wait()
    await lock.acquire()
    raise _TryAgain


class Router:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.forwarder = Forwarder(replica.ledger, self.execute)
        # The sessions in memory.
        self.owners: dict[SessionName, Owner] = {}
        self._ledger = replica.ledger
        self._locks: dict[SessionName, SessionLock] = {}

    async def execute(self, command: stored.Command, lease: str = "") -> stored.Reply:
        """Call it in a task that is never cancelled: a command that has begun must be completed.

        A forwarded command names the `lease` that it was sent to. If that is lost, it is sent elsewhere.
        """
        name = _name(command)
        lock = self._locks.get(name) or self._locks.setdefault(name, SessionLock(partial(self._forget, name)))
        lock.add_user()
        try:
            for _ in range(_MOST_ATTEMPTS):
                with suppress(Conflict, _TryAgain):
                    try:
                        return await self._attempt(lock, command, lease)
                    except Damaged:
                        if not command.HasField("delete"):
                            raise
                    return await self._erase_damaged(lock, command)
            raise LedgerFailed("other replicas keep changing the session")
        except LedgerFailed as error:
            raise ledger_failed(error) from None
        finally:
            lock.remove_user()

    def _forget(self, name: SessionName) -> None:
        del self._locks[name]
        self.owners.pop(name, None)

    async def _attempt(self, lock: SessionLock, command: stored.Command, lease: str) -> stored.Reply:
        async with lock:
            owner, elsewhere = await self._load(lock, command)
            if lease not in ("", self._ledger.database.replica):
                raise LedgerFailed("this replica has lost its lease")
            if not elsewhere:
                with owner.guarded():
                    outcome = await self._carry_out(owner, command)
        if elsewhere:
            return await self._forward(owner, elsewhere, command)
        await owner.journal.durable()
        if isinstance(outcome, asyncio.Future):
            answer = await outcome
            if answer is None:
                raise owner.journal.failure or _TryAgain
            if command.HasField("delete"):
                # The active run has stopped, so the next attempt can erase the session.
                raise _TryAgain
            outcome = answer
        if not command.HasField("start"):
            # What a rewound run had left running is gone before the caller hears of the rewind.
            await self.replica.holdings.retirement.ended(owner.address.key)
        return outcome if isinstance(outcome, stored.Reply) else stored.Reply(answer=outcome)

    async def _carry_out(self, owner: Owner, command: stored.Command) -> stored.Reply | stop.Answer:
        kind = command.WhichOneof("kind") or ""
        outcome: stored.Reply | stop.Answer
        if kind == "start":
            outcome = open_call(owner, command) if command.line_id else await start.start(owner, command)
            self.owners[_name(command)] = owner
        elif kind == "append":
            outcome = await append.append(owner, command)
        elif kind != "delete":
            outcome = await _COMMANDS[kind](owner, command)
        elif pending := stopping.stop_for_deletion(owner.session, command):
            outcome = owner.answers.expect(pending)
        else:
            await owner.advance()
            return await self._erase(owner, command)
        await owner.advance()
        return outcome

    async def _erase(self, owner: Owner, command: stored.Command) -> stored.Reply:
        await owner.journal.durable()
        return await self._delete(owner.address, owner.session.public.last_sequence)

    async def _erase_damaged(self, lock: SessionLock, command: stored.Command) -> stored.Reply:
        """For a session that cannot be loaded. A replica that still has it in memory must stop its run."""
        async with lock:
            address, replica = await self._ledger.locate(*_name(command), command.user_id)
            if (owner := self.owners.get(_name(command))) and owner.has_work:
                raise _TryAgain
            if not (elsewhere := await self._if_another(replica)):
                return await self._delete(address, None)
        if reply := await self.forwarder.forward(elsewhere, command):
            return reply
        raise _TryAgain

    async def _delete(self, address: Address, last_sequence: int | None) -> stored.Reply:
        await self._ledger.writer.write(rows.deletion_of(address, last_sequence))
        self.owners.pop((address.tenant, address.session_id), None)
        self.replica.feed.nudge(address.topic)
        await self.replica.holdings.forget(address.key)
        if self.replica.workspaces:
            await self.replica.workspaces.remove(address)
        return stored.Reply()

    async def _if_another(self, replica: str | None) -> str:
        """The replica, if it is not this one and has its lease."""
        is_other = replica and replica != self._ledger.database.replica
        return replica if replica and is_other and await self._ledger.read("replica_exists", replica) else ""

    async def _load(self, lock: SessionLock, command: stored.Command) -> tuple[Owner, str]:
        """The session, and the other replica that owns it if one does."""
        owner, elsewhere = self.owners.get(_name(command)), ""
        if owner and owner.line and command.user_id in ("", owner.address.user_id):
            if command.HasField("delete"):
                why = pb.Stop(cause=pb.STOP_CAUSE_REQUESTED, reason="The session is being deleted")
                owner.line.close(why, Refused("SESSION_NOT_FOUND", "The session was deleted"))
            if owner.line.closing:
                await _wait_outside(lock, owner.line.over)
        if owner:
            if not owner.journal.failure:
                await owner.journal.settled()
            elif not owner.quiet.is_set():
                await _wait_outside(lock, owner.quiet)
            if owner.journal.failure or (self._ledger.database.shared and not owner.has_work):
                del self.owners[_name(command)]
                owner = None
        if owner is None:
            owner, elsewhere = await self._read(lock, command)
        if command.user_id not in ("", owner.address.user_id):
            raise no_session(command.session_id)
        if owner.is_at_chores and not command.HasField("recover"):
            # The rewind or the run's end that the chores belong to comes before any later change.
            await _wait_outside(lock, owner.quiet)
        return owner, elsewhere

    async def _read(self, lock: SessionLock, command: stored.Command) -> tuple[Owner, str]:
        ledger, request = self._ledger, command.start
        found = await ledger.session(command.tenant, command.session_id, command.user_id)
        if found is None:
            if not command.HasField("start"):
                raise no_session(command.session_id)
            self.replica.check_new_name(command.session_id, command.user_id)
            agent = self.replica.agent(request.agent)
            address = Address(rows.new_key(), command.tenant, command.session_id, agent, request.user_id)
            session = Session.new(address.session_id, agent, address.user_id, time.time_ns)
            return Owner(self.replica, lock, address, session, new=True), ""
        key, summary = found.address.key, found.summary
        wanted: list[int | str] = [summary.head, *summary.session.queued_run_ids]
        records = [record for which in wanted if which and (record := await ledger.run(key, which))]
        # These reads are separate, so another replica can have changed the session between them.
        if len(records) < len(wanted) - (not summary.head):
            raise _TryAgain
        session = Session(summary, records, time.time_ns)
        if any(session.is_behind(record) or record.run.rewound for record in records):
            raise _TryAgain
        owner = Owner(self.replica, lock, found.address, session, new=False)
        if other := await self._if_another(found.owner):
            return owner, other
        self.owners[_name(command)] = owner
        if found.owner is not None:
            with owner.guarded():
                await owner.recover(from_backup=found.owner == BACKUP)
        return owner, ""

    async def _forward(self, owner: Owner, replica: str, command: stored.Command) -> stored.Reply:
        if command.line_id or command.start.input.resume:
            # Media and secrets stay on the caller's replica, so neither request can reach a call elsewhere.
            live.refuse_if_open(owner.session)
        if command.line_id:
            raise admission.busy(owner.session.run_under_way)
        if command.start.input.resume:
            # A resume may hold a secret, so it never passes through the database. With a run active it
            # can only be a retry or a refusal, and neither changes anything.
            if owner.session.run_under_way:
                return await start.start(owner, command)
            if owner.session.summary.pending:
                raise Refused("SESSION_BUSY", "The session is being rewound")
        elif reply := await self.forwarder.forward(replica, command):
            return reply
        elif command.HasField("cancel") and not command.cancel.run_id:
            command.cancel.run_id = owner.session.run_under_way
        await asyncio.sleep(0.01)
        raise _TryAgain
