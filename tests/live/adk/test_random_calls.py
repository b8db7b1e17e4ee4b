"""Seeded calls. Whatever happens, the ledger and each new connection have the conversation as it went."""

import os
import random

import pytest

from tests.live.adk.conftest import CANCELLED, COMPLETED
from tests.providers import Result, Say, User

SEEDS = range(int(os.environ.get("ADK_LIVE_SEEDS", "4")))


def words_in(entries):
    return [entry for entry in entries if isinstance(entry, User | Say)]


def next_of(model, kind):
    while not isinstance(item := model.next(), kind):
        pass
    return item


def exchange(talk, chance, number):
    """Gives the run, what was said, and whether a new connection follows."""
    question, answer, model = f"Question {number}.", f"Answer {number}", talk.model
    if chance.random() < 0.5:
        talk.call.send(text=question)
        talk.call.until("run_started")
        while getattr(model.next(), "entries", None) != [User(question)]:
            pass
    else:
        for piece in question.partition(" ") if model.reader.is_gemini_2 else [question]:
            model.hear(piece)
    for _ in range(chance.randrange(3)):
        call_id = model.call("remember", city=f"City {number}")
        assert next_of(model, Result).id == call_id
    model.speak(answer)
    talk.call.until("text_delta")
    ending = chance.choice(["complete", "complete", "barge-in", "cancel", "cancel in playback"])
    if ending == "complete":
        model.speak(".")
        model.complete()
        answer += "."
    elif ending == "barge-in":
        model.interrupt()
    else:
        if ending == "cancel in playback":
            model.send(serverContent={"generationComplete": True})
        talk.api.Cancel(session_id=talk.session_id)
    run = talk.call.until("run_ended")
    assert run.status == (COMPLETED if ending == "complete" else CANCELLED)
    return run, [User(question), Say(answer)], ending.startswith("cancel")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_conversation_survives(line, seed):
    chance, runs, said = random.Random(seed), [], []
    with line(("voice", "older")[seed % 2]) as talk:
        for number in range(10):
            run, spoken, connects_again = exchange(talk, chance, number)
            runs.append(run)
            said += spoken
            choices = ["", "drop", "notice", *["rewind"] * (len(runs) > 1)]
            between = "" if connects_again else chance.choice(choices)
            if between == "drop":
                talk.model.drop()
            elif between == "notice":
                talk.model.go_away()
            elif between == "rewind":
                del runs[chance.randrange(1, len(runs)) :]
                del said[2 * len(runs) :]
                talk.api.Rewind(session_id=talk.session_id, to_run_id=runs[-1].run_id)
            if between or connects_again:
                assert words_in(talk.history()) == said
        assert [text for _, text in talk.said()] == [entry.text for entry in said]
