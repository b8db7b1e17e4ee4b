"""PostgreSQL as people run it: with a standby, or behind PgBouncer."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.harness import Postgres, eventually, free_port, require


def configure(postgres, **settings):
    """Changes the settings of the whole server, and of its open connections."""
    url = f"{postgres.url()}?options=-cdefault_transaction_read_only%3Doff"
    for name, value in settings.items():
        postgres.sql(url, f"ALTER SYSTEM SET {name} = '{value}'")
    postgres.sql(url, "SELECT pg_reload_conf()")
    for name, value in settings.items():
        eventually(lambda name=name, value=value: postgres.sql(postgres.url(), f"SHOW {name}") == value)


class Standby(Postgres):
    def __init__(self, primary, port):
        self.bin, self.port, self._as_user = primary.bin, port, primary._as_user
        self.folder = Path(tempfile.mkdtemp(prefix="runcontrol-pg-"))
        shutil.chown(self.folder, primary.folder.stat().st_uid)
        self._run("pg_basebackup", "-d", primary.url(), "-D", "data", "-R", "-N", "-c", "fast")
        self.start()

    def promote(self):
        # pg_ctl would wait in steps of 0.1 s.
        self.sql(self.url(), "SELECT pg_promote(false)")
        eventually(lambda: self.sql(self.url(), "SELECT pg_is_in_recovery()") == "f")


class Pair:
    """A primary and its standby. It stands for whichever is the primary, and its ledgers' URLs name both."""

    def __init__(self):
        self.primary, self.standby = Postgres(), None
        self._ports = self.primary.port, free_port()

    def __getattr__(self, name):
        return getattr(self.primary, name)

    def new_database(self):
        hosts = ",".join(f"127.0.0.1:{port}" for port in self._ports)
        return self.primary.new_database().replace(f"127.0.0.1:{self.primary.port}", hosts)

    def add_standby(self, synchronous=True):
        """Returns when it has all that was committed before."""
        (port,) = set(self._ports) - {self.primary.port}
        self.standby = Standby(self.primary, port)
        if synchronous:
            configure(self.primary, synchronous_standby_names="*")
        written = self.sql(self.url(), "SELECT pg_current_wal_lsn()")
        ready = f"flush_lsn >= '{written}' AND sync_state = '{'sync' if synchronous else 'async'}'"
        eventually(lambda: self.sql(self.url(), f"SELECT 1 FROM pg_stat_replication WHERE {ready}"))

    @contextmanager
    def failing_over(self):
        """The primary crashes, and at the end of the block the standby is promoted."""
        self.primary.close()
        self.primary, self.standby = self.standby, None
        try:
            yield
        finally:
            self.primary.promote()

    def fail_over(self, seconds):
        with self.failing_over():
            time.sleep(seconds)

    def close(self):
        for server in filter(None, (self.standby, self.primary)):
            server.close()


@contextmanager
def pgbouncer(postgres, **settings):
    """Gives its address. Its settings are the stock ones, but for those that say where it is."""
    program, port = require("pgbouncer", "/usr/sbin"), free_port()
    with tempfile.TemporaryDirectory(prefix="runcontrol-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "users").write_text('"postgres" ""\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
        settings |= {"auth_type": "trust", "auth_file": "users"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += (f"{name} = {value}" for name, value in settings.items())
        Path(folder, "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        with subprocess.Popen([*postgres._as_user, program, "-q", "pgbouncer.ini"], cwd=folder) as process:
            try:
                eventually(lambda: _listens(port))
                yield f"127.0.0.1:{port}"
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
