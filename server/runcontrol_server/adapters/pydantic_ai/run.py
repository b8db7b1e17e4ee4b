"""One run of an agent."""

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

from runcontrol_server.adapters.common.attempts import Ending, earlier_ids, end
from runcontrol_server.adapters.common.files import is_history_untried
from runcontrol_server.adapters.common.steering import with_steering
from runcontrol_server.adapters.pydantic_ai import files, interrupts
from runcontrol_server.adapters.pydantic_ai.calls import Calls, Place, place
from runcontrol_server.adapters.pydantic_ai.guards import Guards
from runcontrol_server.adapters.pydantic_ai.history import History, last_response, open_calls, prompt_of
from runcontrol_server.adapters.pydantic_ai.position import Position
from runcontrol_server.adapters.pydantic_ai.prompts import Sendable
from runcontrol_server.adapters.pydantic_ai.speech import Speech, Streaming
from runcontrol_server.adapters.pydantic_ai.state import RunDeps
from runcontrol_server.adapters.pydantic_ai.steps import Steps
from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import AgentError, Document, ProviderError, Run


class PydanticRun:
    def __init__(self, run: Run, agent: AbstractAgent[Any, Any], guards: Guards, deps: RunDeps) -> None:
        self._run = run
        self._agent = agent
        self._guards = guards
        self._deps = deps.value
        document = Document(run)
        self._history = History(document)
        self._position = Position(document, self._history, deps)
        self._speech = Speech(run)
        self._steps = Steps(run, self._position, self._speech)
        self._calls = Calls(run, Place(self._position), before_output_function=self._steps.commit)
        self._questions = interrupts.Questions()

    async def play(self, options: dict[str, Any]) -> None:
        """`options` are the operator's, for `agent.run`."""
        run = self._run
        if self._position.ending is not None:
            end(run, self._position.ending)
            return
        place.set(self._calls.within)
        streaming, sendable = Streaming(self._speech, run.streams_tokens), Sendable(earlier_ids(run))
        capabilities = streaming, self._steps, self._calls, self._questions, sendable
        options = {
            "conversation_id": run.session_id,
            "user_id": run.user_id or None,
            "usage": self._position.earlier_usage(),
            **options,
            **(self._resumed() if run.answers else await self._prompted()),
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

    async def _prompted(self) -> dict[str, Any]:
        prompt = prompt_of(await with_steering(self._run) if self._guards.screen_input else self._run.input)
        if self._position.goes_on:
            return {"user_prompt": prompt, "message_history": self._history.load()}
        messages = await self._history.repaired()
        # A message that a guard refused, or never got to check, must not reach the model.
        if not self._guards.screen_input:
            messages += await self._history.missed()
        if messages and self._history.is_empty:
            # The agent adds its system prompts only to an empty history.
            parts = await self._agent.system_prompt_parts(deps=self._deps, prompt=prompt)
            messages[0] = ModelRequest([*parts, *messages[0].parts])
        return {"user_prompt": prompt, "message_history": messages}

    def _resumed(self) -> dict[str, Any]:
        messages, results = self._history.load(), interrupts.answered(self._run, self._calls)
        awaited = {call.tool_call_id for call in open_calls(messages)}
        # An earlier attempt may have got past the calls that the answers are for.
        is_applied = self._position.goes_on and awaited.isdisjoint({*results.calls, *results.approvals})
        return {"message_history": messages, "deferred_tool_results": None if is_applied else results}

    def _explain(self, error: Exception) -> AgentError | None:
        if isinstance(error, UsageLimitExceeded):
            return AgentError(str(error))
        if files.is_refusal_by_client(error, self._history.saved, is_history_untried(self._run)):
            return ProviderError(code="REQUEST_REFUSED")
        if isinstance(error, UserError) and "conflicts" in str(error):
            for tool in self._run.input.tools:
                if repr(tool.name) in str(error):
                    return AgentError(f"The client tool {tool.name!r} has the name of another tool")
        return None

    def _finish(self, result: AgentRunResult[Any]) -> None:
        output, messages = result.output, result.all_messages()
        response, ending = last_response(messages), Ending()
        if isinstance(output, DeferredToolRequests):
            ending["questions"] = self._questions.of(output)
        elif not isinstance(output, str) or (messages and output != response.text):
            ending["output"] = jsonable(output)
        with self._run.together():
            self._position.save_ending(messages, ending)
            if response.tool_calls:
                self._speech.accept()
            if "questions" not in ending:
                # The output has been through the validators, and the reply's own text has not.
                self._speech.accept_as(output if isinstance(output, str) else None)
        end(self._run, ending)


def _with_settings(metadata: Any, settings: dict[str, Any]) -> Any:
    """Settings stay out of `deps`, whose fields an application trusts, and under a key of their own."""
    if not callable(metadata):
        return {**(metadata or {}), "settings": settings}

    def merged(ctx: RunContext[Any]) -> Any:
        return _with_settings(metadata(ctx), settings)

    return merged
