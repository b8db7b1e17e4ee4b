"""What the patched framework needs to know of the run that it is called in."""

import json
from collections.abc import Awaitable, Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agent_framework import Content, FunctionTool

from runcontrol_server.adapters.agent_framework.memory import Memory
from runcontrol_server.adapters.agent_framework.pickles import Pickles
from runcontrol_server.adapters.agent_framework.progress import Progress, is_continued, task_of
from runcontrol_server.adapters.agent_framework.records import Records
from runcontrol_server.adapters.agent_framework.sessions import SessionChanges
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.common.attempts import earlier_ids
from runcontrol_server.agent import Run, Step, ToolUse, encodable, json_text

# What middleware calls to go on to the next one.
Next = Callable[[], Awaitable[None]]


@dataclass
class AgentCall:
    """One `agent.run`. Only an agent whose words the caller is shown has a speaker."""

    author: str
    progress: Progress
    speaker: Speaker | None = None
    memory: Memory | None = None
    changes: SessionChanges = field(default_factory=SessionChanges)
    # How many replies it has had, from the model or from an earlier attempt.
    replies: int = 0


@dataclass
class Hosting:
    run: Run
    document: Records
    # These two go to `agent.run`, for each agent whose session the ledger keeps.
    options: dict[str, Any]
    function_invocation_kwargs: dict[str, Any]
    # It stores the values of a served workflow.
    pickles: Pickles | None
    # The served workflow's `RunnerContext`, and the ids of its executors that are agents.
    runner_context: Any = None
    agent_executors: Container[str] = ()
    # The calls of those agents, by the id of the session object.
    agent_calls: dict[int, AgentCall] = field(default_factory=dict)
    # The tools that models were offered, by the author and the tool's name.
    tools: dict[tuple[str, str], FunctionTool] = field(default_factory=dict)
    # The ids of the tool calls in every prompt and reply so far.
    call_ids: set[str | None] = field(default_factory=set)
    # The calls that began and then asked for the user's input, by their id.
    waiting: dict[str | None, ToolUse] = field(default_factory=dict)
    # The framework's reports of usage that have been counted. Each is kept so that its id stays its own.
    counted: dict[int, object] = field(default_factory=dict)
    # The earlier attempts' calls that this one has not been given the result of.
    unrecalled: set[str] = field(default_factory=set)
    # A step that stays under way while the position cannot be stored, so that no pause falls there.
    unstored: Step | None = None

    def __post_init__(self) -> None:
        self.progress = Progress(self.document)
        self.is_continued = is_continued(self.document)
        self.unrecalled.update(earlier_ids(self.run))
        self.call_ids.update(self.unrecalled)
        if self.is_continued and "output" in self.progress.value:
            self.run.set_output(json.loads(self.progress.value["output"]))

    def begin_task(self) -> None:
        """Forgets the last task's progress. It goes `together` with a task's first record."""
        if not self.is_continued:
            self.progress.replace({"task": task_of(self.run)})

    def set_output(self, value: Any) -> None:
        """The server stores the output only when the run ends, which may be in a later attempt."""
        self.run.set_output(value)
        self.progress.update(output=json_text(encodable(value)))

    def defer_pauses(self) -> None:
        if not self.unstored:
            self.unstored = self.run.step()
            self.unstored.enter()

    def allow_pauses(self) -> None:
        if self.unstored:
            self.unstored.end()
            self.unstored = None

    def note_tools(self, author: str, options: Any) -> None:
        for tool in options.get("tools") or []:
            if isinstance(tool, FunctionTool):
                self.tools[author, tool.name] = tool

    def prepare_call(self, call: Content, author: str) -> ToolUse:
        name = call.name or call.tool_name or call.type.removesuffix("_tool_call")
        id = call.call_id or ""
        return self.run.tool(name, call.parse_arguments(), id=id, author=author, within=self.unstored)


current: ContextVar[Hosting | None] = ContextVar("runcontrol_agent_framework", default=None)
