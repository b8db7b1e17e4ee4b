"""The tool calls of unfinished nodes, which make them again when the graph resumes or goes on."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runcontrol_server.adapters.langgraph.nodes import current_node
from runcontrol_server.adapters.langgraph.records import Made
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import (
    Run,
    json_text,
)


@dataclass(eq=False)
class Call:
    ns: str
    id: str
    name: str
    args: Any
    author: str
    # The answers to its own `interrupt()` calls, and the numbers that its subgraphs have in the node.
    answers: list[Any] = field(default_factory=list)
    subgraphs: list[int] = field(default_factory=list)
    # One value, once it has returned.
    output: list[Any] = field(default_factory=list)
    # The id that a model gave it, if one asked for it.
    model_id: str = ""
    returns_directly: bool = False
    # The parts of the exception that it raised.
    error: list[Any] = field(default_factory=list)
    # `output` is as middleware left it.
    checked: bool = False
    # It has returned a value that cannot be stored.
    lost: bool = False
    # It has raised an interrupt, and so expects to run again.
    asks: bool = False


class KeptCalls:
    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._recorder = recorder
        self.calls = _unfinished(run, recorder)
        # Those that their node has yet to make again.
        self._earlier = list(self.calls)

    def of_node(self, ns: str) -> list[Call]:
        return [call for call in list(self.calls) if call.ns == ns]

    def forget(self, ns: str) -> None:
        for call in self.of_node(ns):
            self.calls.remove(call)

    def claim(self, ns: str, name: str, model_id: str, args: Any) -> Call | None:
        """The earlier call that this one repeats. A node that also calls the model gets new ids."""
        with self._recorder.lock:
            if not (alike := [call for call in self._earlier if (call.ns, call.name) == (ns, name)]):
                return None
            found = [call for call in alike if model_id and model_id in (call.id, call.model_id)]
            if not found:
                forms = args, json.loads(json_text(args))
                found = [call for call in alike if call.args in forms]
            if found:
                self._earlier.remove(found[0])
            return found[0] if found else None

    def checked_output(self, model_id: str) -> list[Any]:
        """What middleware made of this call in an earlier attempt, if anything. It must not do so twice."""
        node = current_node.get()
        with self._recorder.lock:
            for call in self._earlier:
                if (
                    call.checked
                    and call.output
                    and node
                    and (call.ns, call.model_id) == (node.home, model_id)
                ):
                    self._earlier.remove(call)
                    return call.output
        return []

    def record(self, call: Call, **ending: Any) -> bool:
        """`ending` has the fields that a later attempt is to give the call. Tells whether they are stored."""
        with self._recorder.lock:
            encode, is_whole = self._recorder.codec.encode, True
            try:
                encoded = encode(ending) if ending else None
            except (TypeError, ValueError, RecursionError):
                # Without its exception, a call that failed still has the ledger's result.
                encoded, is_whole = encode({"lost": "error" not in ending}), False
            made = Made(call.ns, call.id, call.model_id, call.returns_directly, list(call.subgraphs), encoded)
            self._recorder.write(made)
            return is_whole

    def dump(self) -> list[bytes]:
        """For the run that resumes a pause."""
        dumped = []
        for call in self.calls:
            # A node may call a tool for a value that cannot be stored. It must then call it again.
            with suppress(TypeError):
                dumped.append(self._recorder.codec.dump(vars(call)))
        return dumped


def _unfinished(run: Run, recorder: Recorder) -> list[Call]:
    """The calls of the nodes that a pause or an earlier attempt left."""
    made = {call.id: call for past in run.attempts for each in past.messages for call in each.tool_calls}
    made |= {answer.call.id: answer.call for answer in run.answers if answer.call}
    progress, decode = recorder.thread.progress, recorder.codec.decode
    calls = [Call(**decode(data)) for data in progress.pause.calls]
    paused = {(call.ns, call.id): call for call in calls}
    for entry in (entry for entries in progress.calls.values() for entry in entries.values()):
        if not (call := paused.get((entry.ns, entry.id))):
            if not (known := made.get(entry.id)):
                continue
            calls.append(call := Call(entry.ns, entry.id, known.name, known.args, known.author))
        call.model_id, call.subgraphs = entry.model_id, list(entry.subgraphs)
        vars(call).update(decode(entry.ending) if entry.ending else {})
    return calls
