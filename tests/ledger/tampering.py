"""Changes a ledger's rows behind the server's back."""

import sqlite3
from contextlib import closing

from runcontrol_server.ledger import tables

# For each table, the index of the first column that its checksum covers.
_FIRST_COVERED = {"sessions": 3, "runs": 9, "writes": 4, "batches": 0, "blob_links": 0}


def forge(file, *statements):
    """Runs the statements on a SQLite ledger, and then gives its rows the checksums that fit them."""
    with closing(sqlite3.connect(file)) as connection, connection:
        for statement in statements:
            connection.execute(statement)
        connection.execute("UPDATE runs SET place_checksum = place + created")
        connection.execute("UPDATE writes SET scope_alias = abs(scope_alias) * (2 * live - 1)")
        for table, first in _FIRST_COVERED.items():
            rows = connection.execute(f"SELECT *, rowid FROM {table}")
            at = [column[0] for column in rows.description].index("checksum")
            for *row, rowid in rows.fetchall():
                checksum = tables.checksum(row[first:at], *row[at + 1 : at + 2])
                connection.execute(f"UPDATE {table} SET checksum = ? WHERE rowid = ?", [checksum, rowid])


def flipped(value, bit):
    """The value with one bit changed. Text stays ASCII, which PostgreSQL needs in order to be given it."""
    if isinstance(value, int):
        return value ^ 1 << bit % 31
    data = bytearray(value.encode() if isinstance(value, str) else value)
    data[bit // 8 % len(data)] ^= 1 << bit % (5 if isinstance(value, str) else 8)
    return data.decode() if isinstance(value, str) else bytes(data)


def flip(replica, table, column, where):
    """Flips a bit of that column in the one row that `where` selects, on either back end."""
    on_postgres = replica.server.db.startswith("postgresql:")
    if column in ("data", "summary", "record", "effects") or (
        table == "writes" and column in ("key", "value")
    ):
        text = f"encode({column}, 'hex')" if on_postgres else f"hex({column})"
        data = bytes.fromhex(replica.sql(f"SELECT {text} FROM {table} WHERE {where}"))
        if on_postgres:
            new = f"set_bit({column}, 9, 1 - get_bit({column}, 9))"
        else:
            new = f"x'{flipped(data, 9).hex()}'"
    else:
        value = replica.sql(f"SELECT {column} FROM {table} WHERE {where}")
        is_text = column in ("scope", "session_id", "tenant", "run_id", "blob_id", "name")
        new = f"'{flipped(value, 8)}'" if is_text else flipped(int(value), 0 if column == "live" else 20)
    replica.sql(f"UPDATE {table} SET {column} = {new} WHERE {where}")
