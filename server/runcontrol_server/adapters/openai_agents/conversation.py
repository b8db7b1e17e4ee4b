"""One call of the SDK's runner: the served agent's, or that of an agent which runs inside it."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from agents import Agent, FunctionTool, Handoff, ModelResponse, RunConfig, RunItem, ToolCallOutputItem
from agents.run import CallModelData, CallModelInputFilter, ModelInputData

from runcontrol_server.adapters.openai_agents import items, usage
from runcontrol_server.adapters.openai_agents.calls import Calls, client_tool
from runcontrol_server.adapters.openai_agents.copies import Copies, hooks_of, named
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.adapters.openai_agents.replay import Replay
from runcontrol_server.agent import AgentError, Document, Run, RunStopped, ToolUse, clone

_TEXT = {"response.output_text.delta", "response.refusal.delta"}
_REASONING = {"response.reasoning_text.delta", "response.reasoning_summary_text.delta"}
_LAST = {"response.completed", "response.incomplete"}


@dataclass
class Shared:
    """What a run's conversations have in common."""

    run: Run
    document: Document
    calls: Calls
    save_context: Callable[[], None]
    # The agents' own tools, by the agent's name and the tool's.
    tools: dict[tuple[str, str], FunctionTool] = field(default_factory=dict)
    # The conversations of agents that run as tools, by the call's id.
    inner: dict[str, "Conversation"] = field(default_factory=dict)
    # Those that the previous run left waiting, as `Conversation.resume` takes them.
    paused: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class _Filter:
    """The `call_model_input_filter` of every conversation. What the user's `own` does is not history."""

    own: CallModelInputFilter | None

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        hooks = hooks_of(data.agent)
        prompt = hooks.conversation.before_model(data.agent, data.model_data) if hooks else data.model_data
        if self.own is None:
            return prompt
        filtered = self.own(replace(data, model_data=prompt))
        return await filtered if inspect.isawaitable(filtered) else filtered


