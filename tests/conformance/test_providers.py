"""Whatever has happened to a session, each provider accepts its next request."""

import os
import signal

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance.conftest import agent_names
from tests.conformance.script import script, with_action
from tests.conformance.talk import call, has, lines, results, said, until_all, until_text
from tests.harness import NO, YES, answer, decline

# Each reply has reasoning, which providers sign, and Claude's may begin with blank text.
OPENING = [["think", "let me "], ["think", "see"], ["say", "\n\n"], ["say", "one"]]
ECHOES = [call("echo", text="a", seconds=0), call("echo", text="b", seconds=0)]
ENDING = [["think", "so"], ["say", "two"]]
TURN = script([*OPENING, *ECHOES], ENDING)


@pytest.fixture
def agent_name(kind, provider):
    return agent_names(kind)[provider]


@pytest.fixture
def check_accepted(player, provider):
    """Runs the session's next turn, and gives its prompt."""

    def check(talk):
        prompt = talk.next_prompt()
        assert player.refusals == []
        assert {request.format for request, _ in player.played} == {provider}
        return prompt

    return check


def start_until_in_a_tool(talk, path):
    stream = talk.start(script([*OPENING, ECHOES[0], call("hang", path=path)]))
    until_all(stream, has("hanging"), lambda _: stream.of("tool_result"))
    return stream


def test_after_a_stop_at_each_point(talk, path, check_accepted):
    """The stops share a session, so each run's first request is the next one after the stop before it."""
    talk.start(script([["hang"]])).until("run_started")
    talk.cancel()
    for text, spoken in with_action([[*OPENING, *ECHOES], ENDING], ["hang"]):
        stream = talk.start(text)
        talk.until_model_hangs(stream)
        until_text(stream, spoken)
        assert talk.cancel().run.status == pb.RUN_STATUS_CANCELLED
    start_until_in_a_tool(talk, path)
    assert talk.cancel().run.status == pb.RUN_STATUS_CANCELLED
    check_accepted(talk)


def test_after_a_worker_is_killed(talk, path, check_accepted):
    stream = start_until_in_a_tool(talk, path)
    os.kill(int(lines(path)[0]), signal.SIGKILL)
    assert stream.finish().failure.code == "WORKER_LOST"
    assert talk.kill_in_a_reply(OPENING, "one").finish().failure.code == "WORKER_LOST"
    assert len(results(check_accepted(talk))) == 3


def test_after_a_rewind_and_a_fork(talk, path, check_accepted):
    first, second = talk.run(TURN), talk.run(TURN)
    talk.rewind(before_run_id=second.run_id)
    assert said(check_accepted(talk), "user") == [TURN, "next"]
    talk.rewind(to_run_id=second.run_id)
    start_until_in_a_tool(talk, path)
    talk.cancel(rewind=True)
    assert said(check_accepted(talk), "user") == [TURN, TURN, "next"]
    assert said(check_accepted(talk.fork(at_run_id=first.run_id)), "user") == [TURN, "next"]


def ask_approval(talk, path, line):
    (interrupt,) = talk.ask(script([*OPENING, call("guarded", path=path, line=line), ECHOES[0]], ENDING))
    return interrupt


@pytest.mark.needs("approvals")
def test_after_each_kind_of_answer_to_an_approval(talk, path, check_accepted):
    talk.run(resume=[answer(ask_approval(talk, path, "approved"), YES)])
    talk.run(resume=[answer(ask_approval(talk, path, "denied"), NO)])
    talk.run(resume=[decline(ask_approval(talk, path, "declined"))], expect=pb.RUN_STATUS_CANCELLED)
    ask_approval(talk, path, "cancelled")
    talk.cancel()
    ask_approval(talk, path, "ignored")
    talk.run("never mind", on_busy=api.ON_BUSY_CANCEL)
    check_accepted(talk)
    assert lines(path) == ["approved"]


@pytest.mark.needs("edits")
def test_after_an_approval_with_edited_arguments(talk, path, check_accepted):
    edited = {**YES, "editedArgs": {"path": path, "line": "edited"}}
    talk.run(resume=[answer(ask_approval(talk, path, "asked"), edited)])
    check_accepted(talk)
    assert lines(path) == ["edited"]
