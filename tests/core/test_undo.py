"""A rewind runs the undo actions of the runs that it takes back."""

import os
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from runcontrol_server.testing import Server
from tests.core.test_steps import COMPLETED, Job, kill_in, reach
from tests.harness import AGENTS, Api, eventually, refused
from tests.ledger.commands import succeeds

BOOKING = f"{AGENTS}/booking.py:agent"
NONE, POSSIBLE, DONE, FAILED = pb.UNDO_UNSPECIFIED, pb.UNDO_POSSIBLE, pb.UNDO_DONE, pb.UNDO_FAILED


@pytest.fixture(scope="module")
def server(serve_agents, new_ledger):
    return serve_agents(BOOKING, db=new_ledger())


class Trip(Job):
    def book(self, names):
        return self.start(names).finish().run_id

    def rewind(self, **fields):
        return self.api.Rewind(session_id=self.session, **fields).rewound

    def begin_rewind(self, reaches, **fields):
        rewinding = self.api.stub.Rewind.future(rpc.RewindRequest(session_id=self.session, **fields))
        eventually(lambda: self.log.endswith(reaches))
        return rewinding


def states(rewound):
    return [effect.undo for effect in rewound.effects]


@pytest.fixture
def trip(api, tmp_path):
    return Trip(api, tmp_path)


def test_actions_run_newest_first_and_each_effect_says_what_became_of_it(trip):
    trip.book("kept")
    first = trip.book("a plain bad")
    trip.book("outside b")
    assert states(trip.rewind(before_run_id=first, dry_run=True)) == [
        POSSIBLE,
        NONE,
        POSSIBLE,
        POSSIBLE,
        POSSIBLE,
    ]
    rewound = trip.rewind(before_run_id=first, request_id="once")
    assert trip.log == "+kept +a +plain +bad +b -b -outside -bad -a"
    assert [(effect.call.name, effect.undo, effect.undo_error) for effect in rewound.effects] == [
        ("book", DONE, ""),
        ("book", NONE, ""),
        ("book", FAILED, "The airline is down"),
        ("book", DONE, ""),
        ("cancel_on_the_loop", DONE, ""),
    ]
    assert (trip.rewind(before_run_id=first, request_id="once"), trip.asked()) == (rewound, ["kept"])
    assert trip.log.count("-") == 4


@pytest.mark.parametrize("way", ["cancel", "rewind", "edit", "on_busy", "disconnect"])
@pytest.mark.parametrize("keeps", [False, True])
def test_every_way_of_rewinding_an_active_run_undoes_before_the_next_run(trip, way, keeps):
    stream = trip.start("a hang", on_disconnect=rpc.ON_DISCONNECT_REWIND, keep_effects=keeps)
    reach(stream, "hang")
    fields = {"edit": {"replace_run_id": stream.run_id}, "on_busy": {"on_busy": rpc.ON_BUSY_REWIND}}.get(
        way, {}
    )
    if way == "cancel":
        rewound = trip.api.Cancel(session_id=trip.session, rewind=True, keep_effects=keeps).rewound
        assert states(rewound) == [POSSIBLE if keeps else DONE]
    elif way == "rewind":
        trip.rewind(before_run_id=stream.run_id, keep_effects=keeps)
    elif way == "disconnect":
        stream.call.cancel()
        trip.api.watch(trip.session, stream.run_id).finish()
    assert trip.start("b", keep_effects=keeps, **fields).finish().status == COMPLETED
    assert (trip.log, trip.asked()) == ("+a +b" if keeps else "+a -a +b", ["b"])


def test_an_edit_and_a_cancel_of_an_ended_turn_undo_it_too(trip):
    edited = trip.start("b ask", replace_run_id=trip.book("a")).finish()
    answer = trip.api.Cancel(session_id=trip.session, rewind=True)
    assert (answer.stopped, answer.run.run_id, answer.run.rewound) == (True, edited.run_id, True)
    assert (trip.log, states(answer.rewound)) == ("+a -a +b -b", [DONE])


