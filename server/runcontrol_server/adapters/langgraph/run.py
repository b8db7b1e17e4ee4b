"""One run of a graph."""

import asyncio
from contextlib import aclosing
from itertools import takewhile
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tracers.langchain import get_client
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, INTERRUPT
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.state import CompiledStateGraph
from langsmith.utils import tracing_is_enabled
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.common.lasting import lasting
from runcontrol_server.adapters.langgraph import interrupts, messages, state
from runcontrol_server.adapters.langgraph.calls import Calls, current_calls
from runcontrol_server.adapters.langgraph.checks import expects_no_checks
from runcontrol_server.adapters.langgraph.history import History
from runcontrol_server.adapters.langgraph.inputs import Inputs
from runcontrol_server.adapters.langgraph.listener import Listener, TokenListener
from runcontrol_server.adapters.langgraph.nodes import Nodes, current_nodes
from runcontrol_server.adapters.langgraph.records import Began, Ended
from runcontrol_server.adapters.langgraph.saver import Halted, LedgerSaver
from runcontrol_server.adapters.langgraph.settings import run_config
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.speech import Speech
from runcontrol_server.adapters.langgraph.stores.index import graphs_loop
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import AgentError, PastRun, ProviderError, Run, RunStopped, encodable


class GraphRun:
    def __init__(self, run: Run, shape: Shape) -> None:
        self._run = run
        self._shape = shape
        self._graph = shape.graph
        # The graph's own checkpointer stores nothing, but its serialiser may encrypt or allow types.
        serde = getattr(self._graph.checkpointer, "serde", BaseCheckpointSaver.serde)
        self._recorder = recorder = Recorder.of(run, serde)
        saver = LedgerSaver(recorder, run.session_id, isinstance(self._graph, CompiledStateGraph))
        self._config = run_config(run)
        self._config["configurable"][CONFIG_KEY_CHECKPOINTER] = saver
        self._history = History(run, shape, recorder, saver, self._config)
        self._progress = recorder.thread.progress
        self._speech = Speech(run, shape, recorder)
        self._calls = Calls(run, recorder, self._speech)
        self._nodes = Nodes(run, recorder, saver, self._speech)

    async def play(self, context: Any) -> None:
        run, calls, speech = self._run, self._calls, self._speech
        is_first = self._begin()
        input = await Inputs(run, self._shape, self._recorder, self._history).next(calls, is_first)
        if tracing_is_enabled():
            # LangSmith's client has a thread that exports the traces of all the worker's runs.
            lasting(get_client)
        current_calls.set(calls)
        current_nodes.set(self._nodes)
        graphs_loop.set(asyncio.get_running_loop())
        expects_no_checks.set(run.streams_tokens and not self._shape.checks_replies)
        listener = (TokenListener if run.streams_tokens else Listener)(run, speech, calls, self._nodes)
        try:
            paused, values = await self._stream(input, context, listener)
            self._nodes.check()
            await calls.settle()
        except BaseException as error:
            speech.cut_off(raised=isinstance(error, Exception))
            if error is listener.file_refusal:
                raise ProviderError(code="REQUEST_REFUSED") from error
            # LangChain makes this a kind of model error, which would be blamed on the provider.
            if type(error).__name__ == "PIIDetectionError":
                raise AgentError("The agent's PIIMiddleware blocked a message") from None
            raise
        withheld = speech.finish(paused)
        await calls.fail_malformed()
        if paused:
            interrupts.ask(run, self._shape, calls)
        elif not self._shape.chat:
            run.set_output(to_jsonable_python(encodable(values)))
        elif run.input.tools:
            paused = interrupts.ask_client(run, await self._history.messages())
        # `create_agent` closes malformed calls by itself. An earlier attempt's are not known here.
        open_calls = bool(calls.malformed or not is_first) and self._shape.speakers[()].model_node != "model"
        with self._recorder.lock, run.together():
            if self._shape.chat and not (paused or self._progress.finished):
                self._say_direct_results(values)
            self._recorder.write(Ended(paused, calls.kept.dump() if paused else [], withheld, open_calls))

    def _begin(self) -> bool:
        """Tells whether the graph has yet to be given the run's message or answers."""
        is_first = not self._progress.began
        took_input = self._recorder.thread.unheard == len(self._run.past)
        if is_first and any(_is_too_old(attempt, took_input) for attempt in self._run.attempts):
            raise AgentError(
                "This turn was stored by an earlier version of RunControl, which did not keep a graph's "
                "position, so it cannot go on. Send a new message"
            )
        with self._run.together():
            if is_first:
                self._recorder.write(Began())
            self._speech.restore(is_first)
        return is_first

    def _say_direct_results(self, values: Any) -> None:
        """A tool with `return_direct` ends the graph, and its result is the answer."""
        written = list(messages.written(values)) if self._progress.direct else []
        last = takewhile(lambda message: isinstance(message, ToolMessage), reversed(written))
        for result in reversed(list(last)):
            if isinstance(result, ToolMessage) and result.tool_call_id in self._progress.direct:
                self._run.end_message(result.text)

    async def _stream(self, input: Any, context: Any, listener: Listener) -> tuple[bool, Any]:
        """Gives whether the graph paused, and its last output."""
        run, paused, values = self._run, False, None
        parts: Any = self._graph.astream(
            input,
            {**self._config, "callbacks": [listener]},
            context=context,
            stream_mode=["values", "updates", "custom"],
            output_keys=self._graph.output_channels,
            subgraphs=True,
            # A step is then recorded before the next one's tools are admitted.
            durability="sync",
        )
        has_output = self._shape.chat and self._progress.has_written("structured_response")
        try:
            async with aclosing(parts):
                async for ns, mode, data in parts:
                    if mode == "custom":
                        run.emit("langgraph:custom", data)
                    elif ns:
                        continue
                    elif isinstance(data, dict) and INTERRUPT in data:
                        paused = True
                    elif mode == "values":
                        values = data
                        self._speech.conversation = messages.list_in(data)
                        state.show(run, self._shape, self._recorder, data)
                    elif self._shape.chat:
                        self._take_output(data)
        except Halted:
            # The stop's reason comes a moment after the stop.
            await run.signal.wait_async()
            raise RunStopped from None
        if has_output:
            self._take_output({"an earlier attempt": values})
        return paused, values

    def _take_output(self, updates: dict[str, Any]) -> None:
        """The channel keeps its value from turn to turn, so only a write to it counts."""
        for writes in updates.values():
            for update in writes if isinstance(writes, list) else [writes]:
                if isinstance(update, dict) and update.get("structured_response") is not None:
                    self._run.set_output(to_jsonable_python(encodable(update["structured_response"])))


def _is_too_old(attempt: PastRun, took_input: bool) -> bool:
    """For an attempt with no `Began`. An `@entrypoint` could make calls before its input counted as taken."""
    return bool(attempt.records) and (took_input or any(message.tool_calls for message in attempt.messages))
