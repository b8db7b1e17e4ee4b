"""Seeded random clients. They share a few sessions, so that their calls race."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count

import grpc

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import answer, decline, error_info, kind
from tests.robustness.history import Call, Entry

# Far longer than any fault lasts, so a call that reaches it was never going to be answered.
DEADLINE = 120
_ACTIONS_IN_A_SESSION = 40
_STEPS = {"say": 30, "tools": 20, "set": 12, "remove": 4, "save": 8, "stubborn": 4, "thread": 4, "fail": 2}
_STEPS |= dict.fromkeys(["detached", "driven", "forked", "timer", "sibling"], 2)
_ON_BUSY = {api.ON_BUSY_REJECT: 2, api.ON_BUSY_ENQUEUE: 4, api.ON_BUSY_CANCEL: 1, api.ON_BUSY_REWIND: 1}
_ON_BUSY |= {api.ON_BUSY_STEER: 1}
_ON_CRASH = {api.ON_CRASH_UNSPECIFIED: 4, api.ON_CRASH_CONTINUE: 2, api.ON_CRASH_FAIL: 1}
_ON_DISCONNECT = {api.ON_DISCONNECT_CANCEL: 2, api.ON_DISCONNECT_REWIND: 1, api.ON_DISCONNECT_CONTINUE: 3}


@dataclass
class Known:
    """What the clients have learnt of a session. It is often out of date."""

    id: str
    actions: int = 0
    runs: list = field(default_factory=list)
    interrupts: list = field(default_factory=list)
    sequence: int = 0
    # Requests that can be sent again.
    sent: list = field(default_factory=list)

    @property
    def agent(self):
        return "lasting" if int(self.id[1:]) % 2 else "agent"


class Board:
    def __init__(self, width):
        self._numbers = count()
        self.all = [Known(f"s{next(self._numbers)}") for _ in range(width)]
        self._open = list(self.all)

    def pick(self, chance):
        index = chance.randrange(len(self._open))
        known = self._open[index]
        known.actions += 1
        if known.actions > _ACTIONS_IN_A_SESSION:
            known = self._open[index] = Known(f"s{next(self._numbers)}")
            self.all.append(known)
        return known


class Client:
    def __init__(self, name, seed, board, replicas, history, done):
        self._chance = random.Random(f"{seed} {name}")
        self._ids = (f"{name}-{number}" for number in count())
        self._board = board
        self._replicas = replicas
        self._history = history
        self._done = done

    def act(self):
        """Goes on without a call that takes long, so that a frozen replica does not idle the others."""
        actions = {
            self.start: 10, self.resume: 5, self.cancel: 4, self.rewind: 2,
            self.watch: 2, self.release: 1, self.repeat: 3,
        }  # fmt: skip
        begun = []
        with ThreadPoolExecutor(32) as pool:
            while not self._done.wait(self._chance.uniform(0, 0.03)):
                begun.append(pool.submit(self._choose(actions), self._board.pick(self._chance)))
                wait(begun[-1:], timeout=1)
        for action in begun:
            action.result()

    def _choose(self, weights):
        return self._chance.choices(list(weights), list(weights.values()))[0]

    def _often(self, share):
        return self._chance.random() < share

    def _recent(self, known):
        return self._chance.choice(known.runs[-3:]) if known.runs else ""

    def start(self, known):
        chance, run_id = self._chance, next(self._ids)
        steps = [(self._choose(_STEPS), chance.randint(1, 12)) for _ in range(chance.randint(1, 4))]
        steps += [("block", chance.randint(1, 9))] * self._often(0.02)
        steps += [("gate", 0)] * chance.choice([0, 0, 0, 0, 1, 2])
        request = api.StartRunRequest(
            session_id=known.id,
            run_id=run_id,
            agent=known.agent,
            on_crash=self._choose(_ON_CRASH),
            input={"text": json.dumps([run_id, *steps])},
            on_busy=self._choose(_ON_BUSY),
            on_disconnect=self._choose(_ON_DISCONNECT),
            disconnect_grace={"nanos": chance.choice([0, 200_000_000])},
            replace_run_id=self._recent(known) if self._often(0.05) else "",
        )
        self._send(known, "StartRun", request)

    def resume(self, known):
        if interrupts := known.interrupts:
            entries = [
                decline(interrupt) if self._often(0.1) else answer(interrupt, {"approved": self._often(0.8)})
                for interrupt in interrupts
            ]
            request = api.StartRunRequest(
                session_id=known.id, run_id=next(self._ids), agent=known.agent, input={"resume": entries}
            )
            self._send(known, "StartRun", request)

    def cancel(self, known):
        id = next(self._ids)
        request = api.CancelRequest(
            session_id=known.id,
            run_id=self._recent(known) if self._often(0.5) else "",
            rewind=self._often(0.3),
            after_step=self._often(0.2),
            grace={"nanos": self._chance.choice([0, 0, 50_000_000])},
            request_id=id,
            reason=id,
        )
        self._send(known, "Cancel", request)

    def rewind(self, known):
        if known.runs:
            id = next(self._ids)
            target = {
                self._chance.choice(["before_run_id", "to_run_id"]): self._chance.choice(known.runs[-6:])
            }
            self._send(
                known, "Rewind", api.RewindRequest(session_id=known.id, request_id=id, reason=id, **target)
            )

    def watch(self, known):
        run_id = self._recent(known) if self._often(0.5) else ""
        after = self._chance.randint(0, known.sequence)
        self._send(known, "Watch", api.WatchRequest(session_id=known.id, run_id=run_id, after_sequence=after))

    def release(self, known):
        self._attempt(known, "ReleaseQueue", api.ReleaseQueueRequest(session_id=known.id))

    def repeat(self, known):
        """Sends any client's request again, even while the first is under way."""
        if known.sent:
            self._attempt(known, *self._chance.choice(known.sent[-8:]))

    def _send(self, known, method, request):
        """Retries as a careful client does: with the same id, from the last event that it saw."""
        known.sent.append((method, request))
        for _ in range(3):
            call = self._attempt(known, method, request)
            if call is None or call.code != "UNAVAILABLE":
                return
            if call.seen:
                request = type(request).FromString(request.SerializeToString())
                request.after_sequence = call.seen[-1].event.sequence

    def _attempt(self, known, method, request):
        while not (live := [connection for replica in self._replicas if (connection := replica.api)]):
            if self._done.wait(0.01):
                return None
        rpc = getattr(self._chance.choice(live).stub, method)
        call = Call(method, request, time.monotonic())
        try:
            if method in ("StartRun", "Watch"):
                self._follow(known, call, rpc(request, timeout=DEADLINE))
            else:
                call.response = rpc(request, timeout=DEADLINE)
                known.interrupts = list(call.response.session.open_interrupts)
        except grpc.RpcError as error:
            call.code = "LEFT" if error.code() == grpc.StatusCode.CANCELLED else error.code().name
            if "grpc-status-details-bin" in dict(error.trailing_metadata() or ()):
                call.reason = error_info(error).reason
        call.end = time.monotonic()
        self._history.calls.append(call)
        return call

    def _follow(self, known, call, stream):
        patience = self._chance.choice([0.02, 0.2, 1, 1] if call.method == "StartRun" else [0.1, 0.3])
        leave = threading.Timer(patience * self._chance.uniform(0.5, 1.5), stream.cancel)
        leave.start()
        try:
            for response in stream:
                for event in response.events:
                    call.seen.append(Entry(response.run_id, event))
                    known.sequence = max(known.sequence, event.sequence)
                    if kind(event) == "run_accepted" and response.run_id not in known.runs:
                        known.runs.append(response.run_id)
                    elif kind(event) == "run_ended" and event.run_ended.interrupts:
                        known.interrupts = list(event.run_ended.interrupts)
        finally:
            leave.cancel()
