"""Runs random clients against real servers, injects faults, and records the history."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import grpc

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import error_info, eventually
from tests.ledger.commands import ledger_command
from tests.relay import Relay
from tests.robustness.clients import DEADLINE, Board, Client
from tests.robustness.cluster import replicas, serving
from tests.robustness.faults import Faults
from tests.robustness.history import Entry, Fault, Final, History, read_marks

AGENTS = [f"{Path(__file__).parent / 'agent.py'}:{name}" for name in ("agent", "lasting")]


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

    def run(self, *lanes, calls_between=30):
        """Each lane is a list of methods of `Faults`, by name. The lanes go side by side.

        Work is counted in calls, so a slow machine does as much.
        """
        history, done = self.history, threading.Event()
        env = {"ROBUSTNESS_MARKS": str(self._marks)}

        def start(count, db):
            return replicas(count, *AGENTS, "--drain", "2", db=db, env=env)

        with ExitStack() as stack:
            self._replicas = stack.enter_context(start(count=2 if self._database else 1, db=self.db))
            relays, url = [], self.db
            if self._database:
                # The third can be cut off from the database.
                for address in re.findall(r"127\.0\.0\.1:\d+", url):
                    relays.append(stack.enter_context(Relay(address)))
                    url = url.replace(address, relays[-1].address)
                self._replicas += stack.enter_context(start(count=1, db=url))
            faults = Faults(self._chance, self._replicas, self._database, relays, self._marks)

            def inject(lane):
                for name in lane:
                    if not done.is_set():
                        self._let_pass(self._chance.randint(calls_between // 2, calls_between * 3 // 2))
                        began = time.monotonic()
                        getattr(faults, name)()
                        history.faults.append(Fault(name, began, time.monotonic()))

            injectors = stack.enter_context(ThreadPoolExecutor(len(lanes)))
            pool = stack.enter_context(ThreadPoolExecutor(self._clients))
            acting = [
                pool.submit(Client(f"c{number}", self._seed, self._board, self._replicas, history, done).act)
                for number in range(self._clients)
            ]
            try:
                for lane in as_completed([injectors.submit(inject, lane) for lane in lanes]):
                    lane.result()
                eventually(lambda: all(map(serving, (replica.api for replica in self._replicas))), DEADLINE)
                self._let_pass(calls_between)
            except BaseException:
                # Or the clients would wait for their calls to be answered.
                done.set()
                self.history.logs = self._logs()
                for replica in self._replicas:
                    replica.kill()
                raise
            finally:
                done.set()
            for client in acting:
                client.result()
            ids = [session.id for session in self._board.all]
            try:
                finals = list(pool.map(self._settle, ids))
            finally:
                history.logs = self._logs()
            history.finals = {id: final for id, final in zip(ids, finals, strict=True) if final}
            history.servers = [life for replica in self._replicas for life in replica.lives]
        history.marks = read_marks(self._marks)
        return history

    def _logs(self):
        return "".join(replica.server.log for replica in self._replicas)

    def _let_pass(self, calls):
        goal = len(self.history.calls) + calls
        eventually(lambda: len(self.history.calls) >= goal, DEADLINE)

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
        except AssertionError:
            raise AssertionError(
                f"a session does not come to rest: {connection.session(session_id)}"
            ) from None
        except grpc.RpcError as error:
            if error_info(error).reason == "SESSION_NOT_FOUND":
                return None
            raise
        text = json.dumps(["probe"])
        probe = connection.run(
            session_id,
            text,
            run_id="probe",
            agent=connection.session(session_id).agent,
            on_busy=api.ON_BUSY_CANCEL,
            deadline=DEADLINE,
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
