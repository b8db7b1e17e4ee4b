"""The served agent's text and reasoning. A response's text is one message, open until it is accepted."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import (
    AgentStreamEvent,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.adapters.pydantic_ai.models import can_only_stream, can_stream
from runcontrol_server.agent import Run

# Neither is the default key, whose message any call would end.
_TEXT, _REASONING = "text", "reasoning"


class Speech:
    def __init__(self, run: Run) -> None:
        self._run = run
        # Whether the model is asked for JSON text, which is the run's output and not a message.
        self.expects_json = False
        self._streamed: list[str] = []
        self._streamed_reasoning = False
        # The finished response that has been neither accepted nor withdrawn.
        self._response: ModelResponse | None = None

    def hear(self, event: AgentStreamEvent) -> None:
        if isinstance(event, PartDeltaEvent):
            if isinstance(event.delta, TextPartDelta):
                self._stream_text(event.delta.content_delta)
            elif isinstance(event.delta, ThinkingPartDelta):
                self._stream_reasoning(event.delta.content_delta)
        elif isinstance(event, PartStartEvent):
            if isinstance(event.part, TextPart):
                # `ModelResponse.text` puts a blank line between texts that another part separates.
                if self._streamed and event.previous_part_kind != "text":
                    self._stream_text("\n\n")
                self._stream_text(event.part.content)
            elif isinstance(event.part, ThinkingPart):
                self._run.end_message(key=_REASONING)
                self._stream_reasoning(event.part.content)

    def _stream_text(self, text: str) -> None:
        if text and not self.expects_json:
            if not self._streamed:
                self._run.end_message(key=_REASONING)
            self._streamed.append(text)
            self._run.say(text, key=_TEXT)

    def _stream_reasoning(self, text: str | None) -> None:
        if text:
            self._streamed_reasoning = True
            self._run.say(text, reasoning=True, key=_REASONING)

    def offer(self, response: ModelResponse) -> None:
        """Takes the finished response, as the agent's capabilities have left it."""
        self._response = response

    @property
    def has_offer(self) -> bool:
        return self._response is not None

    def accept(self) -> None:
        """Lets the offered response stand, if there is one."""
        if response := self._response:
            is_json = self.expects_json and not response.tool_calls
            self.accept_as(None if is_json else response.text)

    def accept_as(self, text: str | None) -> None:
        """Lets the response stand with this text, which replaces any other that was streamed."""
        run = self._run
        if self._response and not self._streamed_reasoning:
            run.say(self._response.thinking or "", reasoning=True, key=_REASONING)
        run.end_message(key=_REASONING)
        if not is_blank(text):
            run.end_message(None if text == "".join(self._streamed) else text, key=_TEXT)
        self.withdraw()

    def withdraw(self) -> None:
        """Discards whatever is open."""
        self._run.withdraw_message(key=_REASONING)
        self._run.withdraw_message(key=_TEXT)
        self._streamed, self._streamed_reasoning, self._response = [], False, None


@dataclass
class Streaming(AbstractCapability[Any]):
    """Makes the model stream if it should. An agent streams when any capability listens to its events."""

    speech: Speech
    wanted: bool

    def get_ordering(self) -> CapabilityOrdering:
        # The outermost capability gets the events as the agent's own processors have left them.
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[Any]) -> "Streaming":
        streams = can_stream(ctx.model) if self.wanted else can_only_stream(ctx.model)
        return _Listener(self.speech, self.wanted) if streams else self


class _Listener(Streaming):
    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in stream:
            if self.wanted:
                self.speech.hear(event)
            yield event
