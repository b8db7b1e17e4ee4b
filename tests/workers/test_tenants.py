"""How tenants share the workers."""

import random
from collections import Counter
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.supervisor.claims import Claims
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.supervisor.shares import Shares
from tests.agents.scripted import script
from tests.auth.support import token_of, write_callers
from tests.core.conftest import SCRIPTED
from tests.harness import AGENTS, Api, answer, eventually, new_id, refused

MIXED = f"mixed={AGENTS}/mixed.py:agent"


class Tenant(Api):
    """Each of its runs holds its worker until it is ended."""

    def __init__(self, server, name, folder):
        super().__init__(server.address, "agent")
        metadata = [("authorization", f"Bearer {token_of(name)}")]
        calls = {method: partial(call, metadata=metadata) for method, call in vars(self.stub).items()}
        self.stub = SimpleNamespace(**calls)
        self.sessions = []
        self._gates = (folder / f"{name}{number}" for number in count())

    def new_session(self):
        self.sessions.append(new_id())
        return self.sessions[-1]

    def submit(self, session=None):
        gate = next(self._gates)
        stream = self.start(session or self.new_session(), script(["pid"], ["wait_for", str(gate)]))
        stream.gate, stream.queued = gate, stream.until("run_accepted").run_accepted.queued
        return stream

    def running(self):
        stream = self.submit()
        assert not stream.queued
        stream.worker = worker_of(stream)
        return stream

    def waiting(self, session=None):
        stream = self.submit(session)
        assert stream.queued
        return stream

    def status(self, stream):
        return self.GetRun(session_id=stream.session_id, run_id=stream.run_id).run.status

    def leave_a_process(self, folder):
        folder.mkdir()
        stream = self.run(self.new_session(), f"leave daemon {folder}", agent="mixed")
        assert stream.run.status == pb.RUN_STATUS_COMPLETED
        return stream


def worker_of(stream):
    return int(stream.until("custom").custom.value_json)


def end(stream):
    stream.gate.touch()
    assert stream.finish().status == pb.RUN_STATUS_COMPLETED


@pytest.fixture(scope="module")
def serve(serve_agents, tmp_path_factory):
    path = tmp_path_factory.mktemp("tenants") / "callers.toml"
    write_callers(path, **{name: {"tenant": name} for name in "abc"})
    return partial(serve_agents, SCRIPTED, MIXED, "--auth-file", path)


@pytest.fixture(scope="module")
def four_workers(serve):
    return serve("--max-workers", "4", "--max-active-runs", "8")


@pytest.fixture
def tenants(tmp_path):
    made = []

    def of(server):
        made.extend(Tenant(server, name, tmp_path) for name in "abc")
        return made

    yield of
    for tenant in made:
        for session in reversed(tenant.sessions):
            tenant.DeleteSession(session_id=session)


def test_a_flood_leaves_a_worker_for_a_newcomer(four_workers, tenants):
    a, b, _ = tenants(four_workers)
    flood = [a.running() for _ in range(3)]
    first, second = a.waiting(), a.waiting()
    end(b.running())
    assert a.status(first) == pb.RUN_STATUS_QUEUED
    end(flood[0])
    worker_of(first)
    assert a.status(second) == pb.RUN_STATUS_QUEUED
    eventually(lambda: "more than 4 workers. Raise --max-workers" in four_workers.log)


def test_one_tenants_queue_does_not_fill_the_server(four_workers, tenants):
    a, b, c = tenants(four_workers)
    for _ in range(7):
        a.submit()
    assert refused(a.start, new_id(), "hi").reason == "TENANT_FULL"
    b.running()
    assert refused(c.start, new_id(), "hi").reason == "SERVER_FULL"


def test_a_free_worker_goes_to_the_tenant_that_holds_least(four_workers, tenants):
    a, b, c = tenants(four_workers)
    flood = [a.running() for _ in range(3)]
    b.running()
    of_a, of_b, of_c = a.waiting(), b.waiting(), c.waiting()
    end(flood[0])
    worker_of(of_c)
    end(flood[1])
    end(of_c)
    # Both hold one now, and b has waited longer at that.
    worker_of(of_b)
    assert a.status(of_a) == pb.RUN_STATUS_QUEUED


def test_reserved_workers_count_and_give_way_to_their_tenants_own_runs(four_workers, tenants, tmp_path):
    a, b, _ = tenants(four_workers)
    a.running(), a.running()
    a.leave_a_process(tmp_path / "left")
    waiting = a.waiting()
    end(b.running())
    worker_of(waiting)


@pytest.mark.parametrize("isolation", ["process", "shared"])
def test_past_the_cap_runs_and_resumes_wait_while_other_tenants_pass(serve, tenants, isolation):
    a, b, _ = tenants(serve("--max-tenant-runs", "2", "--isolation", isolation, "--workers", "1"))
    asking = a.run(a.new_session(), script(["ask"]))
    first, second = a.running(), a.running()
    waiting = a.waiting()
    resume = a.start(asking.session_id, resume=[answer(asking.run.interrupts[0], 1)])
    resume.until("run_started")
    end(b.running())
    assert (a.status(resume), a.status(waiting)) == (pb.RUN_STATUS_RUNNING, pb.RUN_STATUS_QUEUED)
    end(first)
    assert resume.finish().status == pb.RUN_STATUS_COMPLETED
    end(waiting)
    end(second)


def test_shared_workers_are_left_for_a_newcomer_and_then_taken_in_turns(serve, tenants):
    a, b, c = tenants(serve("--isolation", "shared", "--workers", "2", "--max-workers", "2"))
    flood = [a.running() for _ in range(3)]
    assert len({stream.worker for stream in flood}) == 1
    of_b, of_c = b.running(), c.submit()
    # By the end of a whole run, c's earlier one has asked for a worker, so b's takes no more runs.
    end(a.running())
    next_of_b = b.submit()
    end(of_b)
    end(of_c)
    assert worker_of(next_of_b) != of_b.worker


@pytest.mark.parametrize("seed", range(20))
async def test_grants_are_fair_ordered_and_within_the_cap(seed):
    chance = random.Random(seed)
    cap, workers = chance.choice([None, 1, 3]), chance.randint(1, 20)
    claims, live = Claims(shares := Shares(cap)), []
    for number in range(300):
        if live and chance.random() < 0.45:
            claims.remove(live.pop(chance.randrange(len(live))))
        else:
            live.append(Claim(chance.choice("aaaabbcd"), number))
            claims.add(live[-1])
        while True:
            held = Counter(claim.tenant for claim in live if claim.granted.done())
            waiting = [claim for claim in live if not claim.granted.done() and held[claim.tenant] != cap]
            free = workers - held.total()
            assert shares.runs == held and free >= 0
            if not claims.grant_next(free):
                assert not free or all(not cap and held[claim.tenant] > 8 * (free - 1) for claim in waiting)
                break
            (granted,) = (claim for claim in waiting if claim.granted.done())
            assert held[granted.tenant] == min(held[claim.tenant] for claim in waiting)
            assert granted is next(claim for claim in waiting if claim.tenant == granted.tenant)
            assert cap or free > 1 or not held[granted.tenant]
