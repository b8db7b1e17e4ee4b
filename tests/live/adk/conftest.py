"""What the tests of ADK's live calls share. One server serves them all."""

from functools import cache
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import ROOT, Api, eventually, new_id
from tests.live.support import Call
from tests.providers import User
from tests.providers.live import LiveStandIn, Turns

AGENTS = Path(__file__).with_name("agents.py")
NAMES = (
    "voice",
    "older",
    "team",
    "stages",
    "flow",
    "guarded",
    "masked",
    "cascade",
    "brief",
    "text_only",
    "looping",
)
COMPLETED, CANCELLED, FAILED = pb.RUN_STATUS_COMPLETED, pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_FAILED
MANUAL = {"live": {"realtime_input_config": {"automatic_activity_detection": {"disabled": True}}}}


class _StandIn(LiveStandIn):
    def accept(self):
        while '"brief"' in (model := super().accept()).reader.system:
            pass
        return model


def serve(stand_in, *options, names=NAMES):
    env = {**stand_in.env(), "PYTHONPATH": str(ROOT)}
    return Server(*(f"{AGENTS}:{name}" for name in names), "--http", "127.0.0.1:0", *options, env=env)


@pytest.fixture(scope="package")
def live_api():
    with _StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def stand_in(live_api):
    """A test fails if the provider refused anything."""
    yield live_api
    live_api.unaccepted()
    live_api.failures.clear()
    refusals, live_api.refusals = live_api.refusals, []
    assert not refusals, refusals


@pytest.fixture(scope="package")
def adk_server(live_api):
    with serve(live_api) as server:
        yield server


class Line:
    """Both ends of a call: the caller's, and that of the model's latest connection."""

    def __init__(self, server, stand_in, agent, session_id="", **options):
        self._server = server
        self.api, self.stand_in = _api(server.address), stand_in
        self.agent, self.session_id = agent, session_id or new_id()
        self.call = Call(self.api, self.session_id, agent=agent, **options)

    def __enter__(self):
        self.call.__enter__()
        self.accept()
        return self

    def __exit__(self, *_):
        self.call.__exit__()
        if self._server.process.poll() is None:
            wait_until_over(self.api, self.session_id)

    def accept(self):
        self.model = self.stand_in.accept()
        return self.model

    def ask(self, text):
        self.call.send(text=text)
        assert self.model.next() == Turns([User(text)])

    def answer(self, text):
        """Gives the ended run."""
        self.model.speak(text)
        self.model.complete()
        return self.call.until("run_ended")

    def exchange(self, question, answer):
        self.ask(question)
        return self.answer(answer)

    def history(self):
        """What the model's next connection is told, which it must not be made to answer."""
        turns = self.accept().next()
        assert not turns.complete
        return turns.entries

    def said(self):
        return [(message.author, message.text) for message in self.messages() if message.text]

    def messages(self):
        return self.api.messages(self.session_id)

    def text_run(self):
        """What the model is told in an ordinary run, once the call is over."""
        self.call.hang_up()
        with self.stand_in.text.script([["In writing."]]) as script:
            assert self.api.run(self.session_id, "And now?", agent=self.agent).run.status == COMPLETED
        return script.requests[0].entries[:-1]


def wait_until_over(api, session_id):
    """Or the next test could take a connection of this call for its own."""
    eventually(lambda: not api.session(session_id).live)


@cache
def _api(address):
    return Api(address)


@pytest.fixture
def line(adk_server, stand_in):
    return lambda agent="voice", *rest, **options: Line(adk_server, stand_in, agent, *rest, **options)


@pytest.fixture(autouse=True)
def show_log(adk_server):
    """Pytest shows it if the test fails."""
    before = len(adk_server.log)
    yield
    print(adk_server.log[before:])
