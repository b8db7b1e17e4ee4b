"""The scrubber writes into SQLite's file, so it must never take a cell for unused space."""

import sqlite3
from contextlib import closing

from runcontrol_server.ledger.backends.sqlite_scrub import _dirty_gap


def test_a_page_whose_header_is_damaged_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript(
            "PRAGMA page_size = 4096; CREATE TABLE t (x); INSERT INTO t VALUES (zeroblob(600));"
        )
    page = bytearray((tmp_path / "db").read_bytes()[4096:])
    page[100] = 1
    assert _dirty_gap(bytes(page)).stop == int.from_bytes(page[5:7])
    page[5] |= 2
    assert _dirty_gap(bytes(page)) is None
