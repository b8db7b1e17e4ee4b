"""An app keeps its position. tests/conformance/test_steps.py has the cases of a single agent."""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1.run_control_pb2 import ON_BUSY_STEER
from tests.adapters.adk.conftest import ASKS
from tests.conformance.talk import custom, lines
from tests.conformance.test_steps import pause
from tests.harness import YES, answer, kind, new_id
from tests.providers import Call, Fail, Hold, HttpError, Output, Result, Say, Think, User

COMPLETED = pb.RUN_STATUS_COMPLETED


def work(label):
    return Call("work", {"label": label})


# What each agent replies, in turn.
PLANS = {
    "writer": [[Think("Hm."), work("write")], ["Draft."]],
    "editor": [[work("edit")], ["Edited."], [work("edit")], ["Edited again."]],
    "critic": [["Weak."], [Call("exit_loop")]],
    "left": [[work("left")], ["Left."]],
    "aside": [["Aside."]],
    "judge": [[Output({"answer": "fine", "score": 9})]],
    "boss": [
        [Call("clerk", {"request": "File it."})],
        [Call("oneshot", {"request": "Once."})],
        [Call("errand", {"request": "Fetch."})],
        [Call("transfer_to_agent", {"agent_name": "expert"})],
    ],
    "clerk": [[work("file")], ["Filed."]],
    "oneshot": [[work("once")], ["Done once."]],
    "errand": [[work("fetch")], [Call("finish_task", {"result": "fetched"})]],
    "expert": [[work("advise")], ["Advised."]],
    "worker": [[work("job")], ["Worked."]],
    "asked": [["Said."]],
    "actor": [["Cut."], ["Print."]],
}


class Turn:
    """One turn of an app, which may take several runs, and the model that all its agents call."""

    def __init__(self, talk, trace, plans=PLANS):
        self.talk, self.trace, self.plans = talk, str(trace), plans
        self.prompts = []
        self.streams = []
        # It is given the agent's name for each new prompt, and may give another reply.
        self.disturb = lambda name: None

    def reply(self, request):
        name = re.search(r"<(\w+)>", request.system)[1]
        entries = [entry for entry in request.entries if not isinstance(entry, Think)]
        shown = [
            {key: value for key, value in vars(entry).items() if key not in ("id", "signature")}
            for entry in entries
        ]
        prompt = f"{request.system} {shown}"
        is_new = prompt not in self.prompts
        self.prompts.append(prompt)
        if is_new and (other := self.disturb(name)):
            return other
        given = sum(isinstance(entry, Say | Call) for entry in entries)
        for reply in self.plans[name]:
            if given <= 0:
                return reply
            given -= sum(not isinstance(piece, Think | Hold) for piece in reply)
        return ["Nothing more."]

    def start(self, text="", **fields):
        self.streams.append(self.talk.start(text, settings_json=json.dumps({"trace": self.trace}), **fields))
        return self.streams[-1]

    def play(self, follow=lambda stream: stream.finish(), **input):
        """Proceeds until the turn is over, and gives its last run."""
        run = follow(self.start(**input or {"text": "Go."}))
        while run.status == pb.RUN_STATUS_CANCELLED or run.failure.code in ("WORKER_LOST", "PROVIDER_ERROR"):
            assert len(self.streams) < 60, run
            run = follow(self.start(proceed=True))
        return run

    def kill(self, name=""):
        # A call of that agent runs beside other steps, which a kill would leave in doubt.
        if name != "aside":
            os.kill(int(lines(f"{self.trace}.pid")[-1]), signal.SIGKILL)
            return [Hold()]
        return None

    def pause_at_once(self, stream):
        event = stream.until(
            lambda event: kind(event) in ("text_delta", "tool_call", "state_changed", "run_ended")
        )
        if kind(event) != "run_ended":
            self.talk.cancel(after_step=True)
        return stream.finish()

    def outcome(self, run):
        """All that must be as in an undisturbed turn, among it the prompts of the next one."""
        assert run.status == COMPLETED, run.failure
        said = Counter(
            (message.author, message.text)
            for message in self.talk.messages()
            if message.role == pb.ROLE_ASSISTANT and message.text and not message.incomplete
        )
        outcome = {
            "ran": Counter(lines(self.trace)),
            "said": said,
            "state": self.talk.state(),
            "output": json.loads(run.output_json or "null"),
        }
        self.disturb, self.plans = lambda name: [HttpError(400)], {}
        self.start("Next.").finish()
        # Parallel agents' replies come in either order.
        outcome["prompts"] = {
            "".join(sorted(prompt)) if "Aside." in prompt else prompt for prompt in self.prompts
        }
        return outcome


@pytest.fixture
def new_turn(talk_to, tmp_path):
    return lambda app, plans=PLANS: Turn(talk_to(app), tmp_path / new_id(), plans)


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.mark.parametrize("disturbance", ["kill", "pause"])
@pytest.mark.parametrize("app", ["sequence", "delegation", "flow", "custom"])
def test_an_app_that_is_stopped_at_every_step_ends_as_an_undisturbed_one(
    new_turn, stand_in, undisturbed, app, disturbance
):
    if app not in undisturbed:
        with stand_in.script((plain := new_turn(app)).reply):
            undisturbed[app] = plain.outcome(plain.play())
    with stand_in.script((turn := new_turn(app)).reply):
        if disturbance == "kill":
            turn.disturb = turn.kill
            run = turn.play()
        else:
            run = turn.play(turn.pause_at_once)
        assert len(turn.streams) > 1
        expected = undisturbed[app]
        if disturbance == "kill" and app == "sequence":
            # The callback before a model call runs again with it, on the same state.
            expected = expected | {"ran": expected["ran"] + Counter(["asked 1", "asked 2"])}
        assert turn.outcome(run) == expected


