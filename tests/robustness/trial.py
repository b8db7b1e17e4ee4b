"""Runs random clients against real servers, injects faults, and records the history."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import error_info, eventually
from tests.ledger.commands import ledger_command
from tests.robustness.clients import DEADLINE, Board, Client
from tests.robustness.cluster import replicas
from tests.robustness.history import Entry, Fault, Final, History, read_marks

AGENT = f"{Path(__file__).parent / 'agent.py'}:agent"


class Trial:
    """With a `database` it has three replicas, and without one a server on SQLite."""

    def __init__(self, folder, seed, database=None, clients=6, sessions=4):
        self.db = database.url if database else str(folder / "ledger.db")
        self.folder = folder
        self.history = History()
        self._seed = seed
        self._chance = random.Random(seed)
        self._database = database
        self._clients = clients
        self._board = Board(sessions)
        self._marks = folder / "marks"
        self._marks.touch()

    def run(self, faults, calls_between=30):
        """`faults` names methods of this class. Work is counted in calls, so a slow machine does as much."""
        history, done = self.history, threading.Event()
        env = {"ROBUSTNESS_MARKS": str(self._marks)}
        with ExitStack() as stack:
            self._replicas = stack.enter_context(
                replicas(3 if self._database else 1, AGENT, db=self.db, env=env)
            )
            pool = stack.enter_context(ThreadPoolExecutor(self._clients))
            acting = [
                pool.submit(Client(f"c{number}", self._seed, self._board, self._replicas, history, done).act)
                for number in range(self._clients)
            ]
            try:
                for name in faults:
                    self._let_pass(self._chance.randint(calls_between // 2, calls_between * 3 // 2))
                    start = time.monotonic()
                    getattr(self, name)()
                    history.faults.append(Fault(name, start, time.monotonic()))
                self._let_pass(calls_between)
            except BaseException:
                # Or the clients would wait for their calls to be answered.
                for replica in self._replicas:
                    replica.kill()
                raise
            finally:
                done.set()
            for client in acting:
                client.result()
            ids = [session.id for session in self._board.all]
            history.finals = {
                id: final for id, final in zip(ids, pool.map(self._settle, ids), strict=True) if final
            }
            history.servers = [life for replica in self._replicas for life in replica.lives]
            history.logs = "".join(replica.server.log for replica in self._replicas)
        history.marks = read_marks(self._marks)
        return history

    def _let_pass(self, calls):
        goal = len(self.history.calls) + calls
        eventually(lambda: len(self.history.calls) >= goal, DEADLINE)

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

    # Faults

    def kill_server(self):
        replica, _ = self._busy_worker()
        replica.kill()
        replica.start()

    def kill_worker(self):
        replica, pid = self._busy_worker()
        replica.kill_worker(pid)

    def pause_server(self):
        """For less than its lease."""
        replica, _ = self._busy_worker()
        replica.freeze()
        time.sleep(self._chance.uniform(0.1, 1))
        replica.wake()

    def freeze_server(self):
        """Until the others have expelled it."""
        replica, _ = self._busy_worker()
        replica.freeze()
        leases = self._database.leases()
        # Leases of killed replicas can still be there, and pass first.
        eventually(lambda: time.sleep(0.2) or len(leases & self._database.leases()) < len(self._replicas), 60)
        time.sleep(self._chance.uniform(0, 1.5))
        replica.wake()

    def restart_database(self):
        self._busy_worker()
        self._database.crash_and_restart()

    def cut_listeners(self):
        eventually(self._database.cut_listeners)

    # The end

    def _settle(self, session_id):
        """Lets the session's runs end by themselves, runs one more, and reads everything back."""
        connection = self._chance.choice(self._replicas).api

        def idle():
            session = connection.session(session_id)
            if session.queued_run_ids and not session.active_run_id:
                if session.open_interrupts:
                    connection.Cancel(session_id=session_id)
                elif session.queue_held:
                    connection.ReleaseQueue(session_id=session_id)
            return not (session.active_run_id or session.queued_run_ids)

        try:
            eventually(idle, DEADLINE)
        except grpc.RpcError as error:
            if error_info(error).reason == "SESSION_NOT_FOUND":
                return None
            raise
        text = json.dumps(["probe"])
        probe = connection.run(
            session_id, text, run_id="probe", on_busy=api.ON_BUSY_CANCEL, deadline=DEADLINE
        )
        session, ledger = connection.session(session_id), []
        stream = connection.Watch(session_id=session_id)
        while not ledger or ledger[-1].event.sequence < session.last_sequence:
            response = next(stream)
            ledger += [Entry(response.run_id, event) for event in response.events]
        stream.cancel()
        runs = connection.ListRuns(session_id=session_id, include_rewound=True, page_size=1000).runs
        return Final(ledger, session, list(runs), connection.messages(session_id), probe.run)


def damage(db):
    """What `runcontrol ledger verify` finds."""
    result = ledger_command("verify", "--db", db)
    return [] if result.exit_code == 0 else result.output.splitlines()
