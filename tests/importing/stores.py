"""Session stores that real ADK releases have written, kept as dumps so that no test installs a release.

To write a release's dumps again, install it in an environment of its own, with asyncpg, greenlet and
psycopg2-binary, and run:

    python -m tests.importing.stores 1.40.0 path/to/that/bin/python
"""

import gzip
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.harness import ROOT, Postgres
from tests.importing.model import reply
from tests.providers import StandIn

HERE = Path(__file__).parent
# For each dump: ADK's service, and the scheme that the release needs for it. Until 1.21, `database` has the
# schema with pickles, and these releases lack some of its columns.
STORES = {
    "1.4.2-database": ("database", "sqlite"),
    "1.18.0-database": ("database", "sqlite"),
    "1.18.0-postgres": ("database", "postgresql+psycopg2"),
    "1.40.0-sqlite": ("sqlite", ""),
    "1.40.0-database": ("database", "sqlite+aiosqlite"),
    "1.40.0-postgres": ("database", "postgresql+asyncpg"),
    "2.17.1-sqlite": ("sqlite", ""),
}


def restore(name, folder, postgres=None):
    """Gives the store's URI. Its files are where `adk api_server FOLDER` would keep them."""
    dump = json.loads(gzip.decompress((HERE / "dumps" / f"{name}.json.gz").read_bytes()))
    home = folder / "shop" / ".adk"
    home.mkdir(parents=True)
    for path, text in dump["artifacts"].items():
        (home / "artifacts" / path).parent.mkdir(parents=True, exist_ok=True)
        (home / "artifacts" / path).write_text(text)
    if name.endswith("postgres"):
        url = postgres.new_database()
        command = [postgres.bin / "psql", url, "-Xq", "-v", "ON_ERROR_STOP=1"]
        subprocess.run(command, input=dump["sql"], text=True, check=True, capture_output=True)
        return url
    with closing(sqlite3.connect(home / "session.db")) as connection:
        connection.executescript(dump["sql"])
    return f"sqlite:///{home / 'session.db'}"


def _write(name, python, folder, env):
    service, scheme = STORES[name]

    def converse(address):
        command = [python, "-m", "tests.importing.conversations", service, address, folder / "artifacts"]
        subprocess.run(command, env=env, cwd=ROOT, check=True)

    if name.endswith("postgres"):
        with closing(Postgres()) as postgres:
            converse(postgres.url().replace("postgresql", scheme))
            command = [postgres.bin / "pg_dump", postgres.url(), "--no-owner", "--no-privileges"]
            lines = subprocess.check_output(command, text=True).splitlines()
        # Each version of pg_dump has settings that others do not know.
        sql = "\n".join(line for line in lines if not line.startswith(("SET ", "\\restrict", "\\unrestrict")))
    else:
        path = folder / "session.db"
        converse(f"{scheme}:///{path}" if scheme else path)
        with closing(sqlite3.connect(path)) as connection:
            sql = "\n".join(connection.iterdump())
    artifacts = {
        str(path.relative_to(folder / "artifacts")): path.read_text().replace(str(folder), "/store")
        for path in sorted(folder.glob("artifacts/**/*"))
        if path.is_file()
    }
    data = json.dumps({"sql": sql, "artifacts": artifacts}).encode()
    (HERE / "dumps" / f"{name}.json.gz").write_bytes(gzip.compress(data, mtime=0))


def main(release, python):
    with StandIn() as stand_in, stand_in.script(reply, refusals_expected=True):
        for name in STORES:
            if name.startswith(f"{release}-"):
                with tempfile.TemporaryDirectory() as folder:
                    _write(name, python, Path(folder), {**os.environ, **stand_in.env(), "TZ": "UTC"})


if __name__ == "__main__":
    main(*sys.argv[1:])
