"""What a run gives its graph: a new turn, the answers to its interrupts, or nothing if it goes on."""

from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import blake2b
from operator import is_
from typing import Any

from langgraph.types import Command

from runcontrol_server.adapters.common.given import given_history
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.common.text import is_one_value
from runcontrol_server.adapters.langgraph import data_messages, interrupts, messages, state
from runcontrol_server.adapters.langgraph.calls import Calls
from runcontrol_server.adapters.langgraph.history import History
from runcontrol_server.adapters.langgraph.records import Shown
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import AgentError, Input, PastRun, Run, json_text


class Inputs:
    def __init__(self, run: Run, shape: Shape, recorder: Recorder, history: History) -> None:
        self._run = run
        self._shape = shape
        self._recorder = recorder
        self._history = history

    async def next(self, calls: Calls, is_first: bool) -> Any:
        """`is_first` unless an earlier attempt has begun with the same message or answers."""
        run, progress = self._run, self._recorder.thread.progress
        if is_first and not run.answers:
            return await self._fresh()
        if not progress.took_step and (results := interrupts.client_results(run)):
            return await self._update(results)
        resume = interrupts.resume_values(run, calls, progress.answered)
        update = await self._update([])
        if update and not is_first:
            self._history.update_position(update)
            update = None
        return Command(resume=resume or None, update=update or None) if resume or update else None

    async def _fresh(self) -> Any:
        run = self._run
        input, unheard = await self._with_steering()
        given = await given_history(run) if unheard and unheard[0].given else []
        if given and not self._shape.chat:
            raise AgentError("This graph has no messages channel, so it cannot take the session's history")
        if not self._shape.chat:
            await self._check_sender(input)
            await self._history.finish_turn()
            return self._json_input(input)
        own = await self._messages_in(input)
        repaired = await self._history.finish_turn()
        added = [message for entry in given for message in messages.given(entry)]
        for missed in await Repair(run, unheard).inputs():
            # A run whose messages were refused has failed, and said why.
            with suppress(AgentError):
                added += await self._messages_in(missed)
        fields = run.input.data if self._is_fields(run.input.data) else {}
        fields = {name: value for name, value in fields.items() if name != "messages"}
        return await self._update(added + own, repaired) | fields

    async def _with_steering(self) -> tuple[Input, list[PastRun]]:
        """The run's input joined to the steering messages before it, and the other unheard runs."""
        run, input = self._run, self._run.input
        unheard = list(run.past[self._recorder.thread.unheard : len(run.past) - len(run.attempts)])
        while unheard and unheard[-1].gave_way and not self._shape.reads_every_message:
            earlier = await run.input_of(unheard[-1])
            if not earlier or earlier.data is not None or input.data is not None:
                break
            text = "\n\n".join(earlier.texts + input.texts)
            input = replace(input, text=text, files=earlier.files + input.files)
            unheard.pop()
        return input, unheard

    async def _update(self, added: list[Any], repaired: tuple[list[Any], list[Any]] | None = None) -> Any:
        """The caller's state and tools, and messages. `repaired` is what `finish_turn` gave."""
        shape, shown = self._shape, self._recorder.thread.shown
        update = state.set_by_caller(self._run, shape, self._recorder)
        tools = [{**asdict(tool), "parameters": tool.parameters or {}} for tool in self._run.input.tools]
        digest = blake2b(json_text(tools).encode(), digest_size=12).digest()
        # A graph may use the channel for something else, so it is left alone until a caller gives tools.
        sets_tools = shape.takes_tools and bool(tools or "tools" in shown)
        retooled = sets_tools and shown.get("tools") != digest and bool(self._run.past)
        if sets_tools:
            update["tools"] = shape.overwrite("tools", tools)
            self._recorder.write(Shown({"tools": digest}))
        old, new = repaired or ([], [])
        if not repaired and (retooled or (added and shape.replaces and self._run.past)):
            old = new = await self._history.messages()
        if retooled:
            new = list(map(messages.without_bound_thinking, new))
        if len(new) < len(old) or not all(map(is_, old, new)) or (added and shape.replaces):
            update["messages"] = shape.overwrite("messages", new + added)
        elif appended := new[len(old) :] + added:
            update["messages"] = appended
        return update

    def _json_input(self, input: Input) -> Any:
        shape = self._shape
        if not is_one_value(input):
            raise AgentError("This graph has no messages channel, so it takes no files, nor text beside data")
        if not shape.inputs:
            return input.text if input.data is None else input.data
        fields = {} if input.data is None and not input.text else input.data
        if not self._is_fields(fields):
            keys = ", ".join(sorted(shape.inputs))
            raise AgentError(
                f"This graph has no messages channel. Give it data: a JSON object with any of {keys}"
            )
        return state.set_by_caller(self._run, shape, self._recorder) | fields

    def _is_fields(self, data: Any) -> bool:
        return isinstance(data, dict) and data.keys() <= self._shape.inputs

    async def _check_sender(self, input: Input) -> None:
        if input.untrusted and self._is_fields(input.data):
            await data_messages.check_only_users(input.data, self._shape, self._history)

    async def _messages_in(self, input: Input) -> list[Any]:
        """Those in its data, and then one of its text and files."""
        if not self._is_fields(input.data):
            return messages.from_user(input.texts, input.files)
        await self._check_sender(input)
        return data_messages.read(input.data, "messages") + messages.from_user([input.text], input.files)
