"""A run of very many messages is read a little at a time."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from runcontrol import Client
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.ledger import conversation
from runcontrol_server.ledger.database import READS
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.search.documents import Document
from runcontrol_server.testing import Server
from tests.harness import ROOT

LENGTH = 2000
TEXTS = [f"{turn}.{number}" for turn in range(2) for number in range(LENGTH)]


@pytest.fixture(scope="module")
def long_runs():
    """A ledger whose session has two turns of `LENGTH` messages."""
    messages = [{"role": "user" if text.endswith(".0") else "assistant", "content": text} for text in TEXTS]
    with Server(f"{ROOT}/examples/plain.py:echo") as server, Client(server.address) as client:
        client.create_session("long", messages=messages)
        server.stop()
        yield server.db


@pytest.fixture
async def ledger(long_runs):
    ledger = await Ledger.open(long_runs)
    yield ledger
    await ledger.close()


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_listing_reads_each_message_only_a_few_times(ledger, long_runs, newest_first, monkeypatch):
    session, steps, texts = await ledger.session("", "long"), [], []

    async def fetch(sql, *parameters, long=False):
        # The check that no message is missing only counts the entries of an index.
        connection.set_progress_handler(None if sql == READS["lineage"] else lambda: steps.append(100), 100)
        return connection.execute(sql.replace("$", "?"), parameters).fetchall()

    request = api.ListMessagesRequest(newest_first=newest_first, page_size=70)
    with closing(sqlite3.connect(long_runs)) as connection, monkeypatch.context() as patch:
        patch.setattr(ledger.database, "fetch", fetch)
        while not texts or request.page_token:
            page = await conversation.messages(ledger, session, request)
            texts += [message.text for message in page.messages]
            request.page_token = page.next_page_token
    assert texts == (TEXTS[::-1] if newest_first else TEXTS)
    assert sum(steps) < 100 * len(TEXTS)


async def test_other_work_goes_on_while_short_messages_are_indexed(ledger):
    document = Document((await ledger.session("", "long")).address)
    rows = await ledger.database.fetch("SELECT * FROM messages LIMIT 100")
    other_work = asyncio.create_task(asyncio.sleep(0))
    for row in rows:
        await document.add(row)
    assert other_work.done()
