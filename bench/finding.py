"""Search and the operator's lists among many sessions, and what indexing adds to a turn.

`python -m bench.finding SESSIONS` runs it with another number of sessions.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from uuid import UUID

import grpc
import uvloop

from bench.measure import milliseconds, own_cpu_ms, print_table
from bench.servers import PLAIN, default_server
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol.v1.run_control_pb2_grpc import RunControlStub
from runcontrol_server.ledger import backfill, rows
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.search.indexer import Indexer
from runcontrol_server.stored.v1 import stored_pb2 as stored
from tests.auth.support import token_of, write_callers
from tests.harness import Postgres

_random = random.Random(1)
# Their frequencies follow Zipf's law, as those of a language do.
_WORDS = ["the", "order", "there", "refund"]
_WORDS += ["".join(_random.choices("abcdefghilmnoprstu", k=_random.randint(4, 9))) for _ in range(50_000)]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))
_CALLERS = {
    "big": {"tenant": "big"},
    "small": {"tenant": "small"},
    "ada": {"tenant": "big", "user_id": "ada"},
}


def _text(words):
    return " ".join(_random.choices(_WORDS, cum_weights=_WEIGHTS, k=words))


def _turn(question):
    reply = stored.FinishedItem(message=pb.Message(role=pb.ROLE_ASSISTANT, text=_text(130)))
    return stored.FinishedRun(
        run=pb.Run(run_id=f"{_random.getrandbits(40):x}"), input=pb.Input(text=question), items=[reply]
    )


async def _add_session(ledger, number, count):
    tenant, user = (
        "small" if number % 1000 == 1 else "big",
        "ada" if number % 1000 == 2 else f"u{number % 5000}",
    )
    session_id = f"shop/{user}/{UUID(int=_random.getrandbits(128))}"
    address = rows.Address(rows.new_key(), tenant, session_id, "shop", user)
    async with backfill.creating(ledger, address) as new:
        turn = _turn(f"{_text(20)} ORD-{number} {'bygone' if number < count // 2 else ''}")
        if number % 100 == 0:
            turn.run.interrupts.add(reason="confirmation")
            turn.contexts.append(b"")
        await new.add(turn)
    return address


async def _index_all(indexer):
    """Gives the processor time that it took, in milliseconds."""
    began = time.process_time()
    for tenant in "big", "small":
        while not await indexer.catch_up(tenant, ""):
            pass
    return (time.process_time() - began) * 1000


async def _fill(db, count):
    """Gives the last session, and the costs of indexing."""
    ledger = await Ledger.open(db)
    indexer, spent, addresses = Indexer(ledger), 0.0, []
    for start in range(0, count, 100):
        addresses = await asyncio.gather(
            *(_add_session(ledger, number, count) for number in range(start, start + 100))
        )
        spent += await _index_all(indexer)
    costs = {"Indexing a new session of 150 words, among 100: CPU": spent / count}
    address, times = addresses[-1], []
    for _ in range(100):
        session = await backfill.appending(ledger, await ledger.session(address.tenant, address.session_id))
        await session.add(_turn(_text(20)))
        await session.commit()
        times.append(await _index_all(indexer))
    costs["Indexing a session's 2nd to 11th turn, alone: CPU"] = statistics.median(times[:10])
    costs["Indexing its 92nd to 101st turn, alone: CPU"] = statistics.median(times[-10:])
    await ledger.close()
    return address, costs


async def _measure(db, count, folder):
    last, figures = await _fill(db, count)
    callers = write_callers(Path(folder, "callers.toml"), **_CALLERS)
    searches = {
        "A word of every session": ("big", "the "),
        "The beginning of such words": ("big", "the"),
        "A word of one session in 50": ("big", _WORDS[600]),
        "A rare word": ("big", _WORDS[-1]),
        "A word of every old session, and no new one": ("big", "bygone"),
        "Three common words that are seldom together": ("big", " ".join(_WORDS[200:203])),
        "An order number and a common word": ("big", "ORD-77 the"),
        "A word that was never said": ("big", "zzzzzz"),
        "The beginning of every id": ("big", "shop/"),
        "The last part of an id": ("big", last.session_id.rpartition("/")[2]),
        "A common word, for a small tenant": ("small", "the"),
        "A common word, for one user": ("ada", "the"),
        "The beginning of every id, for one user": ("ada", "shop/"),
    }
    calls = {
        name: (caller, "SearchSessions", api.SearchSessionsRequest(query=query))
        for name, (caller, query) in searches.items()
    }
    calls |= {
        "ListInbox": ("big", "ListInbox", api.ListInboxRequest()),
        "ListRuns that have ended": ("big", "ListRuns", api.ListRunsRequest(ended=True, with_sessions=True)),
        "The same, of an agent with none": (
            "big",
            "ListRuns",
            api.ListRunsRequest(ended=True, agent="other"),
        ),
        "The same, of one user": ("ada", "ListRuns", api.ListRunsRequest(ended=True)),
        "ListRuns that wait": ("big", "ListRuns", api.ListRunsRequest(waiting=True)),
        "CancelRuns, as a dry run": ("big", "CancelRuns", api.CancelRunsRequest(agent="shop", dry_run=True)),
    }
    with default_server(PLAIN, "--auth-file", callers, db=db) as server:
        async with grpc.aio.insecure_channel(server.address) as channel:
            for name, (caller, rpc, request) in calls.items():
                call, headers = (
                    getattr(RunControlStub(channel), rpc),
                    [("authorization", f"Bearer {token_of(caller)}")],
                )
                times = [await milliseconds(call(request, metadata=headers)) for _ in range(30)]
                figures[name] = statistics.median(times)
            began = own_cpu_ms(server.process.pid)
            await asyncio.sleep(2)
            figures["An idle second: CPU"] = (own_cpu_ms(server.process.pid) - began) / 2
    return figures


async def finding(count=100_000):
    with tempfile.TemporaryDirectory() as folder, closing(Postgres()) as postgres:
        on_sqlite = await _measure(f"{folder}/ledger.db", count, folder)
        on_postgres = await _measure(postgres.new_database(), count, folder)
    table = [[name, on_sqlite[name], on_postgres[name]] for name in on_sqlite]
    print_table(f"Milliseconds among {count:,} sessions", ["", "SQLite", "PostgreSQL"], table)


if __name__ == "__main__":
    uvloop.run(finding(int(sys.argv[1])))