def test_a_failed_or_kept_action_can_be_tried_again_and_one_that_succeeded_is_not(trip):
    run_id = trip.book("a bad")
    assert refused(trip.rewind, undo_run_id=run_id).reason == "INVALID_FIELD"
    trip.rewind(before_run_id=run_id, keep_effects=True)
    trip.rewind(to_run_id=run_id)
    trip.rewind(before_run_id=run_id, keep_effects=True)
    assert states(trip.rewind(undo_run_id=run_id)) == [DONE, FAILED]
    trip.release("bad")
    assert states(trip.rewind(undo_run_id=run_id)) == states(trip.rewind(undo_run_id=run_id)) == [DONE, DONE]
    assert trip.log == "+a +bad -bad -a -bad"


def test_a_run_whose_effects_were_undone_cannot_be_restored(trip):
    first, second = trip.book("a"), trip.book("plain")
    trip.rewind(before_run_id=first)
    stream = trip.start("hang")
    reach(stream, "hang")
    for fields in {}, {"dry_run": True}:
        refusal = refused(trip.rewind, to_run_id=second, **fields)
        assert (refusal.reason, refusal.metadata["run_id"]) == ("EFFECTS_UNDONE", first)
    assert trip.api.session(trip.session).active_run_id == stream.run_id


def test_a_fork_never_runs_its_parents_actions_and_a_deletion_runs_none(trip):
    first = trip.book("a")
    parent, trip.session = trip.session, trip.api.ForkSession(session_id=trip.session).session.session_id
    trip.book("b")
    assert states(trip.rewind(before_run_id=first)) == [NONE, DONE]
    trip.api.DeleteSession(session_id=parent)
    assert trip.log == "+a +b -b"


def test_a_new_run_waits_for_the_rewind_and_a_dead_worker_is_replaced(trip):
    rewinding = trip.begin_rewind("-slow", before_run_id=trip.book("a slow"))
    later = trip.start("b")
    os.kill(int(eventually((trip.folder / "pid").read_text)), signal.SIGKILL)
    eventually(lambda: trip.log.endswith("-slow -slow"))
    trip.release("slow")
    assert (states(rewinding.result().rewound), later.finish().status) == ([DONE, DONE], COMPLETED)
    assert (trip.log, trip.asked()) == ("+a +slow -slow -slow -a +b", ["b"])


def test_an_attempt_that_gives_an_action_again_does_not_double_it(trip):
    stream = trip.start("outside a hang")
    kill_in(stream, "hang")
    reach(stream, "hang")
    trip.api.Cancel(session_id=trip.session, rewind=True)
    assert trip.log == "+a -a -outside"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("lambda", "top level of a module"),
        ("method", "top level of a module"),
        ("arguments", "missing a required argument: 'name'"),
        ("object", "cannot take its arguments"),
        ("many", "of 1 MiB together"),
    ],
)
def test_an_action_that_could_not_be_run_later_is_refused_at_once(trip, mistake, words):
    assert words in trip.start(mistake).finish().failure.message


def test_actions_survive_a_crash_and_have_a_time_limit(tmp_path, new_ledger):
    with Server(BOOKING, "--undo-timeout", "2", db=new_ledger()) as server:
        trip = Trip(Api(server.address), tmp_path)
        run_id = trip.book("a slow b")
        trip.begin_rewind("-slow", before_run_id=run_id, request_id="once")
        server.stop(signal.SIGKILL)
        server.start()
        trip.api = Api(server.address)
        rewound = trip.rewind(before_run_id=run_id, request_id="once")
        assert (trip.log, states(rewound)) == ("+a +slow +b -b -slow -slow -a", [DONE, FAILED, DONE])
        assert rewound.effects[1].undo_error == "The undo action was stopped after 2 s"
        succeeds("verify", "--db", server.db)
