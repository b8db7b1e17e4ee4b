"""Real servers on one ledger, and the faults that can befall them."""

import math
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from runcontrol_server.testing import Server
from tests.harness import Api

_LISTENERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'runcontrol lease'"
)


class Replica:
    def __init__(self, *arguments, **options):
        self.server = Server(*arguments, **options)
        self.api = Api(self.server.address)
        # Each process that it has been, from when and until when. A long trial sees ids come round again.
        self.lives = [[self.server.process.pid, time.monotonic(), math.inf]]

    def kill(self):
        self.api = None
        self.server.stop(signal.SIGKILL)
        self.lives[-1][2] = time.monotonic()

    def start(self):
        # Its old port was free meanwhile, and may be another program's now.
        self.server.address = "127.0.0.1:0"
        self.server.start()
        self.lives.append([self.server.process.pid, time.monotonic(), math.inf])
        self.api = Api(self.server.address)

    def freeze(self):
        """Its workers go on, until its lease runs out."""
        self.server.process.send_signal(signal.SIGSTOP)

    def wake(self):
        self.server.process.send_signal(signal.SIGCONT)

    def children(self):
        return psutil.Process(self.server.process.pid).children(recursive=True)

    def kill_worker(self, pid):
        """Tells whether the process was one of its own."""
        for child in self.children():
            if child.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    return True
        return False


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

    def sql(self, statement):
        return self.postgres.sql(self.url, statement)

    def leases(self):
        return set(self.sql("SELECT id FROM replicas").split())

    def crash_and_restart(self):
        self.postgres.stop("immediate")
        self.postgres.start()

    def listeners(self):
        return int(self.sql(f"SELECT count(*) {_LISTENERS}"))

    def cut_listeners(self):
        """Gives their number."""
        return int(self.sql(f"SELECT count(pg_terminate_backend(pid)) {_LISTENERS}"))
