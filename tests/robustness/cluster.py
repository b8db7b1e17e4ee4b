"""Real servers on one ledger, and the faults that can befall them."""

import math
import resource
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
from grpc_health.v1 import health_pb2

from runcontrol_server.testing import Server
from tests.harness import Api, eventually, health
from tests.robustness.postgres import configure

_LISTENERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'runcontrol lease'"
)

# Every commit and every renewal of a lease updates one of these tables.
_REFUSE_WRITES = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE 'could not extend file: No space left on device' USING ERRCODE = '{code}'; END $$;
CREATE TRIGGER refuse BEFORE UPDATE ON replicas EXECUTE FUNCTION refuse();
CREATE TRIGGER refuse BEFORE UPDATE ON commits EXECUTE FUNCTION refuse();
"""


class Replica:
    def __init__(self, *arguments, **options):
        self.server = Server(*arguments, **options)
        self.api = Api(self.server.address)
        # Each process that it has been, from when and until when. A long trial sees ids come round again.
        self.lives = [[self.server.process.pid, time.monotonic(), math.inf]]

    def kill(self, how=signal.SIGKILL):
        self.api = None
        self.server.stop(how)
        self.lives[-1][2] = time.monotonic()

    def start(self):
        # Its old port was free meanwhile, and may be another program's now.
        self.server.address = "127.0.0.1:0"
        self.server.start()
        self.lives.append([self.server.process.pid, time.monotonic(), math.inf])
        self.api = Api(self.server.address)

    def freeze(self):
        """Its workers go on, until its lease is about to pass."""
        self.server.process.send_signal(signal.SIGSTOP)

    def wake(self):
        self.server.process.send_signal(signal.SIGCONT)

    @contextmanager
    def full_disk(self):
        """The kernel refuses the server's writes to its SQLite file."""
        process = psutil.Process(self.server.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        # A template that starts meanwhile keeps the limit, so nothing should make the server start one.
        process.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            yield
        finally:
            process.rlimit(resource.RLIMIT_FSIZE, limits)

    @contextmanager
    def locked(self):
        """Another program writes to its SQLite file."""
        with closing(sqlite3.connect(self.server.db, timeout=30, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def children(self):
        try:
            return psutil.Process(self.server.process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def kill_worker(self, pid):
        """Tells whether the process was one of its own."""
        for child in self.children():
            if child.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    return True
        return False


def serving(api):
    return health(api) == health_pb2.HealthCheckResponse.SERVING


def cannot_act(pid):
    """Whether the process is paused or gone."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


@contextmanager
def replicas(count, *arguments, **options):
    """They all start at the same moment."""
    with ThreadPoolExecutor(count) as pool:
        starts = [pool.submit(Replica, *arguments, **options) for _ in range(count)]
    try:
        yield [start.result() for start in starts]
    finally:
        for start in starts:
            if not start.exception():
                start.result().server.close()


class Database:
    """A new ledger on a scratch PostgreSQL."""

    def __init__(self, postgres):
        self.postgres = postgres
        self.url = postgres.new_database()
        self.name = self.url.rpartition("/")[2]

    def sql(self, statement):
        return self.postgres.sql(self.postgres.url(self.name), statement)

    def leases(self):
        return set(self.sql("SELECT id FROM replicas").split())

    def owner(self, session_id):
        return self.sql(f"SELECT owner FROM sessions WHERE session_id = '{session_id}'")

    def crash_and_restart(self):
        self.postgres.stop("immediate")
        self.postgres.start()

    @contextmanager
    def full_disk(self, code="disk_full"):
        """A trigger raises the error that the server would, since a test cannot fill a real disk."""
        self._alter(_REFUSE_WRITES.format(code=code))
        try:
            yield
        finally:
            self._alter("DROP FUNCTION refuse CASCADE")

    def _alter(self, statements):
        """Taking both locks at once, or neither, keeps it out of a deadlock with the replicas."""

        def attempt():
            with suppress(subprocess.CalledProcessError):
                return self.sql(f"SET lock_timeout = 100; LOCK replicas, commits; {statements}")

        eventually(attempt)

    def io_error(self):
        return self.full_disk("io_error")

    @contextmanager
    def locked(self, statement="LOCK commits IN EXCLUSIVE MODE"):
        """Another client holds a lock that commits need."""
        command = [self.postgres.bin / "psql", self.postgres.url(self.name), "-XAtq"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            print(f"BEGIN; {statement}; SELECT 'locked';", file=client.stdin, flush=True)
            assert "locked\n" in client.stdout
            yield

    @contextmanager
    def read_only(self):
        """As a provider makes a database whose disk is nearly full."""
        configure(self.postgres, default_transaction_read_only="on")
        try:
            yield
        finally:
            configure(self.postgres, default_transaction_read_only="off")

    def listeners(self):
        return int(self.sql(f"SELECT count(*) {_LISTENERS}"))

    def cut_connections(self):
        """All but the leases'."""
        self.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'runcontrol'"
        )

    def cut_listeners(self):
        """Gives their number."""
        return int(self.sql(f"SELECT count(pg_terminate_backend(pid)) {_LISTENERS}"))
