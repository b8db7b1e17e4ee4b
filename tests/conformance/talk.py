"""One session with a scripted agent, and the checks that hold for every prompt and ledger."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1.run_control_pb2 import ON_CRASH_FAIL
from tests.conformance.script import script
from tests.harness import Api, new_id

SUCCEEDED, FAILED = pb.TOOL_OUTCOME_SUCCEEDED, pb.TOOL_OUTCOME_FAILED
NOT_RUN, UNKNOWN = pb.TOOL_OUTCOME_NOT_RUN, pb.TOOL_OUTCOME_UNKNOWN


def call(tool, /, **args):
    return ["call", tool, args]


def custom(name):
    return lambda event: event.custom.name == name


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def reports(stream):
    """The entries and the tools of each prompt that the run gave its model."""
    return stream.model_calls.reports()


def last_prompt(stream):
    entries = reports(stream)[-1]["entries"]
    check_pairs(entries)
    return entries


def check_pairs(prompt):
    """What model providers demand: each call is made once, and answered once before anything is said."""
    waiting, seen, answering = set(), set(), False
    for kind, first, *_ in prompt:
        if kind == "result":
            assert first in waiting, f"a result without an open call: {prompt}"
            waiting.remove(first)
        else:
            assert not (waiting and (answering or kind == "user")), f"a call without a result: {prompt}"
        if kind == "call":
            assert first not in seen, f"a call is repeated: {prompt}"
            waiting.add(first)
            seen.add(first)
        answering = kind == "result"
    assert not waiting, f"a call without a result: {prompt}"


def said(prompt, role="assistant"):
    return [entry[1] for entry in prompt if entry[0] == role]


def results(prompt):
    """The text of each result that the model sees, in the order of the calls."""
    return [json.dumps(entry[2]) for entry in sorted(entry for entry in prompt if entry[0] == "result")]


def outcomes(stream):
    """By the tool's name, for a run that calls no tool twice."""
    names = {made.tool_call_id: made.name for made in stream.of("tool_call")}
    return {names[result.tool_call_id]: result.outcome for result in stream.of("tool_result")}


def until_all(stream, *conditions):
    """Reads until each is true of the stream. Frameworks order a tool's events and a model's differently."""
    while not all(condition(stream) for condition in conditions):
        stream.until(lambda event: True)


def until_text(stream, text):
    """An adapter may keep white space back until it knows that more follows."""
    until_all(stream, lambda _: stream.text.strip() == text.strip())


def has(name, times=1):
    return lambda stream: sum(event.name == name for event in stream.of("custom")) >= times


class Talk:
    """`player` is the `Player` that the agent's client calls."""

    def __init__(self, api, player, session=""):
        self.api = api
        self.session = session or new_id()
        self.player = player

    def start(self, text="", **fields):
        # Kept, since gRPC cancels a call that is collected.
        self._stream = self.follow(lambda: self.api.start(self.session, text, **fields), text)
        return self._stream

    def follow(self, start, text=""):
        """Gives the stream of the run that `start()` begins, ready for `reports`."""
        model_calls = self.player.watch(text)
        stream = start()
        stream.model_calls = model_calls
        return stream

    def until_model_hangs(self, stream):
        """Waits for a script's "hang", and gives its `Hold`."""
        return stream.model_calls.until_held()

    def kill_in_a_reply(self, actions, text):
        """Starts a run, and kills its worker once the model has done the actions and said the text."""
        # The tool returns at once, having reported its process.
        stream = self.start(
            script([call("wait_for_file", path=__file__)], [*actions, ["hang"]]), on_crash=ON_CRASH_FAIL
        )
        worker = int(stream.until(custom("waiting")).custom.value_json)
        self.until_model_hangs(stream)
        until_text(stream, text)
        os.kill(worker, signal.SIGKILL)
        return stream

    def find_worker(self):
        """Runs a turn, and gives the process that the session's next run will have too."""
        stream = self.run(script([call("wait_for_file", path=__file__)]))
        return int(stream.of("custom")[0].value_json)

    def run(self, text="", expect=pb.RUN_STATUS_COMPLETED, **fields):
        stream = self.follow(lambda: self.api.run(self.session, text, **fields), text)
        stream.model_calls.end()
        assert expect in (None, stream.run.status), stream.run
        return stream

    def ask(self, text, **fields):
        """Gives the interrupts of a run that must end with some."""
        return list(self.run(text, pb.RUN_STATUS_INPUT_REQUIRED, **fields).run.interrupts)

    def cancel(self, **fields):
        return self.api.Cancel(session_id=self.session, **fields)

    def rewind(self, **fields):
        return self.api.Rewind(session_id=self.session, **fields).rewound

    def fork(self, **fields):
        forked = self.api.ForkSession(session_id=self.session, **fields).session
        return type(self)(self.api, self.player, forked.session_id)

    def reconnected(self, address):
        """On a new channel, which does not wait out the old one's back-off."""
        return type(self)(Api(address, self.api.agent), self.player, self.session)

    def state(self):
        return self.api.state(self.session)

    def messages(self):
        return self.api.messages(self.session)

    def next_prompt(self, repeats=False):
        """Runs a turn, which must work, and gives its prompt. The ledger must pair every call too.

        `repeats` allows for a call that a run which proceeded has made again.
        """
        stream = self.run("next")
        assert stream.text == "ok"
        messages = self.messages()
        calls = Counter(made.tool_call_id for message in messages for made in message.tool_calls)
        answers = Counter(
            message.tool_result.tool_call_id for message in messages if message.role == pb.ROLE_TOOL
        )
        assert calls == answers
        assert repeats or set(calls.values()) <= {1}
        return last_prompt(stream)
