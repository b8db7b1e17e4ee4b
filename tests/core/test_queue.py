"""Queued runs."""

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.core.conftest import hanging, texts
from tests.harness import answer, refused


def enqueue(api, session, text, **fields):
    stream = api.start(session, text, on_busy="ON_BUSY_ENQUEUE", **fields)
    assert stream.until("run_accepted").run_accepted.queued
    return stream


def test_queued_runs_start_in_order_and_the_queue_is_bounded(api, session, tmp_path):
    first = api.start(session, script(["wait_for", f"{tmp_path}/go"]))
    first.until("run_started")
    a, b, c = (enqueue(api, session, text) for text in "abc")
    assert refused(api.start, session, "d", on_busy="ON_BUSY_ENQUEUE").reason == "QUEUE_FULL"
    assert refused(api.Rewind, session_id=session, to_run_id=a.run_id).reason == "RUN_NOT_STARTED"
    assert api.Cancel(session_id=session, run_id=b.run_id).run.stop.method == pb.STOP_METHOD_NOT_STARTED
    assert [message.text for message in api.messages(session, run_id=b.run_id)] == ["b"]
    (tmp_path / "go").touch()
    assert c.finish().previous_run_id == a.run_id
    assert texts(api, session)[1:] == ["a", "echo: a", "c", "echo: c"]


def test_cancel_holds_the_queue_until_it_is_released(api, session):
    active = hanging(api, session)
    queued = enqueue(api, session, "waiting")
    held = api.Cancel(session_id=session, run_id=active.run_id).session
    assert (held.queue_held, held.queued_run_ids) == (True, [queued.run_id])
    assert api.session(session).active_run_id == ""
    assert not api.ReleaseQueue(session_id=session).session.queue_held
    assert queued.finish().status == pb.RUN_STATUS_COMPLETED


def test_a_new_run_goes_ahead_of_a_held_queue_and_releases_it_by_completing(api, session):
    active = hanging(api, session)
    queued = enqueue(api, session, "waiting")
    api.Rewind(session_id=session, before_run_id=active.run_id)
    failed = api.run(session, script(["fail"]))
    assert api.session(session).queue_held
    api.run(session, "fresh", replace_run_id=failed.run_id)
    queued.finish()
    assert texts(api, session)[::2] == ["fresh", "waiting"]
    assert [message.text for message in api.messages(session, newest_first=True, page_size=1)][1::2] == [
        "waiting",
        "fresh",
    ]
    fork = api.ForkSession(session_id=session).session.session_id
    api.run(fork, "more")
    assert texts(api, fork)[::2] == ["fresh", "waiting", "more"]


def test_a_queued_run_whose_caller_leaves_is_dropped_alone(api, session):
    active = hanging(api, session)
    queued = enqueue(api, session, "waiting")
    queued.call.cancel()
    assert api.watch(session, queued.run_id).finish().stop.cause == pb.STOP_CAUSE_DISCONNECTED
    assert api.session(session).active_run_id == active.run_id


def test_the_queue_waits_for_an_interrupt_and_the_resume_goes_first(api, session):
    asking = api.run(session, script(["ask"]))
    queued = enqueue(api, session, "waiting")
    resumed = api.run(session, resume=[answer(asking.run.interrupts[0], 1)])
    assert queued.finish().previous_run_id == resumed.run_id


def test_only_the_last_of_several_quick_edits_runs(api, session, tmp_path):
    slow = api.start(session, script(["shield", ["emit", "inside"], ["wait_for", f"{tmp_path}/go"]]))
    slow.until("custom")
    first = api.start(session, "first edit", replace_run_id=slow.run_id)
    first.until("run_accepted")
    second = api.start(session, "second edit", replace_run_id=first.run_id)
    assert first.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    (tmp_path / "go").touch()
    second.finish()
    assert texts(api, session) == ["second edit", "echo: second edit"]
