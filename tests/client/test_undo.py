"""Undo actions, from the clients and the commands."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runcontrol import errors
from runcontrol.v1 import ledger_pb2 as pb
from tests.client.support import Bookings
from tests.harness import eventually

POSSIBLE, DONE, FAILED = pb.UNDO_POSSIBLE, pb.UNDO_DONE, pb.UNDO_FAILED


@pytest.fixture
def bookings(tmp_path):
    return Bookings(tmp_path)


@pytest.fixture
def book(control, session, bookings):
    return lambda names, **options: (
        control.run(bookings.text(names), agent="booking", session_id=session, **options).run_id
    )


def states(effects):
    return [effect.undo for effect in effects]


def reach_hang(stream):
    next(event for event in stream if event.HasField("custom"))


@pytest.mark.parametrize("way", ["rewind", "cancel"])
def test_a_rewind_waits_for_its_actions_past_the_clients_deadline(
    connect, server, session, bookings, book, way
):
    run_id, hasty = book("slow"), connect(server.address, timeout=0.01)
    target = {"before": run_id} if way == "rewind" else {"run_id": run_id, "rewind": True}
    with ThreadPoolExecutor() as threads:
        rewinding = threads.submit(getattr(hasty, way), session, **target)
        eventually(lambda: bookings.log == "+slow -slow")
        time.sleep(0.02)  # The deadline passes.
        bookings.release("slow")
        assert states(rewinding.result().rewound.effects) == [DONE]


@pytest.mark.parametrize("way", ["stream", "cancel", "matching", "rewind", "edit", "on_busy", "leave"])
def test_every_way_of_rewinding_can_keep_effects_and_take_them_back_later(client, session, bookings, way):
    ids, keep = {"session_id": session}, {"keep_effects": True}
    leaving = {"on_disconnect": "rewind", **keep} if way == "leave" else {}
    with client.stream(bookings.text("a hang"), agent="booking", user_id=session, **ids, **leaving) as stream:
        reach_hang(stream)
        {
            "stream": lambda: stream.cancel(rewind=True, **keep),
            "cancel": lambda: client.cancel(session, rewind=True, **keep),
            "matching": lambda: client.cancel_matching(user_id=session, rewind=True, **keep),
            "rewind": lambda: client.rewind(session, last=1, **keep),
            "edit": lambda: client.run(bookings.text(""), replace_run_id=stream.run_id, **ids, **keep),
            "on_busy": lambda: client.execute(bookings.text(""), on_busy="rewind", **ids, **keep),
            "leave": lambda: None,
        }[way]()
    assert bookings.log == "+a"
    assert states(client.rewind(session, undo_run_id=stream.run_id).rewound.effects) == [DONE]
    with pytest.raises(errors.EffectsUndone) as refusal:
        client.rewind(session, to=stream.run_id)
    assert (bookings.log, refusal.value.run_id) == ("+a -a", stream.run_id)


def test_an_edit_and_a_stream_that_is_left_learn_of_an_undo_that_failed(client, session, bookings, book):
    first = book("a plain bad")
    options = {"session_id": session, "replace_run_id": first, "on_disconnect": "rewind"}
    with client.stream(bookings.text("bad2 hang"), **options) as stream:
        (rewound,) = client.rewinds_before(session, stream.run_id)
        reach_hang(stream)
    assert [(each.run_id, each.undo, each.undo_error) for each in rewound.effects] == [
        (first, DONE, ""),
        (first, pb.UNDO_UNSPECIFIED, ""),
        (first, FAILED, "The airline is down"),
    ]
    assert states(stream.result.rewound.effects) == [FAILED]
    assert client.rewinds_before(session, stream.run_id) == [rewound]
    book("b")
    last = book("c")
    assert client.rewinds_before(session, last) == []
    (kept,) = client.rewinds_before(session, book("d", replace_run_id=last, keep_effects=True))
    assert states(kept.effects) == [POSSIBLE]


def test_the_commands_say_what_can_be_was_and_could_not_be_taken_back(cli, session, bookings, book):
    def fates(done):
        return [line.partition(":")[0] for line in done.stdout.splitlines()]

    book("a plain bad", run_id="trip")
    can, stays, could_not = "Can be taken back", "Not taken back", "Could not be taken back"
    assert fates(cli("rewind", session, "--last", 1, "--dry-run"))[1:] == [can, stays, can]
    done = cli("rewind", session, "--last", 1)
    assert fates(done)[1:] == ["Taken back", stays, could_not]
    assert done.stdout.endswith("succeeded: The airline is down\n")
    assert done.stderr == f"Take back what is left with: runcontrol rewind {session} --undo trip\n"
    assert fates(cli("rewind", session, "--undo", "trip", code=1)) == ["Taken back", could_not]
    assert "(EFFECTS_UNDONE)" in cli("rewind", session, "--to", "trip", code=6).stderr

    edited = cli("run", "-s", session, "--replace", book("bad2", run_id="next"), bookings.text("b")).stderr
    assert could_not in edited and "--undo next" in edited
    assert bookings.log == "+a +plain +bad -bad -a -bad +bad2 -bad2 +b"


def test_chat_keeps_effects_takes_them_back_and_cannot_redo_after_that(cli, session, bookings):
    lines = [
        bookings.text("a"),
        f"/edit --keep-effects {bookings.text('b')}",
        "/undo --keep-effects",
        "/redo",
        "/retry",
        "/undo",
        "/takeback",
        "/redo",
    ]
    notes = cli("chat", "-a", "booking", "-s", session, input="\n".join(lines), code=6).stderr
    assert bookings.log == "+a +b -b +b -b -a"
    assert "Can be taken back" in notes and notes.count("Taken back") == 3 and "(EFFECTS_UNDONE)" in notes
