"""One call of the SDK's runner: the served agent's, or that of an agent which runs inside it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ModelResponse,
    RunConfig,
    RunHooks,
    RunItem,
    ToolCallOutputItem,
)
from agents.run import CallModelData, CallModelInputFilter, ModelInputData

from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.calls import Calls, client_tool
from runcontrol_server.adapters.openai_agents.copies import Copies, Originals, named
from runcontrol_server.adapters.openai_agents.declared import checks_replies
from runcontrol_server.adapters.openai_agents.hooks import conversation_of, other_run_hooks
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.adapters.openai_agents.replay import Replay
from runcontrol_server.adapters.openai_agents.screening import Screening
from runcontrol_server.adapters.openai_agents.speech import Speech
from runcontrol_server.agent import AgentError, Document, Run, RunStopped, ToolUse, clone

_WITHHELD = "The tool ran, but its result was withheld, because it did not pass the output guardrails."


@dataclass
class Conversations:
    """What a run's conversations have in common."""

    run: Run
    document: Document
    calls: Calls
    save_context: Callable[[], None]
    # The agents' own tools, by the agent's name and the tool's.
    tools: dict[tuple[str, str], FunctionTool] = field(default_factory=dict)
    originals: Originals = field(default_factory=Originals)
    # The conversations of agents that run as tools, by the call's id.
    inner: dict[str, "Conversation"] = field(default_factory=dict)
    # Those that the previous run left waiting, as `Conversation.resume` takes them.
    paused: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The tools' names, by call id, that wait for approval in a runner which the agent's own code called.
    unasked: dict[str | None, str | None] = field(default_factory=dict)


@dataclass
class _Filter:
    """The `call_model_input_filter` of every conversation. What the user's `own` does is not history."""

    own: CallModelInputFilter | None

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        prompt = data.model_data
        if conversation := conversation_of(data.agent):
            if conversation.replay:
                return prompt
            prompt = ModelInputData(conversation.before_model(data.agent, prompt.input), prompt.instructions)
        if self.own is None:
            return prompt
        filtered = self.own(replace(data, model_data=prompt))
        return await filtered if inspect.isawaitable(filtered) else filtered


