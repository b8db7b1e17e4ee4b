"""The full-text index of a SQLite ledger as it grows, is copied, is damaged and has sessions erased."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.ledger import backfill, rows
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.search import shards
from runcontrol_server.ledger.search.indexer import Indexer
from runcontrol_server.ledger.search.query import Search
from runcontrol_server.stored.v1 import stored_pb2 as stored
from tests.ledger.commands import fails, succeeds

chance = random.Random(2)
SECRETS = {f"s{number}": "".join(chance.choices("abcdefghijklmnop", k=24)) for number in range(120)}


def using(db, work):
    async def use():
        ledger = await Ledger.open(str(db))
        try:
            return await work(ledger)
        finally:
            await ledger.close()

    return asyncio.run(use())


async def search(ledger, query):
    request = api.SearchSessionsRequest(query=query, page_size=100)
    return await Search(ledger, Indexer(ledger), "", request).page()


def found(db, query):
    return [match.session.session_id for match in using(db, lambda ledger: search(ledger, query)).matches]


def sql(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(statement).fetchall()


def traces(db):
    """The sessions whose secret is in the files. FTS5 leaves out what a term shares with the one before."""
    data = b"".join(path.read_bytes() for path in db.parent.glob(f"{db.name}*"))
    return {name for name, secret in SECRETS.items() if secret[4:].encode() in data}


async def add(ledger, name, text):
    async with backfill.creating(ledger, rows.Address(rows.new_key(), "", name, "agent", "")) as new:
        await new.add(stored.FinishedRun(run=pb.Run(run_id="first"), input=pb.Input(text=text)))


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SIZE", 500)

    async def fill(ledger):
        for number, (name, secret) in enumerate(SECRETS.items()):
            await add(ledger, name, f"common {secret}")
            # The first shards fill up one by one, and the last overgrows and is split.
            if number % 10 == 0 and number < 60:
                await search(ledger, "common")
        await search(ledger, "common")

    using(tmp_path / "ledger.db", fill)
    assert len(sql(tmp_path / "ledger.db", "SELECT * FROM search_shards")) > 5
    return tmp_path / "ledger.db"


def test_matches_come_in_order_from_all_shards_and_from_a_copy(db, new_ledger):
    succeeds("copy", copy := new_ledger(), "--db", db)
    for ledger in db, copy:
        assert found(ledger, "common") == list(SECRETS)[:-101:-1]
        assert found(ledger, SECRETS["s3"]) == ["s3"]
        succeeds("verify", "--db", ledger)


def test_erased_words_leave_the_files(db):
    doomed = {*list(SECRETS)[10:40], *list(SECRETS)[::7]}

    async def erase(ledger):
        for name in doomed:
            await ledger.writer.write(rows.deletion_of((await ledger.session("", name)).address, None))
        while not await ledger.eraser.erase_all():
            await asyncio.sleep(0.01)

    using(db, erase)
    assert traces(db) == SECRETS.keys() - doomed == set(found(db, "common"))
    succeeds("verify", "--db", db)
    succeeds("prune", "--older-than", "0s", "--db", db)
    assert not traces(db) and len(sql(db, "SELECT * FROM search_shards")) == 1


def test_verify_finds_an_index_that_has_lost_words(db):
    sql(db, "INSERT INTO search_words_0 (search_words_0) VALUES ('delete-all')")
    assert "the full-text index lacks words" in fails("verify", "--db", db)
    sql(db, "DELETE FROM search_documents WHERE name = CAST('s50' AS BLOB)")
    assert "'s50': the words that it is found by" in fails("verify", "--db", db)


def test_a_search_in_a_backlog_says_so_and_finds_no_rewound_text(db):
    async def work(ledger):
        session = await backfill.appending(ledger, await ledger.session("", "s5"))
        await session.move_head(0)
        await session.commit()
        await asyncio.gather(*(add(ledger, f"new{number}", "later") for number in range(300)))
        return await search(ledger, SECRETS["s5"])

    response = using(db, work)
    assert response.incomplete and not response.matches
