"""One call of the SDK's runner: the served agent's, or that of an agent which runs inside it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from agents import (
    Agent,
    FunctionTool,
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
from runcontrol_server.adapters.openai_agents.declared import checks_replies, may_answer_with
from runcontrol_server.adapters.openai_agents.hooks import conversation_of, other_run_hooks
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.adapters.openai_agents.progress import Progress
from runcontrol_server.adapters.openai_agents.recall import WITHHELD
from runcontrol_server.adapters.openai_agents.replay import Replay
from runcontrol_server.adapters.openai_agents.screening import Screening
from runcontrol_server.adapters.openai_agents.speech import Speech
from runcontrol_server.agent import AgentError, Document, Run, RunStopped, Safety, ToolUse, clone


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
            await conversation.start_step()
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
        self.screening = Screening(group.run, lambda: self.keep(self.items))
        self.items: list[Item] = []
        self.author = ""
        self.progress = Progress()
        # For a turn that was resumed: the agents that had made calls, and whether the next start is no news.
        self.resumed_callers: set[str] = set()
        self.resumes_started_agent = False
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
        # The agent whose input guardrails a resume has set aside, and those guardrails.
        self._unguarded: tuple[Agent[Any], list[Any]] | None = None
        # The SDK calls hooks in several tasks. One step, which all of them inherit, serves each model call.
        # It lasts until the reply is kept, so an answer's guardrails are part of it.
        self._step = self._run.step()
        if speech:
            self._step.enter()
            self._step.end()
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
        made = self.progress.model_calls - bool(self.replay)
        left = None if self.max_turns is None else max(self.max_turns - made, 0)
        return {"run_config": self.config, "hooks": other_run_hooks(self.run_hooks), "max_turns": left}

    def position(self) -> dict[str, Any]:
        """What `resume` takes."""
        position = {"items": self.items, "agent": self.author, **vars(self.progress)}
        return position | ({"response_id": self._response_id} if self._provider_keeps_history else {})

    def resume(self, root: Agent[Any], paused: dict[str, Any]) -> tuple[Agent[Any], list[Any]]:
        """The agent and the input that go on from a position. Any answers are among its items."""
        history = paused["items"]
        waiting = items.open_calls(history)
        self._unclosed.update(map(call_id, waiting))
        self.group.calls.ids.update(items.call_ids(history))
        self.author, self._response_id = paused["agent"], paused.get("response_id")
        # Older ledgers have a position only for an agent that has asked, and have less of it.
        self.progress = progress = Progress.of({"stage": "started", "have_called": [self.author], **paused})
        self.group.calls.malformed.update(progress.malformed)
        self.resumed_callers = {*progress.have_called}
        # The SDK's own resume, after a denied call, does start the agent again.
        self.resumes_started_agent = progress.stage == "started" and bool(self._run.attempts)
        self.keep(history)
        found = named(root, self.author)
        if found is None:
            raise AgentError(
                f"The agent {self.author!r} had the turn, but no handoff from {root.name!r} leads to it"
            )
        agent = self.start(found)
        # They have passed this turn's input already, unless a handoff to this agent has just been made.
        self._unguarded = agent, agent.input_guardrails
        owed = agent.input_guardrails if progress.owes_guardrails else []
        agent.input_guardrails = [replace(guardrail, run_in_parallel=False) for guardrail in owed]
        self.config.input_guardrails = None
        if waiting:
            self.replay = Replay(history, waiting, progress.malformed)
        elif agent.reset_tool_choice and self.author in self.resumed_callers and self.config.model_settings:
            self.config.model_settings = replace(self.config.model_settings, tool_choice=None)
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
        self.group.calls.restore_behaviours()
        with self._run.together():
            self._settle()
            self._close_calls(history)
            self.author, self.progress.stage, self.resumes_started_agent = agent.name, "started", False
            self.keep(history, notes=None)
            self.group.save_context()
        if self.speech:
            self.speech.begin(agent.name, checks_replies(agent, self.config, self.run_hooks))
        return prompt

    async def start_step(self) -> None:
        """Another agent's model calls are part of the tool or the guardrail that runs it."""
        if self.speech:
            self.screening.hold_pause()
            self._step.end()
            await self._step.start()

    async def after_model(self, response: ModelResponse) -> None:
        await self.screening.passed()
        # A resume sets these aside for its first step, but sub-agents inherit them and handoffs can run them.
        self.config.input_guardrails = self._input_guardrails
        if self._unguarded:
            self._unguarded[0].input_guardrails = self._unguarded[1]
        self.resumes_started_agent = False
        reply = self.group.calls.mended(response.to_input_items())
        if self.replay:
            self._replayed, self.replay = self.replay, None
        else:
            self.reply, self._response_id = reply, response.response_id
            self.progress.note_reply(self.author, reply, self.group.calls.malformed)
        has_calls = any(map(items.is_call, reply))
        if has_calls and self.reply:
            self._accept_reply()
        for call in filter(items.is_hosted_call, reply):
            await self._note_hosted(call)
        if has_calls:
            self._step.end()
        for call in reply:
            if call["type"] in items.LOCAL_CALLS:
                await self._tool(call).start()
                self._unclosed.add(call_id(call))
                # Its result comes only with the next prompt, so nothing else of the batch may wait for it.
                self._join_rest_of_batch()

    def after_tool(self, agent: Agent[Any], tool: FunctionTool, call_id: str, result: Any) -> None:
        with self._run.together():
            self.group.save_context()
            # If a stop reaches a tool's task before its parent, the SDK makes a result of the cancellation.
            self._run.check()
            is_guarded = agent.output_guardrails or self.config.output_guardrails
            if not (is_guarded and may_answer_with(agent, tool)):
                self.group.calls.end(call_id, result)
                return
        self._unchecked[call_id] = result
        # A call that already waits for a pause would wait for ever behind a step that stays open.
        self._step.end()
        self.group.calls.leave_open(call_id)
        self._join_rest_of_batch()

    def hand_off(self, tool_name: str, safety: Safety | None) -> ToolUse:
        calls = items.open_calls(self.items)
        return self._tool(next(call for call in calls if call.get("name") == tool_name), safety)

    def rewrite_history(self, keeps_input: bool) -> None:
        """From here on the history is what a handoff makes of it."""
        self._replayed = None
        if not keeps_input:
            self.progress.given = None

    def _join_rest_of_batch(self) -> None:
        if self.speech:
            self._step.enter()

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
            self.group.calls.end(self._unchecked.popitem()[0], WITHHELD)

    def keep(self, history: list[Item], **members: Any) -> None:
        if self.speech and not self.screening.pending:
            self.group.document.update(**self.position() | {"items": history}, **members)
            # The document need not compare its own items the next time.
            history = self.group.document.value["items"]
        self.items = history

    def _accept_reply(self) -> None:
        with self._run.together():
            self.keep(self.items + self.reply)
            self._settle()
            self.group.save_context()

    def _settle(self) -> None:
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

    def _tool(self, call: Item, safety: Safety | None = None) -> ToolUse:
        return self._run.tool(
            items.name_of(call), items.arguments_of(call), id=call_id(call), author=self.author, safety=safety
        )

    async def _note_hosted(self, call: Item) -> None:
        use = self._tool(call)
        if use.recall():
            return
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