def test_a_tools_actions_and_memory_outlive_a_crash_in_its_sibling(new_turn, stand_in, path):
    word = new_id()
    boss = [[Call("wrap_up"), Call("wait_for_file", {"path": path})], [Call("memories", {"query": word})]]
    turn = new_turn("acting", {"boss": boss, "expert": [["Advised."]]})
    with stand_in.script(turn.reply) as script:
        stream = turn.start(f"Keep {word}")
        stream.until(lambda _: stream.of("custom") and stream.of("tool_result"))
        turn.kill()
        stream.until("run_continued")
        stream.until(custom("waiting"))
        Path(path).touch()
        assert (stream.finish().status, stream.text, len(script.requests)) == (COMPLETED, "Advised.", 2)
        assert (lines(turn.trace), turn.talk.state()) == (["wrapped 1"], {"wrapped": 1})
        assert [artifact.name for artifact in turn.talk.api.session(turn.talk.session).artifacts] == [
            "report"
        ]
        turn.plans = {"boss": [[Say("")] * 2, boss[1]]}
        turn.start("What was it?").finish()
    entries = script.requests[3].entries
    assert b"image/png" in script.requests[3].raw
    assert word in str([entry for entry in entries if isinstance(entry, Result)][-1].value)


def test_what_waits_for_an_answer_is_still_asked_after_a_pause(new_turn, stand_in, path):
    guarded = Call("guarded", {"path": path, "line": "a"})
    hold = Hold()
    plans = {
        "left": [[Call("start_job")], [hold, work("left")], ["Started."]],
        "right": [[guarded], ["Guarded."]],
    }
    with stand_in.script((turn := new_turn("asking", plans)).reply):
        stream = turn.start("Go.")
        assert hold.reached.wait(30)
        pause(turn.talk, stream, hold.release)
        run = turn.play(proceed=True)
        assert (run.status, lines(turn.trace)) == (ASKS, ["job", "left 1"])
        asked = {interrupt.reason: interrupt for interrupt in run.interrupts}
        answers = [answer(asked["tool_call"], YES), answer(asked["adk:long_running"], {"status": "done"})]
        assert turn.play(turn.pause_at_once, resume=answers).status == COMPLETED
    assert (lines(turn.trace).count("job"), lines(path)) == (1, ["a"])
    assert "done" in "".join(turn.prompts)


@pytest.mark.parametrize(
    ("app", "failing", "work"),
    [("delegation", "clerk", "file 1"), ("flow", "asked", "rounds 3")],
)
def test_proceed_after_a_providers_error_goes_on_where_it_happened(new_turn, stand_in, app, failing, work):
    with stand_in.script((turn := new_turn(app)).reply):
        turn.disturb = lambda name: [HttpError(400)] if name == failing else None
        assert (turn.play().status, len(turn.streams) > 1) == (COMPLETED, True)
    assert lines(turn.trace).count(work) == 1


def test_a_node_that_is_cut_off_as_it_asks_leaves_one_question(talk_to):
    talk = talk_to("questioning")
    (question,) = talk.ask("Go.")
    assert talk.run(resume=[answer(question, "this")]).run.output_json == '"this"'


def test_proceed_asks_again_after_an_error_that_adk_takes_for_a_reply(new_turn, stand_in):
    with stand_in.script([["Half", Fail(400)], ["Whole."]]):
        assert (turn := new_turn("responses")).play().status == COMPLETED
    assert turn.streams[-1].text == "Whole."


def test_each_steering_message_passes_the_plugins_once(new_turn, stand_in):
    hold = Hold()
    turn = new_turn("delegation", {"boss": [[hold, work("a")], ["Done."]]})
    with stand_in.script(turn.reply) as script:
        turn.start("Go")
        assert hold.reached.wait(30)
        turn.disturb = lambda name: turn.kill()
        for text in "Staging", "Hurry":
            turn.start(text, on_busy=ON_BUSY_STEER).until("run_accepted")
        hold.release()
        assert turn.streams[-1].finish().continuations == 1
        turn.disturb = lambda name: None
        turn.start("Next").finish()
    texts = [entry.text for entry in script.requests[-1].entries if isinstance(entry, User)]
    assert (texts, lines(turn.trace)) == (["Go!", "Staging!", "Hurry!", "Next!"], ["screened"] * 4)


@pytest.mark.parametrize(("app", "cause"), [("charging", "custom agent 'till'"), ("fickle", "did not take")])
def test_a_custom_agent_that_cannot_find_its_position_fails_and_repeats_nothing(
    new_turn, stand_in, app, cause
):
    with stand_in.script((turn := new_turn(app)).reply):
        turn.disturb = lambda name: turn.kill() if len(turn.prompts) == 2 else None
        assert cause in turn.play().failure.message
    assert lines(turn.trace) == (["charged", "write 1"] if app == "charging" else ["write 1"])


def test_an_app_whose_root_is_a_custom_agent_continues_only_if_it_is_marked(talk_to):
    assert [agent.name for agent in talk_to("").api.ListAgents().agents if not agent.can_continue] == [
        "discreet"
    ]