class Conversation:
    """`items` is what the model was last given, and what has come of that since."""

    def __init__(
        self, shared: Shared, config: RunConfig, *, served: bool = False, shown: bool = False
    ) -> None:
        self.shared = shared
        # An agent that is a tool inherits its caller's.
        own = config.call_model_input_filter
        self.config = replace(
            config, call_model_input_filter=own if isinstance(own, _Filter) else _Filter(own)
        )
        self._given_config = config
        self.items: list[Item] = []
        self.author = ""
        # The model's latest reply, while it is not known whether guardrails let it stand.
        self.reply: list[Item] = []
        self._run = shared.run
        self._served = served
        self._shown = served or shown
        self._copies = Copies(self, [client_tool(it) for it in shared.run.input.tools] if served else [])
        self._replay: Replay | None = None
        self._streamed = False
        self._stream_is_read = asyncio.Event()
        self._model_name = ""
        # Calls that the ledger has open, and that no hook closes.
        self._unclosed: set[str] = set()

    # Starting

    def start(self, agent: Agent[Any]) -> Agent[Any]:
        return self._copies.of(agent)

    def resume(self, root: Agent[Any], paused: dict[str, Any]) -> tuple[Agent[Any], list[Any]]:
        """The agent and the input that go on from a pause, whose answers are in `paused`."""
        history = paused["items"]
        waiting = items.open_calls(history)
        self._unclosed.update(map(call_id, waiting))
        self.author = paused["agent"]
        self.keep(history)
        found = named(root, self.author)
        if found is None:
            raise AgentError(
                f"The agent {self.author!r} asked, but no handoff from {root.name!r} leads to it"
            )
        agent = self.start(found)
        # They have passed this turn's input already.
        agent.input_guardrails, self.config.input_guardrails = [], None
        if not waiting:
            if agent.reset_tool_choice and agent.model_settings.tool_choice:
                # The SDK does this once it has seen a call, or a forced call would be made again.
                agent.model_settings = replace(agent.model_settings, tool_choice=None)
            return agent, clone(history)
        agent.model = self._replay = Replay(history, waiting)
        self.config.model = None
        return agent, clone(self._replay.input)

    # Each step

    def before_model(self, agent: Agent[Any], prompt: ModelInputData) -> ModelInputData:
        if self._run.signal.aborted:
            raise RunStopped
        if isinstance(agent.model, Replay):
            return prompt
        given: list[Any] = prompt.input
        if self._replay:
            given = self._replay.in_order(given)
        self._end_reply()
        self._close_calls(given)
        self.author = agent.name
        self.keep(given)
        self.shared.save_context()
        return ModelInputData(given, prompt.instructions)

    def on_model_event(self, event: Any) -> None:
        kind = event.type
        if kind in _TEXT:
            self._streamed = True
            self._run.say(event.delta, author=self.author, key=self)
        elif kind in _REASONING:
            self._run.say(event.delta, author=self.author, key=self, reasoning=True)
        elif kind in _LAST:
            self._model_name = getattr(event.response, "model", "")
            self._stream_is_read.set()

    async def after_model(self, agent: Agent[Any], response: ModelResponse) -> None:
        if self._served:
            # The SDK queues its events, and the text has to reach the ledger ahead of the calls.
            await self._stream_is_read.wait()
            self._stream_is_read.clear()
        # A resume sets these aside for its first step, but later steps and sub-agents need them.
        self.config.model = self._given_config.model
        self.config.input_guardrails = self._given_config.input_guardrails
        reply: list[Any] = response.to_input_items()
        if isinstance(agent.model, Replay) and (hooks := hooks_of(agent)):
            agent.model = hooks.original.model
        else:
            usage.count(self._run, self.config.model or agent.model, self._model_name, response)
            self.reply = reply
            if any(items.is_call(it) for it in reply):
                self.accept_reply()
        for item in reply:
            if items.is_hosted_call(item):
                await self._note_hosted(item)
            elif item["type"] in items.LOCAL_CALLS:
                await self._tool(item).start()
                self._unclosed.add(call_id(item))

    def hand_off(self, handoff: Handoff[Any, Any]) -> ToolUse:
        own = handoff.nest_handoff_history
        nests = self.config.nest_handoff_history if own is None else own
        if nests or handoff.input_filter or self.config.handoff_input_filter:
            # From here on the history is what the handoff makes of it.
            self._replay = None
        calls = items.open_calls(self.items)
        return self._tool(next(it for it in calls if it.get("name") == handoff.tool_name))

    # Ending

    def accept_reply(self) -> None:
        self.keep(self.items + self.reply)
        self._end_reply()

    def withdraw_reply(self) -> None:
        self._run.end_message("", author=self.author, key=self)

    def finish(self, new_items: list[RunItem]) -> None:
        """Takes in the results of the last step, which no model call follows."""
        self.accept_reply()
        waiting = {call_id(it) for it in items.open_calls(self.items)}
        made: list[Any] = [it.to_input_item() for it in new_items if isinstance(it, ToolCallOutputItem)]
        outputs = [it for it in made if call_id(it) in waiting]
        self._close_calls(outputs)
        self.keep(self.items + outputs)

    def keep(self, history: list[Item]) -> None:
        if self._served:
            self.shared.document.update(items=history, agent=self.author)
            # The document need not compare its own items the next time.
            history = self.shared.document.value["items"]
        self.items = history

    def _end_reply(self) -> None:
        if self._shown and self.author:
            whole = None if self._streamed else items.text_of(self.reply) or None
            self._run.end_message(whole, author=self.author, key=self)
        self.reply, self._streamed = [], False

    def _tool(self, call: Item) -> ToolUse:
        return self._run.tool(
            items.name_of(call), items.arguments_of(call), id=call_id(call), author=self.author
        )

    async def _note_hosted(self, call: Item) -> None:
        use = self._tool(call)
        if not call.get("approval_request_id"):
            await use.start()
        failed = call.get("error") or call.get("status") == "failed"
        shown = call.get("error") or call.get("output") or {"status": call.get("status")}
        use.end(shown, "failed" if failed else "succeeded")

    def _close_calls(self, history: list[Item]) -> None:
        for item in reversed(history):
            if not self._unclosed:
                return
            if items.is_output(item) and call_id(item) in self._unclosed:
                self._unclosed.remove(call_id(item))
                # A function call is still open here only if a guardrail or the SDK turned it down.
                ran = item["type"] != "function_call_output"
                outcome: Any = "failed" if item.get("status") == "failed" else "succeeded"
                self._run.tool_result(call_id(item), item.get("output"), outcome if ran else "not_run")
