"""One run of a graph."""

from contextlib import aclosing, closing, suppress
from itertools import takewhile
from operator import is_
from typing import Any

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, INTERRUPT
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.langgraph import history, interrupts, messages, state
from runcontrol_server.adapters.langgraph.calls import Call, Calls, current_calls
from runcontrol_server.adapters.langgraph.drafts import Drafts
from runcontrol_server.adapters.langgraph.saver import LedgerSaver
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.speech import Listener
from runcontrol_server.adapters.langgraph.thread import Ended, Journal, Shown
from runcontrol_server.agent import AgentError, Input, Run


def run_config(run: Run) -> RunnableConfig:
    return {"configurable": {"thread_id": run.session_id, "user_id": run.user_id}}


class GraphRun:
    def __init__(self, run: Run, shape: Shape) -> None:
        self._run = run
        self._shape = shape
        self._graph = shape.graph
        # The graph's own checkpointer stores nothing, but its serialiser may encrypt or allow types.
        serde = getattr(self._graph.checkpointer, "serde", BaseCheckpointSaver.serde)
        self._journal = journal = Journal.of(run, serde)
        self._saver = LedgerSaver(journal, run.session_id)
        self._config = run_config(run)
        self._config["configurable"][CONFIG_KEY_CHECKPOINTER] = self._saver
        ended = journal.thread.ended
        kept = [journal.codec.decode(it) for it in ended.calls] if run.answers and ended else []
        self._calls = Calls(run, shape.agent_name, [Call(**it) for it in kept])

    async def play(self, context: Any) -> None:
        run, journal, calls = self._run, self._journal, self._calls
        input = await (self._resumed() if run.answers else self._fresh())
        current_calls.set(calls)
        with closing(Drafts(run)) as drafts:
            paused, values = await self._stream(input, context, Listener(run, journal, calls, drafts))
        await calls.settle()
        if paused:
            interrupts.ask(run, self._graph, calls)
        elif not self._shape.chat:
            run.set_output(to_jsonable_python(values))
        else:
            self._say_direct_results(values)
            if run.input.tools:
                paused = interrupts.ask_client(run, await history.messages_of(self._shape, self._config))
        with journal.lock:
            journal.write(Ended(paused, self._kept_calls() if paused else []))

    def _say_direct_results(self, values: Any) -> None:
        """A tool with `return_direct` ends the graph, and its result is the answer."""
        written = list(messages.written(values)) if self._calls.direct else []
        last = takewhile(lambda it: isinstance(it, ToolMessage), reversed(written))
        for it in reversed(list(last)):
            if isinstance(it, ToolMessage) and it.tool_call_id in self._calls.direct:
                self._run.end_message(it.text)

    def _kept_calls(self) -> list[bytes]:
        kept = []
        for call in self._calls.kept:
            # A node may call a tool for a value that cannot be stored. It must then call it again.
            with suppress(TypeError):
                kept.append(self._journal.codec.dump(vars(call)))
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
                elif ns:
                    continue
                elif isinstance(data, dict) and INTERRUPT in data:
                    paused = True
                elif mode == "values":
                    values = data
                    state.show(run, self._shape, self._journal, data)
                elif self._shape.chat:
                    self._take_output(data)
        return paused, values

    def _take_output(self, updates: dict[str, Any]) -> None:
        """The channel keeps its value from turn to turn, so only a write to it counts."""
        for update in updates.values():
            for it in update if isinstance(update, list) else [update]:
                if isinstance(it, dict) and it.get("structured_response") is not None:
                    self._run.set_output(to_jsonable_python(it["structured_response"]))

    async def _resumed(self) -> Any:
        given = self._given()
        if results := interrupts.client_results(self._run):
            old = await history.messages_of(self._shape, self._config) if self._shape.replaces else []
            return given | {"messages": old + results}
        resume = interrupts.resume_values(self._run, self._calls)
        return Command(resume=resume or None, update=given or None) if resume or given else None

    async def _fresh(self) -> Any:
        run, shape, thread = self._run, self._shape, self._journal.thread
        old: list[Any] = []
        new: list[Any] = []
        if thread.unheard and (thread.ended is None or thread.ended.paused):
            old, new = await history.finish_turn(run, shape, self._journal, self._saver, self._config)
        elif shape.replaces and run.past:
            old = new = await history.messages_of(shape, self._config)
        if not shape.chat:
            return self._json_input()
        missed = await Repair(run, run.past[thread.unheard :]).inputs()
        new = new + [self._user_message(it) for it in (*missed, run.input)]
        appends = not shape.replaces and all(map(is_, old, new))
        fields = run.input.data if self._is_fields(run.input.data) else {}
        update = new[len(old) :] if appends else shape.overwrite("messages", new)
        return self._given() | fields | {"messages": update}

    def _json_input(self) -> Any:
        input, shape = self._run.input, self._shape
        if not shape.inputs:
            return input.text if input.data is None else input.data
        fields = {} if input.data is None and not input.text and not input.files else input.data
        if not self._is_fields(fields):
            keys = ", ".join(sorted(shape.inputs))
            raise AgentError(
                f"This graph has no messages channel. Give it data: a JSON object with any of {keys}"
            )
        return self._given() | fields

    def _is_fields(self, data: Any) -> bool:
        return isinstance(data, dict) and data.keys() <= self._shape.inputs - {"messages"}

    def _user_message(self, input: Input) -> HumanMessage:
        data = "" if input.data is None or self._is_fields(input.data) else messages.as_text(input.data)
        return messages.user_message([input.text, data], input.files)

    def _given(self) -> dict[str, Any]:
        given = state.set_by_caller(self._run, self._shape, self._journal)
        # A graph may use the channel for something else, so it is left alone until a caller gives tools.
        if self._shape.takes_tools and (self._run.input.tools or "tools" in self._journal.thread.shown):
            self._journal.write(Shown({"tools": b""}))
            tools = [
                {"name": it.name, "description": it.description, "parameters": it.parameters or {}}
                for it in self._run.input.tools
            ]
            given["tools"] = self._shape.overwrite("tools", tools)
        return given
