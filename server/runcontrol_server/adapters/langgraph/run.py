"""One run of a graph."""

from contextlib import aclosing, suppress
from itertools import takewhile
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tracers.langchain import get_client
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, INTERRUPT
from langgraph.checkpoint.base import BaseCheckpointSaver
from langsmith.utils import tracing_is_enabled
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.common.lasting import lasting
from runcontrol_server.adapters.langgraph import interrupts, messages, state
from runcontrol_server.adapters.langgraph.calls import Call, Calls, current_calls
from runcontrol_server.adapters.langgraph.checks import expects_no_checks
from runcontrol_server.adapters.langgraph.history import History
from runcontrol_server.adapters.langgraph.inputs import Inputs
from runcontrol_server.adapters.langgraph.listener import Listener, TokenListener
from runcontrol_server.adapters.langgraph.saver import LedgerSaver
from runcontrol_server.adapters.langgraph.settings import run_config
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.speech import Speech
from runcontrol_server.adapters.langgraph.thread import Ended, Recorder
from runcontrol_server.agent import AgentError, ProviderError, Run, encodable


class GraphRun:
    def __init__(self, run: Run, shape: Shape) -> None:
        self._run = run
        self._shape = shape
        self._graph = shape.graph
        # The graph's own checkpointer stores nothing, but its serialiser may encrypt or allow types.
        serde = getattr(self._graph.checkpointer, "serde", BaseCheckpointSaver.serde)
        self._recorder = recorder = Recorder.of(run, serde)
        saver = LedgerSaver(recorder, run.session_id)
        self._config = run_config(run)
        self._config["configurable"][CONFIG_KEY_CHECKPOINTER] = saver
        self._history = History(run, shape, recorder, saver, self._config)
        pause = (run.answers and recorder.thread.ended) or Ended(False, [])
        self._speech = Speech(run, shape, recorder, pause.withheld)
        earlier = [Call(**recorder.codec.decode(call)) for call in pause.calls]
        self._calls = Calls(run, shape.agent_name, earlier, self._speech.before_call)

    async def play(self, context: Any) -> None:
        run, calls, speech = self._run, self._calls, self._speech
        inputs = Inputs(run, self._shape, self._recorder, self._history)
        input = await (inputs.resumed(calls) if run.answers else inputs.fresh())
        if tracing_is_enabled():
            # LangSmith's client has a thread that exports the traces of all the worker's runs.
            lasting(get_client)
        current_calls.set(calls)
        expects_no_checks.set(run.streams_tokens and not self._shape.checks_replies)
        listener = (TokenListener if run.streams_tokens else Listener)(run, speech, calls)
        try:
            paused, values = await self._stream(input, context, listener)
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
        else:
            self._say_direct_results(values)
            if run.input.tools:
                paused = interrupts.ask_client(run, await self._history.messages())
        # `create_agent` closes malformed calls by itself, at its next model call.
        open_calls = bool(calls.malformed) and self._shape.speakers[()].model_node != "model"
        with self._recorder.lock:
            self._recorder.write(Ended(paused, self._kept_calls() if paused else [], withheld, open_calls))

    def _say_direct_results(self, values: Any) -> None:
        """A tool with `return_direct` ends the graph, and its result is the answer."""
        written = list(messages.written(values)) if self._calls.direct else []
        last = takewhile(lambda message: isinstance(message, ToolMessage), reversed(written))
        for result in reversed(list(last)):
            if isinstance(result, ToolMessage) and result.tool_call_id in self._calls.direct:
                self._run.end_message(result.text)

    def _kept_calls(self) -> list[bytes]:
        kept = []
        for call in self._calls.kept:
            # A node may call a tool for a value that cannot be stored. It must then call it again.
            with suppress(TypeError):
                kept.append(self._recorder.codec.dump(vars(call)))
        return kept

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
        async with aclosing(parts):
            async for ns, mode, data in parts:
                if mode == "custom":
                    run.emit("langgraph:custom", data)
                    continue
                if mode == "updates" and data.get("__metadata__", {}).get("cached"):
                    self._take_cached(ns, data)
                if ns:
                    continue
                if isinstance(data, dict) and INTERRUPT in data:
                    paused = True
                elif mode == "values":
                    values = data
                    self._speech.conversation = messages.list_in(data)
                    state.show(run, self._shape, self._recorder, data)
                elif self._shape.chat:
                    self._take_output(data)
        return paused, values

    def _take_cached(self, graph_ns: tuple[str, ...], updates: dict[str, Any]) -> None:
        """A node whose writes come from the graph's cache does not run, so the listener hears nothing."""
        for name in updates.keys() - {"__metadata__"}:
            ns = "|".join((*graph_ns, name))
            self._speech.begin_node(ns, self._calls.author({"langgraph_checkpoint_ns": ns}), None)
            self._speech.end_node(ns, updates[name])

    def _take_output(self, updates: dict[str, Any]) -> None:
        """The channel keeps its value from turn to turn, so only a write to it counts."""
        for writes in updates.values():
            for update in writes if isinstance(writes, list) else [writes]:
                if isinstance(update, dict) and update.get("structured_response") is not None:
                    self._run.set_output(to_jsonable_python(encodable(update["structured_response"])))
