"""What a trial can do to its servers and their ledger. Each method returns when its fault is over."""

import signal
import subprocess
import time
from contextlib import suppress

from tests.harness import eventually
from tests.robustness.clients import DEADLINE
from tests.robustness.history import read_marks


class Faults:
    """One fault of a server, one of a worker and one of the database may be under way together."""

    def __init__(self, chance, replicas, database, relays, marks):
        self._chance = chance
        self._replicas = replicas
        self._database = database
        self._relays = relays
        self._marks = marks

    def _busy_worker(self):
        """Waits for a run to begin, so that a fault has something to hit. Gives its replica and process."""
        while True:
            start = self._marks.stat().st_size
            began = eventually(
                lambda at=start: [mark for mark in read_marks(self._marks, at) if mark.what == "began"],
                DEADLINE,
            )
            for replica in self._replicas:
                if began[-1].pid in [child.pid for child in replica.children()]:
                    return replica, began[-1].pid

    def _last(self, longest):
        time.sleep(self._chance.uniform(0.1, longest))

    def _leases(self):
        while True:
            with suppress(subprocess.CalledProcessError, FileNotFoundError):
                return self._database.leases()
            time.sleep(0.1)

    def _await_expulsion(self):
        """Of the replica that cannot renew. Killed ones may have left leases too, which pass first."""
        leases = self._leases()
        eventually(lambda: time.sleep(0.2) or len(leases & self._leases()) < len(self._replicas), DEADLINE)
        self._last(1.5)

    # Of a worker

    def kill_worker(self):
        while True:
            replica, pid = self._busy_worker()
            time.sleep(self._chance.uniform(0, 0.1))
            if replica.kill_worker(pid):
                return

    # Of a server

    def kill_server(self, how=signal.SIGKILL):
        replica, _ = self._busy_worker()
        replica.kill(how)

        def start():
            try:
                replica.start()
            except RuntimeError as error:
                # A server does not start while its database is away, and its supervisor tries again.
                if not (self._database and "cannot be opened as a ledger" in str(error).splitlines()[-1]):
                    raise
            return replica.api

        eventually(start, DEADLINE)

    def restart_server(self):
        self.kill_server(signal.SIGTERM)

    def pause_server(self):
        """For less than its lease."""
        replica, _ = self._busy_worker()
        replica.freeze()
        self._last(1)
        replica.wake()

    def freeze_server(self):
        replica, _ = self._busy_worker()
        replica.freeze()
        self._await_expulsion()
        replica.wake()

    def cut_off_server(self):
        """The last replica's packets to the database go nowhere."""
        eventually(lambda: self._busy_worker()[0] is self._replicas[-1], DEADLINE)
        for relay in self._relays:
            relay.deaf = True
            relay.silence()
        self._await_expulsion()
        for relay in self._relays:
            relay.deaf = False
            relay.cut()

    # Of the ledger

    def fill_disk(self):
        replica, _ = self._busy_worker()
        with (self._database or replica).full_disk():
            self._last(1)

    def lock_ledger(self):
        replica, _ = self._busy_worker()
        with (self._database or replica).locked():
            self._last(1)

    def make_read_only(self):
        self._busy_worker()
        with self._database.read_only():
            self._last(1)

    def fail_over(self):
        """To a synchronous standby."""
        self._database.postgres.add_standby()
        self._busy_worker()
        self._database.postgres.fail_over(self._chance.uniform(0, 3))

    def restart_database(self):
        self._busy_worker()
        self._database.crash_and_restart()

    def cut_listeners(self):
        eventually(self._database.cut_listeners)

    def cut_connections(self):
        self._busy_worker()
        self._database.cut_connections()
