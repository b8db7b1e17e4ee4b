"""The conversations that a worker keeps, so that a turn reads from the ledger only what is new to it."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import msgspec

from runcontrol_server.agent import PastRun, RunStopped
from runcontrol_server.agent.host import Host
from runcontrol_server.contract import limits
from runcontrol_server.contract.storage import Past, PastPage, ReadPast, Rest
from runcontrol_server.worker import wire

# What a run takes in memory beyond its stored bytes.
_RUN_OVERHEAD = 600
_decoder = msgspec.msgpack.Decoder(PastPage)


async def read(host: Host, head: int, low: int, high: int) -> list[PastRun]:
    """The runs that lead to run `head`, at depths `low` to `high`. An active one comes as it stands."""
    runs: list[Past] = []
    # The parts so far of the latest run's records. Those that a crash has cut off never get their last.
    unfinished: dict[int, list[bytes]] = {}
    rest: Rest | None = None
    while rest or low + len(runs) <= high:
        answer = await host.ask(partial(ReadPast, head=head, low=low + len(runs), high=high, rest=rest))
        if answer is None:
            raise RunStopped
        page = _decoder.decode(answer)
        for piece in page.pieces:
            if piece.record:
                runs.append(Past(piece.record, [], []))
                unfinished = {}
            runs[-1].messages += piece.messages
            for series, last, data in piece.records:
                unfinished.setdefault(series, []).append(data)
                if last:
                    runs[-1].records.append(b"".join(unfinished.pop(series)))
        rest = page.rest
    return [PastRun(past) for past in runs]


@dataclass
class _Conversation:
    runs: list[PastRun] = field(default_factory=list)
    size: int = 0

    def reaches(self, number: int, depth: int) -> bool:
        return depth == 0 or (depth <= len(self.runs) and self.runs[depth - 1].number == number)


class Pasts:
    """An ended run and its ancestors never change, so an entry is right whenever its number matches."""

    def __init__(self, isolated: bool) -> None:
        # There can be thousands of isolated workers. Whatever its size, the latest session stays.
        self._most_bytes = (2 if isolated else 128) * limits.MIB
        self._sessions: OrderedDict[int, _Conversation] = OrderedDict()
        self._size = 0

    async def load(self, host: Host, session: int, head: int, depth: int) -> list[PastRun]:
        """The `depth` runs that end with run `head`."""
        known = self._sessions.get(session) or _Conversation()
        missing: list[PastRun] = []
        while not known.reaches(head, depth):
            count = min(max(depth - len(known.runs), len(missing), 1), depth, 256)
            for past in reversed(await read(host, head, depth - count + 1, depth)):
                missing.append(past)
                head, depth = missing[-1].previous, depth - 1
        return self._extend(session, known, depth, missing[::-1])

    def add(self, session: int, run: PastRun) -> None:
        known = self._sessions.get(session) or _Conversation()
        if known.reaches(run.previous, run.index):
            self._extend(session, known, run.index, [run])

    def forget(self, session: int) -> None:
        if cached := self._sessions.pop(session, None):
            self._size -= cached.size

    def _extend(self, session: int, known: _Conversation, depth: int, runs: list[PastRun]) -> list[PastRun]:
        self.forget(session)
        known.size += _size(runs) - _size(known.runs[depth:])
        if depth < len(known.runs):
            # A copy, since code that an earlier run left behind may still read the old list.
            known.runs = known.runs[:depth]
        known.runs += runs
        self._sessions[session] = known
        self._size += known.size
        while len(self._sessions) > wire.REMEMBERED_SESSIONS or (
            self._size > self._most_bytes and len(self._sessions) > 1
        ):
            self._size -= self._sessions.popitem(last=False)[1].size
        return known.runs


def _size(runs: list[PastRun]) -> int:
    return sum(run.size + _RUN_OVERHEAD for run in runs)
