"""Goes on with a turn by having the SDK carry out the open calls as if the model had just made them.

The SDK's own `RunState` holds the whole history, and binds an approval to the original arguments.
"""

from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelResponse, Usage
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputItem
from pydantic import TypeAdapter

from runcontrol_server.adapters.openai_agents.items import Item, call_id, is_call
from runcontrol_server.agent import clone

_OUTPUT = TypeAdapter(list[ResponseOutputItem])


class Replay(Model):
    """Stands in for the model, for one call. `history` has the `calls` where the model made them."""

    def __init__(self, history: list[Item], calls: list[Item], malformed: dict[str, str]) -> None:
        self._history = history
        as_made = [
            {**call, "arguments": malformed[call_id(call)]} if call_id(call) in malformed else call
            for call in calls
        ]
        self._output = _OUTPUT.validate_python(as_made)
        self._last_id = call_id(calls[-1])
        self.input = [item for item in history if not any(item is call for call in calls)]

    def in_order(self, prompt: list[Item]) -> list[Item]:
        """Puts the calls back beside the reasoning and the other calls of their step."""
        places = (
            index for index, item in enumerate(prompt) if is_call(item) and call_id(item) == self._last_id
        )
        return [*clone(self._history), *prompt[max(places) + 1 :]]

    async def get_response(self, *args: Any, **options: Any) -> ModelResponse:
        return ModelResponse(self._output, Usage(), options["previous_response_id"])

    async def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        response = Response.model_construct(
            id=options["previous_response_id"], output=self._output, usage=None
        )
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)
