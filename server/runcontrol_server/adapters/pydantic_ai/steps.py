"""Follows the served agent from step to step, and stores each response once the agent acts on it."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import CallToolsNode, ModelMessage, ModelRequestNode, RunContext, UserPromptNode
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext
from pydantic_graph import End

from runcontrol_server.adapters.pydantic_ai.position import Position
from runcontrol_server.adapters.pydantic_ai.speech import Speech
from runcontrol_server.agent import Run


@dataclass
class Steps(AbstractCapability[Any]):
    """A model call's step lasts until its response is stored, so an answer's validators are part of it."""

    run: Run
    position: Position
    speech: Speech
    _output_tools: set[str] = field(default_factory=set)
    # A resumed run begins with the calls of a response that an earlier run has spoken.
    _has_requested: bool = False
    _answer_passed: bool = False

    def __post_init__(self) -> None:
        # Pydantic AI calls hooks in several tasks. One step, which all of them inherit, serves each request.
        self._step = self.run.step()
        self._step.enter()
        self._step.end()

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode) and self.position.goes_on:
            self.position.restore(ctx)
            # The history has the prompt. The agent is given it only so that `ctx.prompt` is as it was.
            return replace(node, user_prompt=None)
        if isinstance(node, ModelRequestNode):
            # An enqueued message makes the agent go on after an answer that passed its checks.
            if self._answer_passed:
                self._accept([*ctx.messages, node.request])
            self.speech.withdraw()
            self._has_requested, self._answer_passed = True, False
        elif isinstance(node, CallToolsNode) and self._has_requested:
            self.speech.offer(node.model_response)
            # An answer has yet to be validated, but a response with other calls is acted on as it is.
            if any(call.tool_name not in self._output_tools for call in node.model_response.tool_calls):
                self.commit(ctx)
            else:
                # An earlier output function may have begun a step in this task, which would hide this one.
                self._step.enter()
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        if isinstance(node, UserPromptNode) and self.position.goes_on:
            self.position.restore_prompt(ctx.prompt)
        self._answer_passed = isinstance(result, End)
        return result

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """This is called for each attempt, so what is open belongs to one that a fallback discarded."""
        self.speech.withdraw()
        with self.run.together():
            self.position.save(ctx.messages, is_requesting=True)
        self._step.end()
        await self._step.start()
        parameters = request_context.model_request_parameters
        self.speech.expects_json = parameters.output_object is not None
        self._output_tools = {tool.name for tool in parameters.output_tools}
        return request_context

    def commit(self, ctx: RunContext[Any]) -> None:
        """For a response that is acted on. Its calls are steps of their own."""
        if self.speech.has_offer:
            self._accept(ctx.messages)

    def _accept(self, messages: list[ModelMessage]) -> None:
        with self.run.together():
            self.position.save(messages)
            self.speech.accept()
        self._step.end()
