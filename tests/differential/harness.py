"""Runs a case on both sides, and compares them."""

import difflib
import json
import multiprocessing
from contextlib import ExitStack, closing
from dataclasses import asdict

from runcontrol.result import Result
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.testing import Server
from tests.differential import unhosted
from tests.differential.record import TOOL_LOG, Outcome, Record, normalised
from tests.harness import ROOT, Api, answer, new_id
from tests.providers import StandIn


class Sides:
    """A RunControl server and a plain process, which have the same agents and call the same stand-in."""

    def __init__(self, module_name, names, folder):
        self._module_name, self._tool_log = module_name, folder / "tools.jsonl"
        with ExitStack() as stack:
            self.stand_in = stack.enter_context(StandIn())
            env = {**self.stand_in.env(), TOOL_LOG: str(self._tool_log)}
            self._process = stack.enter_context(
                multiprocessing.get_context("spawn").Pool(1, unhosted.prepare, [env])
            )
            path = ROOT / f"{module_name.replace('.', '/')}.py"
            self.server = stack.enter_context(Server(*(f"{path}:{name}" for name in names), env=env))
            self._api = Api(self.server.address)
            stack.enter_context(closing(self._api.channel))
            self.close = stack.pop_all().close

    def compare(self, name, turns, replies, *, stream, state=None, adjust=lambda body: body):
        """`state` is the session's at first. `adjust` takes from a request's body what must differ."""
        case = name, turns, state or {}, stream
        expected = self._record(self._run_unhosted, case, replies, adjust)
        hosted = self._record(self._run_hosted, case, replies, adjust)
        if difference := "\n".join(
            difflib.unified_diff(_lines(expected), _lines(hosted), "unhosted", "hosted", n=8, lineterm="")
        ):
            raise AssertionError(f"The hosted agent behaved differently:\n{difference}")
        return hosted

    def _record(self, run, case, replies, adjust):
        self._tool_log.write_text("")
        with self.stand_in.script(replies) as script:
            outcomes = run(*case)
        requests = [{"path": request.path, "body": adjust(request.body)} for request in script.requests]
        tools = [json.loads(line) for line in sorted(self._tool_log.read_text().splitlines())]
        return Record(requests, tools, outcomes)

    def _run_unhosted(self, *case):
        return self._process.apply(unhosted.run, [self._module_name, *case])

    def _run_hosted(self, name, turns, state, stream):
        session, interrupts, outcomes = new_id(), [], []
        self._api.CreateSession(session_id=session, agent=name, state_json=json.dumps(state))
        streaming = api.STREAMING_TOKENS if stream else api.STREAMING_MESSAGES
        for turn in turns:
            given = (
                {"text": turn}
                if isinstance(turn, str)
                else {"resume": [answer(each, turn) for each in interrupts]}
            )
            events = self._api.run(session, agent=name, streaming=streaming, **given)
            run, result = events.run, Result(pb.Run())
            result.add_events(events.events)
            interrupts = run.interrupts
            usage = run.usage.input_tokens, run.usage.output_tokens
            status = pb.RunStatus.Name(run.status).removeprefix("RUN_STATUS_").lower()
            outcomes.append(Outcome(result.text, result.output, self._api.state(session), usage, status))
        return outcomes


def _lines(record):
    """Comparing the JSON text keeps 1 apart from true, and gives a difference that is easy to read."""
    return json.dumps(normalised(asdict(record)), indent=1, ensure_ascii=False).splitlines()
