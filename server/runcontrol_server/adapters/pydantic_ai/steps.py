"""Follows the served agent from step to step, and stores each response once the agent acts on it."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import CallToolsNode, ModelRequestNode, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext
from pydantic_graph import End

from runcontrol_server.adapters.pydantic_ai.history import History
from runcontrol_server.adapters.pydantic_ai.speech import Speech


@dataclass
class Steps(AbstractCapability[Any]):
    history: History
    speech: Speech
    _output_tools: set[str] = field(default_factory=set)
    # A resumed run begins with the calls of a response that an earlier run has spoken.
    _has_requested: bool = False
    _answer_passed: bool = False

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, ModelRequestNode):
            # An enqueued message makes the agent go on after an answer that passed its checks.
            if self._answer_passed:
                self.commit(ctx)
            self.speech.withdraw()
            self._has_requested, self._answer_passed = True, False
        elif isinstance(node, CallToolsNode) and self._has_requested:
            self.speech.offer(node.model_response)
            # An answer has yet to be validated, but a response with other calls is acted on as it is.
            if any(call.tool_name not in self._output_tools for call in node.model_response.tool_calls):
                self.commit(ctx)
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        self._answer_passed = isinstance(result, End)
        return result

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """This is called for each attempt, so what is open belongs to one that a fallback discarded."""
        self.speech.withdraw()
        self.history.save(ctx.messages)
        parameters = request_context.model_request_parameters
        self.speech.expects_json = parameters.output_object is not None
        self._output_tools = {tool.name for tool in parameters.output_tools}
        return request_context

    def commit(self, ctx: RunContext[Any]) -> None:
        """The message ends after its response is saved, so that a stop in between finds it unfinished."""
        self.history.save(ctx.messages)
        self.speech.accept()
