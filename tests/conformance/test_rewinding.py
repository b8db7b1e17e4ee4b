"""After a rewind, the model is given what it would have been had the rewound runs never happened."""

import json

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.conformance.script import script
from tests.conformance.talk import UNKNOWN, call, custom, last_prompt, lines, results, said
from tests.harness import new_id

needs = pytest.mark.needs


def turn(word):
    return script([["say", f"{word}?"], call("echo", text=word, seconds=0)], [["say", f"{word}!"]])


def prompt_after(talk, *words):
    for word in words:
        talk.run(turn(word))
    return talk.next_prompt()


def result_of(talk, tool, **args):
    return results(last_prompt(talk.run(script([call(tool, **args)]))))[-1]


def test_rewind_and_restore_are_exact(talk, new_talk):
    _, second, third = (talk.run(turn(word)) for word in "abc")
    rewound = talk.rewind(before_run_id=second.run_id)
    assert [json.loads(effect.call.args_json)["text"] for effect in rewound.effects] == ["b", "c"]
    # No worker has seen a fork, so its history is read from the ledger.
    assert prompt_after(talk.fork(), "d") == prompt_after(talk, "d") == prompt_after(new_talk(), "a", "d")
    talk.rewind(to_run_id=third.run_id)
    assert prompt_after(talk.fork()) == prompt_after(talk) == prompt_after(new_talk(), "a", "b", "c")


def test_rewinding_the_first_run_leaves_nothing(talk):
    talk.rewind(before_run_id=talk.run(turn("a")).run_id)
    assert talk.next_prompt() == [["user", "next"]]


def test_cancel_with_rewind_leaves_no_trace(talk, new_talk, path):
    talk.run(turn("a"))
    talk.start(script([["say", "oops"], call("hang", path=path)])).until(custom("hanging"))
    (effect,) = talk.cancel(rewind=True).rewound.effects
    assert (effect.call.name, effect.outcome) == ("hang", UNKNOWN)
    assert talk.next_prompt() == prompt_after(new_talk(), "a")


def test_edit_and_regenerate_see_the_prompt_of_a_first_try(talk, new_talk):
    talk.run(turn("a"))
    edited = talk.run("next", replace_run_id=talk.run(turn("b")).run_id)
    assert last_prompt(edited) == prompt_after(new_talk(), "a")
    again = {"session_id": talk.session, "replace_run_id": edited.run_id}
    replay = talk.follow(lambda: talk.api.watch(talk.session, talk.api.ExecuteRun(start=again).run.run_id))
    replay.finish()
    assert last_prompt(replay) == last_prompt(edited)


def test_a_retried_rewind_spares_a_newer_turn(talk):
    request = {"before_run_id": talk.run("old").run_id, "request_id": new_id()}
    talk.rewind(**request)
    talk.run("new")
    talk.rewind(**request)
    assert said(talk.next_prompt(), "user") == ["new", "next"]


def test_a_fork_goes_its_own_way_and_outlives_its_source(talk, new_talk):
    first, _ = (talk.run(turn(word)) for word in "ab")
    fork = talk.fork(at_run_id=first.run_id)
    fork.run(turn("c"))
    assert talk.next_prompt() == prompt_after(new_talk(), "a", "b")
    talk.api.DeleteSession(session_id=talk.session)
    assert fork.next_prompt() == prompt_after(new_talk(), "a", "c")


@needs("state")
def test_rewind_restores_overwritten_state_and_removes_new_keys(talk):
    talk.api.CreateSession(session_id=talk.session, agent="agent", state_json='{"plan": "free"}')
    writes = [call("remember", key="plan", value="pro")], [call("remember", key="extra", value="x")]
    stream = talk.run(script(*writes))
    assert (talk.state()["plan"], talk.state()["extra"]) == ("pro", "x")
    talk.rewind(before_run_id=stream.run_id)
    assert talk.state() == {"plan": "free"}
    assert "found free" in result_of(talk, "recall", key="plan")
    assert "found nothing" in result_of(talk, "recall", key="extra")
    talk.rewind(to_run_id=stream.run_id)
    assert "found pro" in result_of(talk, "recall", key="plan")


@needs("shared_state")
@pytest.mark.parametrize("prefix", ["user:", "app:"])
def test_shared_state_goes_back_unless_another_session_wrote_it_since(new_talk, prefix):
    key, user, mine, other = prefix + new_id(), new_id(), new_talk(), new_talk()

    def write(talk, value):
        return talk.run(script([call("remember", key=key, value=value)]), user_id=user).run_id

    write(other, "first")
    mine.rewind(before_run_id=write(mine, "second"))
    assert "found first" in result_of(mine, "recall", key=key)
    third = write(mine, "third")
    write(other, "fourth")
    mine.rewind(before_run_id=third)
    assert "found fourth" in result_of(mine, "recall", key=key)


@needs("artifacts")
def test_rewind_takes_back_the_artifacts_of_a_cancelled_run(talk, path):
    talk.run(script([call("save", name="old.txt", text="first")]))
    saves = [call("save", name="old.txt", text="second"), call("save", name="new.txt", text="x")]
    talk.start(script(saves, [call("hang", path=path)])).until(custom("hanging"))
    answer = talk.cancel(rewind=True)
    assert answer.run.status == pb.RUN_STATUS_CANCELLED
    assert [artifact.name for artifact in answer.session.artifacts] == ["old.txt"]
    assert "found first" in result_of(talk, "load", name="old.txt")
    assert "found nothing" in result_of(talk, "load", name="new.txt")


def test_a_rewind_runs_the_undo_actions_that_tools_have_stored(talk, path):
    calls = call("book", path=path, line="a"), call("book_blocking", path=path, line="b")
    stream = talk.run(script([calls[0], call("echo", text="a", seconds=0)], [calls[1]]))
    effects = talk.rewind(before_run_id=stream.run_id).effects
    states = {effect.call.name: effect.undo for effect in effects}
    assert states == {"book": pb.UNDO_DONE, "echo": pb.UNDO_UNSPECIFIED, "book_blocking": pb.UNDO_DONE}
    assert lines(path) == ["a", "b", "undone b", "undone a"]
