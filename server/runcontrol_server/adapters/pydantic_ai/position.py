"""All that a later attempt needs besides the messages, to go on as this one would have."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import AgentRun, ModelMessage, RunContext, RunUsage
from pydantic_ai._enqueue import PendingMessage

from runcontrol_server.adapters.common.attempts import Ending, follows_failure, has_recorded
from runcontrol_server.adapters.pydantic_ai.history import History
from runcontrol_server.adapters.pydantic_ai.state import RunDeps
from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import Document, json_text

_USAGE = TypeAdapter(RunUsage)


@cache
def _queue_adapter() -> TypeAdapter[list[PendingMessage]]:
    """It takes a tenth of a second to build, and few runs need it."""
    return TypeAdapter(list[PendingMessage])


class Position:
    """The document's member "position". While the agent is at work, it has those of these that are not empty:

    usage, run_step, output_retries, tool_retries   What Pydantic AI holds to its limits.
    queue                                           The enqueued messages that are still to be sent.
    deps                                            The fields of `deps` that have changed.
    notes                                           By call id, what a call gave besides its ToolResult.

    Once the agent has returned it has only "ending", which says how the run ends.
    """

    def __init__(self, document: Document, history: History, deps: RunDeps) -> None:
        self._document = document
        self._history = history
        self._deps = deps
        self.goes_on = has_recorded(document.run)
        self._earlier: dict[str, Any] = document.value.get("position", {}) if self.goes_on else {}
        self._value = self._earlier
        self._counts = {} if follows_failure(document) else self._earlier
        self._graph: Any = None
        # The successful calls since the messages were saved. A later attempt counts them as it recalls them.
        self.recallable_calls = 0
        self.ending: Ending | None = self._earlier.get("ending")
        deps.restore(self._earlier.get("deps", {}))

    def earlier_usage(self) -> RunUsage:
        return _USAGE.validate_python(self._counts.get("usage", {}))

    def earlier_note(self, call_id: str) -> dict[str, Any]:
        note: dict[str, Any] = self._earlier.get("notes", {}).get(call_id, {})
        return note

    def follow(self, agent_run: AgentRun[Any, Any]) -> None:
        self._graph = agent_run.ctx

    def restore(self, ctx: RunContext[Any]) -> None:
        """Pydantic AI goes on from messages by itself, but would count from zero."""
        state, tools = self._graph.state, self._graph.deps.tool_manager
        state.run_step = self._counts.get("run_step", 0)
        state.output_retries_used = self._counts.get("output_retries", 0)
        if retries := self._counts.get("tool_retries"):
            # The tool manager carries the retries over from the context of the step before.
            tools.ctx = replace(ctx, retries=dict(retries), run_step=-1)
        if queue := self._earlier.get("queue"):
            state.pending_messages[:] = _queue_adapter().validate_json(json_text(queue))

    def restore_prompt(self, prompt: object) -> None:
        """Pydantic AI takes any user content in the last request, such as a ToolReturn's, for the prompt."""
        self._graph.deps.prompt = prompt

    def save(self, messages: Sequence[ModelMessage], *, is_requesting: bool = False) -> None:
        """`is_requesting` tells that the last message is the request of a step that is already counted."""
        state, tools = self._graph.state, self._graph.deps.tool_manager
        self.recallable_calls = 0
        self._value = _filled(
            run_step=state.run_step - is_requesting,
            output_retries=state.output_retries_used,
            tool_retries=dict(tools.ctx.retries) if tools.ctx else None,
            **self._changing(),
        )
        self._deps.save_state()
        self._history.save(messages, position=self._value)

    def save_call(self, call_id: str, note: dict[str, Any]) -> None:
        """A call that has changed none of this, and has no note, adds no record."""
        self._deps.save_state()
        # An agent that a hook runs can call a tool before the history has the user's message.
        if self._graph is None or not (self.goes_on or self._history.saved or self._document.run.answers):
            return
        notes = self._value.get("notes", {}) | ({call_id: note} if note else {})
        self._value = _filled(**self._value | self._changing() | {"notes": notes})
        self._document.update(position=self._value)

    def save_ending(self, messages: Sequence[ModelMessage], ending: Ending) -> None:
        self._deps.save_state()
        # A capability that skips or rescues the run can give a result without any messages.
        if messages:
            self._history.save(messages, position={"ending": ending})

    def _changing(self) -> dict[str, Any]:
        """The parts that a tool can change."""
        state = self._graph.state
        usage = _USAGE.dump_python(state.usage, mode="json", exclude_defaults=True)
        usage["tool_calls"] = state.usage.tool_calls - self.recallable_calls
        queue = list(state.pending_messages)
        return {"usage": _filled(**usage), "queue": queue and jsonable(queue), "deps": self._deps.changes()}


def _filled(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}