class Conversation:
    """`items` is what the model was last given, and what has come of that since."""

    def __init__(
        self,
        group: Conversations,
        config: RunConfig,
        run_hooks: RunHooks[Any] | None,
        max_turns: int | None,
        speech: Speech | None = None,
        *,
        provider_keeps_history: bool = False,
    ) -> None:
        """Only the served agent's has `speech`. Another's answer is a tool's result, or is private."""
        self.group = group
        # An agent that is a tool inherits its caller's filter.
        own = config.call_model_input_filter
        self.config = replace(
            config, call_model_input_filter=own if isinstance(own, _Filter) else _Filter(own)
        )
        self.run_hooks = run_hooks or RunHooks()
        self.max_turns = max_turns
        self.speech = speech
        self.screening = Screening(lambda: self.keep(self.items))
        self.items: list[Item] = []
        self.author = ""
        # The model's latest reply, while it is not known whether the SDK lets it stand.
        self.reply: list[Item] = []
        self.reply_is_whole = False
        # What answers the next model call in the model's place.
        self.replay: Replay | None = None
        self._replayed: Replay | None = None
        self._run = group.run
        self._input_guardrails = config.input_guardrails
        self._provider_keeps_history = provider_keeps_history
        self._response_id: str | None = None
        self._model_calls = 0
        self._copies = Copies(self, [client_tool(tool) for tool in self._run.input.tools] if speech else [])
        # Results that a provider which keeps the history has not yet been sent.
        self._unsent: list[Item] = []
        # Calls that the ledger has open, and that no hook closes.
        self._unclosed: set[str] = set()
        # Results, by call id, that may become the answer and so must first pass the output guardrails.
        self._unchecked: dict[str, Any] = {}

    # Starting

    def start(self, agent: Agent[Any]) -> Agent[Any]:
        return self._copies.of(agent)

    def options(self) -> dict[str, Any]:
        """For the runner. Model calls before a pause count towards its bound, and a replay does not."""
        left = None if self.max_turns is None else self.max_turns - self._model_calls + bool(self.replay)
        return {"run_config": self.config, "hooks": other_run_hooks(self.run_hooks), "max_turns": left}

    def position(self) -> dict[str, Any]:
        """What `resume` takes."""
        position = {"items": self.items, "agent": self.author, "model_calls": self._model_calls}
        return position | ({"response_id": self._response_id} if self._provider_keeps_history else {})

    def resume(self, root: Agent[Any], paused: dict[str, Any]) -> tuple[Agent[Any], list[Any]]:
        """The agent and the input that go on from a pause, whose answers are in `paused`."""
        history = paused["items"]
        waiting = items.open_calls(history)
        self._unclosed.update(map(call_id, waiting))
        self.group.calls.ids.update(items.call_ids(history))
        self.author = paused["agent"]
        self._model_calls, self._response_id = paused.get("model_calls", 0), paused.get("response_id")
        self.keep(history)
        found = named(root, self.author)
        if found is None:
            raise AgentError(
                f"The agent {self.author!r} asked, but no handoff from {root.name!r} leads to it"
            )
        agent = self.start(found)
        # They have passed this turn's input already.
        agent.input_guardrails, self.config.input_guardrails = [], None
        if waiting:
            self.replay = Replay(history, waiting)
        elif agent.reset_tool_choice and agent.model_settings.tool_choice:
            # The SDK does this once it has seen a call, or a forced call would be made again.
            agent.model_settings = replace(agent.model_settings, tool_choice=None)
        if self._provider_keeps_history:
            self._unsent = list(takewhile(items.is_output, reversed(history)))[::-1]
            return agent, []
        return agent, clone(self.replay.input if self.replay else history)

    # Each step

    def before_model(self, agent: Agent[Any], prompt: list[Any]) -> list[Any]:
        if self._run.signal.aborted:
            raise RunStopped
        self._check_that_none_waits()
        prompt = self.group.calls.mended(prompt)
        if self._provider_keeps_history:
            # The SDK gives only what is new.
            history = [*self.items, *self.reply, *prompt]
            prompt, self._unsent = [*self._unsent, *prompt], []
        else:
            history = prompt = self._replayed.in_order(prompt) if self._replayed else prompt
        self._end_step()
        self._close_calls(history)
        self.author = agent.name
        self._model_calls += 1
        self.keep(history)
        self.group.save_context()
        if self.speech:
            self.speech.begin(agent.name, checks_replies(agent, self.config, self.run_hooks))
        return prompt

    async def after_model(self, response: ModelResponse) -> None:
        await self.screening.passed()
        # A resume sets these aside for its first step, but sub-agents inherit them.
        self.config.input_guardrails = self._input_guardrails
        reply = self.group.calls.mended(response.to_input_items())
        if self.replay:
            self._replayed, self.replay = self.replay, None
        else:
            self.reply, self._response_id = reply, response.response_id
            if any(map(items.is_call, reply)):
                self._accept_reply()
        for item in reply:
            if items.is_hosted_call(item):
                await self._note_hosted(item)
            elif item["type"] in items.LOCAL_CALLS:
                await self._tool(item).start()
                self._unclosed.add(call_id(item))

    def after_tool(self, agent: Agent[Any], call_id: str, result: Any) -> None:
        self.group.save_context()
        # If a stop reaches a tool's task before its parent, the SDK makes a result of the cancellation.
        self._run.check()
        is_guarded = agent.output_guardrails or self.config.output_guardrails
        if is_guarded and agent.tool_use_behavior != "run_llm_again":
            self._unchecked[call_id] = result
        else:
            self.group.calls.end(call_id, result)

    def hand_off(self, handoff: Handoff[Any, Any]) -> ToolUse:
        own = handoff.nest_handoff_history
        nests = self.config.nest_handoff_history if own is None else own
        if nests or handoff.input_filter or self.config.handoff_input_filter:
            # From here on the history is what the handoff makes of it.
            self._replayed = None
        calls = items.open_calls(self.items)
        return self._tool(next(call for call in calls if call.get("name") == handoff.tool_name))

    # Ending

    def finish(self, new_items: list[RunItem]) -> None:
        """Takes in the results of the last step, which no model call follows."""
        self._check_that_none_waits()
        self._accept_reply()
        waiting = {call_id(call) for call in items.open_calls(self.items)}
        made: list[Any] = [item.to_input_item() for item in new_items if isinstance(item, ToolCallOutputItem)]
        outputs = [output for output in made if call_id(output) in waiting]
        self._close_calls(outputs)
        self.keep(self.items + outputs)

    def abandon(self) -> None:
        """The runner has raised. Unless the run is stopping, a whole reply that is still open was refused."""
        if self.speech and self.reply_is_whole and not self._run.signal.aborted:
            self.speech.withdraw()
        while self._unchecked:
            self.group.calls.end(self._unchecked.popitem()[0], _WITHHELD)

    def keep(self, history: list[Item]) -> None:
        if self.speech and not self.screening.pending:
            self.group.document.update(items=history, agent=self.author)
            # The document need not compare its own items the next time.
            history = self.group.document.value["items"]
        self.items = history

    def _accept_reply(self) -> None:
        self.keep(self.items + self.reply)
        self._end_step()

    def _end_step(self) -> None:
        if self.speech and self.reply:
            self.speech.accept(self.reply)
        for checked_id, result in self._unchecked.items():
            self.group.calls.end(checked_id, result)
        self.reply, self.reply_is_whole, self._unchecked = [], False, {}

    def _check_that_none_waits(self) -> None:
        if self.speech and self.group.unasked:
            raise AgentError(
                f"The tool {self.group.unasked.popitem()[1]!r} needs approval, but its agent was run with "
                "Runner.run, which cannot pause the caller. Make that agent a tool with Agent.as_tool"
            )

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
