"""Checks that a session's share of the ledger grows in step with its turns."""

import os
import sqlite3
from contextlib import closing

from tests.harness import new_id

# CONFORMANCE_TURNS=1000 compares 1,000 turns with 100.
TURNS = int(os.environ.get("CONFORMANCE_TURNS", 40))


def stored_bytes(server, session):
    columns = {"batches": "data", "messages": "data", "records": "data", "writes": "value"}
    with closing(sqlite3.connect(f"file:{server.db}?mode=ro", uri=True)) as db:
        (key,) = db.execute("SELECT key FROM sessions WHERE session_id = ?", [session]).fetchone()
        return sum(
            db.execute(f"SELECT total(length({column})) FROM {table} WHERE session = ?", [key]).fetchone()[0]
            for table, column in columns.items()
        )


def check_linear_growth(talk, server):
    sizes = {}
    for turn in range(1, TURNS + 1):
        talk.run("words " + " ".join(new_id() for _ in range(40)))
        if turn in (TURNS // 10, TURNS):
            sizes[turn] = stored_bytes(server, talk.session)
    print(sizes)
    assert 0 < sizes[TURNS] <= 12 * sizes[TURNS // 10]
