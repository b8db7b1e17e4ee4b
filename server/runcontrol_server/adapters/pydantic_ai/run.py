"""One run of an agent."""

from collections.abc import Callable
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    ModelRequest,
    UsageLimitExceeded,
    UserError,
)
from pydantic_ai.agent import AbstractAgent

from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.adapters.pydantic_ai import interrupts
from runcontrol_server.adapters.pydantic_ai.bridge import Bridge, jsonable, running_tool
from runcontrol_server.adapters.pydantic_ai.history import History, prompt_of
from runcontrol_server.agent import AgentError, Run


class PydanticRun:
    def __init__(
        self, run: Run, agent: AbstractAgent[Any, Any], deps: Any, state: Callable[[Any], dict[str, Any]]
    ) -> None:
        self._run = run
        self._agent = agent
        self._deps = deps
        self._dump_state = state
        self._mirror = StateMirror(run, state(deps))
        self._history = History(run)
        self._bridge = Bridge(run, save=self._history.save, after_tool=self._save_state)

    async def play(self, options: dict[str, Any], screens_input: bool) -> None:
        run = self._run
        running_tool.set("")
        options = {
            "conversation_id": run.session_id,
            "user_id": run.user_id or None,
            **options,
            **(self._resumed() if run.answers else await self._fresh(screens_input)),
            "toolsets": [*options.get("toolsets", ()), *interrupts.client_tools(run)],
            "capabilities": [*options.get("capabilities", ()), self._bridge],
        }
        try:
            result = await self._agent.run(deps=self._deps, infer_name=False, **options)
        except UsageLimitExceeded as error:
            raise AgentError(str(error)) from error
        except UserError as error:
            for tool in run.input.tools:
                if "conflicts" in str(error) and repr(tool.name) in str(error):
                    raise AgentError(f"The client tool {tool.name!r} has the name of another tool") from error
            raise
        except Exception:
            if not run.signal.aborted:
                (self._bridge.active or self._bridge).withdraw_answer()
            raise
        # A capability that skips or rescues the run can give a result without any messages.
        if messages := result.all_messages():
            self._history.save(messages)
        (self._bridge.active or self._bridge).accept_answer()
        self._save_state()
        if isinstance(result.output, DeferredToolRequests):
            interrupts.ask(run, self._bridge, result.output)
        elif not messages and isinstance(result.output, str):
            run.end_message(result.output)
        elif not (isinstance(result.output, str) and result.output == result.response.text):
            run.set_output(jsonable(result.output))

    async def _fresh(self, screens_input: bool) -> dict[str, Any]:
        prompt, messages = prompt_of(self._run.input), await self._history.repaired()
        # A message that a guard refused, or never got to check, must not reach the model.
        if not screens_input:
            messages += await self._history.missed()
        if messages and self._history.is_empty:
            # The agent adds its system prompts only to an empty history.
            parts = await self._agent.system_prompt_parts(deps=self._deps, prompt=prompt)
            messages[0] = ModelRequest([*parts, *messages[0].parts])
        return {"user_prompt": prompt, "message_history": messages}

    def _resumed(self) -> dict[str, Any]:
        results = interrupts.answered(self._run, self._bridge)
        return {"message_history": self._history.load(), "deferred_tool_results": results}

    def _save_state(self) -> None:
        self._mirror.replace(self._dump_state(self._deps))
