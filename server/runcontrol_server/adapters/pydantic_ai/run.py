"""One run of an agent."""

from collections.abc import Callable
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    ModelAPIError,
    ModelRequest,
    RunContext,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.agent import AbstractAgent

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.pydantic_ai import files, interrupts
from runcontrol_server.adapters.pydantic_ai.calls import Calls, running_tool
from runcontrol_server.adapters.pydantic_ai.guards import Guards
from runcontrol_server.adapters.pydantic_ai.history import History, last_response, prompt_of
from runcontrol_server.adapters.pydantic_ai.prompts import Sendable
from runcontrol_server.adapters.pydantic_ai.speech import Speech, Streaming
from runcontrol_server.adapters.pydantic_ai.steps import Steps
from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import AgentError, ProviderError, Run


class PydanticRun:
    def __init__(
        self,
        run: Run,
        agent: AbstractAgent[Any, Any],
        guards: Guards,
        deps: Any,
        dump_state: Callable[[Any], dict[str, Any]],
    ) -> None:
        self._run = run
        self._agent = agent
        self._guards = guards
        self._deps = deps
        self._dump_state = dump_state
        self._mirror = StateMirror(run, dump_state(deps))
        self._history = History(run)
        self._speech = Speech(run)
        self._steps = Steps(self._history, self._speech)
        self._calls = Calls(run, before_output_function=self._steps.commit, after_tool=self._save_state)

    async def play(self, options: dict[str, Any]) -> None:
        """`options` are the operator's, for `agent.run`."""
        run = self._run
        running_tool.set("")
        capabilities = Streaming(self._speech, run.streams_tokens), self._steps, self._calls, Sendable()
        options = {
            "conversation_id": run.session_id,
            "user_id": run.user_id or None,
            **options,
            **(self._resumed() if run.answers else await self._fresh()),
            "toolsets": [*(options.get("toolsets") or ()), *interrupts.client_tools(run)],
            "capabilities": [*(options.get("capabilities") or ()), *capabilities],
        }
        if run.input.settings:
            options["metadata"] = _with_settings(options.get("metadata"), run.input.settings)
        try:
            result = await self._agent.run(deps=self._deps, infer_name=False, **options)
        except Exception as error:
            # What the provider cut off stays as unfinished. Any other error may be a guard's refusal.
            if self._guards.check_replies and not isinstance(error, ModelAPIError):
                self._speech.withdraw()
            if explained := self._explain(error):
                raise explained from error
            raise
        self._finish(result)

    async def _fresh(self) -> dict[str, Any]:
        prompt, messages = prompt_of(self._run.input), await self._history.repaired()
        # A message that a guard refused, or never got to check, must not reach the model.
        if not self._guards.screen_input:
            messages += await self._history.missed()
        if messages and self._history.is_empty:
            # The agent adds its system prompts only to an empty history.
            parts = await self._agent.system_prompt_parts(deps=self._deps, prompt=prompt)
            messages[0] = ModelRequest([*parts, *messages[0].parts])
        return {"user_prompt": prompt, "message_history": messages}

    def _resumed(self) -> dict[str, Any]:
        results = interrupts.answered(self._run, self._calls)
        return {"message_history": self._history.load(), "deferred_tool_results": results}

    def _explain(self, error: Exception) -> AgentError | None:
        if isinstance(error, UsageLimitExceeded):
            return AgentError(str(error))
        if files.is_refusal_by_client(error, self._history.saved):
            return ProviderError(code="REQUEST_REFUSED")
        if isinstance(error, UserError) and "conflicts" in str(error):
            for tool in self._run.input.tools:
                if repr(tool.name) in str(error):
                    return AgentError(f"The client tool {tool.name!r} has the name of another tool")
        return None

    def _finish(self, result: AgentRunResult[Any]) -> None:
        output = result.output
        # A capability that skips or rescues the run can give a result without any messages.
        if messages := result.all_messages():
            self._history.save(messages)
        self._save_state()
        if isinstance(output, DeferredToolRequests):
            interrupts.ask(self._run, self._calls, output)
            return
        response = last_response(messages)
        if response.tool_calls:
            self._speech.accept()
        # The output has been through the validators, and the reply's own text has not.
        self._speech.accept_as(output if isinstance(output, str) else None)
        if not isinstance(output, str) or (messages and output != response.text):
            self._run.set_output(jsonable(output))

    def _save_state(self) -> None:
        self._mirror.replace(self._dump_state(self._deps))


def _with_settings(metadata: Any, settings: dict[str, Any]) -> Any:
    """Settings stay out of `deps`, whose fields an application trusts, and under a key of their own."""
    if not callable(metadata):
        return {**(metadata or {}), "settings": settings}

    def merged(ctx: RunContext[Any]) -> Any:
        return _with_settings(metadata(ctx), settings)

    return merged
