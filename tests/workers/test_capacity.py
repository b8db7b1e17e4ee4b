"""How many workers there are, which run gets which, and what happens past the limit."""

import json
import urllib.request
from hashlib import sha256

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.acts import UNRULY, descendants, first_act, gone, misbehave, workers_of
from tests.agents.scripted import script
from tests.core.conftest import SCRIPTED, custom, hanging, texts
from tests.core.test_queue import enqueue
from tests.harness import Api, answer, eventually, free_port, kind, new_id, refused
from tests.workers.conftest import waiting_run, worker_of_next_run


@pytest.fixture(scope="module")
def small(serve_agents, new_ledger):
    """A server with one worker."""
    metrics = f"127.0.0.1:{free_port()}"
    server = serve_agents(SCRIPTED, "--max-workers", "1", "--metrics", metrics, db=new_ledger())
    server.api, server.metrics = Api(server.address), f"http://{metrics}/metrics"
    return server


@pytest.fixture
def free_the_worker(small, tmp_path):
    """The one worker is taken until this is called."""

    def free():
        (tmp_path / "go").touch()
        occupant.finish()

    small.api.run("earlier" + tmp_path.name, "first")
    occupant = waiting_run(small.api, tmp_path / "go")
    yield free
    free()


@pytest.fixture
def session(tmp_path):
    """It has one completed turn on the small server, if the worker has been taken."""
    return "earlier" + tmp_path.name


def queued(api, session, text="second", **fields):
    stream = api.start(session, text, **fields)
    assert stream.until("run_accepted").run_accepted.queued
    return stream


def test_past_the_limit_a_run_is_queued_and_its_timeout_waits(small, session, free_the_worker):
    api = small.api
    stream = queued(api, session, limits={"timeout": {"nanos": 900_000_000}})
    assert api.GetRun(session_id=session, run_id=stream.run_id).run.status == pb.RUN_STATUS_QUEUED
    assert "runcontrol_runs_without_worker 1.0" in urllib.request.urlopen(small.metrics).read().decode()
    # A call whose own deadline is longer than that timeout shows that the timeout has passed.
    with pytest.raises(Exception, match="DEADLINE_EXCEEDED"):
        list(api.stub.Watch(api.request("Watch", session_id=session, run_id=stream.run_id), timeout=1))
    free_the_worker()
    assert (stream.finish().status, stream.text) == (pb.RUN_STATUS_COMPLETED, "echo: second")
    assert small.log.count("Raise --max-workers, add replicas") == 1


def test_a_session_whose_run_waits_for_a_worker_is_busy(small, session, free_the_worker):
    waiting = queued(small.api, session)
    assert refused(small.api.start, session, "third").metadata["run_id"] == waiting.run_id
    behind = enqueue(small.api, session, "third")
    free_the_worker()
    assert behind.finish().previous_run_id == waiting.run_id


def test_a_cancel_finds_the_run_that_waits_and_rewinds_no_earlier_turn(small, session, free_the_worker):
    waiting = queued(small.api, session)
    response = small.api.Cancel(session_id=session, rewind=True)
    assert (response.stopped, response.run.run_id) == (True, waiting.run_id)
    assert waiting.finish().stop.method == pb.STOP_METHOD_NOT_STARTED
    assert texts(small.api, session) == ["first", "echo: first"]


@pytest.mark.parametrize("on_busy", ["ON_BUSY_CANCEL", "ON_BUSY_REWIND"])
def test_a_newer_run_takes_the_place_of_one_that_waits(small, session, free_the_worker, on_busy):
    waiting = queued(small.api, session)
    newer = queued(small.api, session, "newer", on_busy=on_busy)
    assert waiting.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    free_the_worker()
    newer.finish()
    assert texts(small.api, session)[::2] == ["first", "newer"]


def test_a_rewind_or_a_deletion_stops_the_run_that_waits(small, session, free_the_worker):
    api, waiting, doomed = small.api, queued(small.api, session), queued(small.api, new_id())
    response = api.Rewind(session_id=session, before_run_id=api.session(session).head_run_id)
    assert (response.stopped_run.run_id, texts(api, session)) == (waiting.run_id, [])
    api.DeleteSession(session_id=doomed.session_id)
    free_the_worker()
    assert api.run(doomed.session_id, "anew").text == "echo: anew"


def test_a_resume_waits_for_the_worker_and_goes_ahead_of_the_queue(small, tmp_path):
    api = small.api
    asking = api.run(new_id(), script(["ask"]))
    occupant = waiting_run(api, tmp_path / "go")
    earlier = queued(api, new_id())
    resume = api.start(asking.session_id, resume=[answer(asking.run.interrupts[0], 1)])
    resume.until("run_started")
    (tmp_path / "go").touch()
    assert occupant.finish().status == resume.finish().status == pb.RUN_STATUS_COMPLETED
    assert resume.finish().end_time.ToNanoseconds() < earlier.finish().end_time.ToNanoseconds()


def test_a_session_returns_to_its_worker(api, tmp_path):
    streams = [waiting_run(api, tmp_path / "go") for _ in range(3)]
    (tmp_path / "go").touch()
    assert len({stream.finish() and stream.worker for stream in streams}) == 3
    for stream in streams:
        assert worker_of_next_run(api, stream.session_id) == stream.worker


def test_steady_load_starts_no_processes(server, api):
    def load():
        for _ in range(20):
            for stream in [api.start(new_id(), script(["tool", "t"], ["say", "a", 5])) for _ in range(4)]:
                stream.finish()

    holders = [hanging(api, new_id()) for _ in range(4)]
    eventually(lambda: len(workers_of(server)) > 4)
    for holder in holders:
        api.Cancel(session_id=holder.session_id)
    before = descendants(server)
    load()
    assert descendants(server) == before


def test_forced_stops_leave_no_processes_behind(tmp_path):
    with Server(UNRULY) as server:
        api, before = Api(server.address), len(descendants(server))
        for number in range(20):
            (folder := tmp_path / str(number)).mkdir()
            misbehave(api, "session", "setsid", folder)
            first_act(folder)
            api.Cancel(session_id="session")
        eventually(lambda: len(descendants(server)) == before)


@pytest.mark.parametrize("isolation", ["process", "shared"])
def test_a_worker_never_serves_two_tenants(tmp_path, isolation):
    digests = {name: sha256(name.encode() * 40).hexdigest() for name in "ab"}
    callers = "".join(
        f'[[caller]]\nname = "{name}"\ntenant = "{name}"\ntoken_sha256 = "{digest}"\n'
        for name, digest in digests.items()
    )
    (tmp_path / "auth.toml").write_text(callers)
    options = "--auth-file", tmp_path / "auth.toml", "--max-workers", "1", "--isolation", isolation
    with Server(SCRIPTED, *options) as server:
        api = Api(server.address)

        def worker_of(tenant):
            request = api.request("StartRun", input={"text": script(["pid"])})
            responses = api.stub.StartRun(request, metadata=[("authorization", f"Bearer {tenant * 40}")])
            events = (event for response in responses for event in response.events)
            (pid,) = (json.loads(event.custom.value_json) for event in events if kind(event) == "custom")
            return pid

        first, again, other, back = map(worker_of, "aaba")
        assert first == again and len({first, other, back}) == 3


def test_a_deletion_ends_the_workers_that_have_served_the_session(api):
    stream = api.run(new_id(), script(["pid"]))
    api.DeleteSession(session_id=stream.session_id)
    eventually(lambda: gone(custom(stream, "pid")[0]))
