"""What ADK takes for its model's connection. It begins and ends the exchanges as their messages pass."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from google.adk.flows.llm_flows.tools._live_caller import _is_non_blocking_tool, _pending_response
from google.adk.models import BaseLlm
from google.adk.models.base_llm_connection import BaseLlmConnection
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from runcontrol_server.adapters.adk.live_exchanges import Exchanges
from runcontrol_server.adapters.adk.live_link import Link
from runcontrol_server.adapters.adk.live_tools import LiveCalls
from runcontrol_server.adapters.adk.live_turns import Turns, ends_exchange, is_output
from runcontrol_server.adapters.adk.prompts import with_parts
from runcontrol_server.adapters.adk.usage import Meter

_STOPPED = {"status": "The function was started, and has since been stopped."}


def _as_stopped(part: types.Part) -> types.Part:
    """A streaming tool does not outlive its connection, and the model should not wait for it."""
    if (result := part.function_response) and result.response == _pending_response():
        return types.Part(function_response=result.model_copy(update={"response": _STOPPED}))
    return part


class ModelConnection(BaseLlmConnection):
    def __init__(
        self,
        model: BaseLlm,
        request: LlmRequest,
        exchanges: Exchanges,
        calls: LiveCalls,
        *,
        author: str,
        is_watched: bool,
        answers_history: bool,
    ) -> None:
        """`is_watched` says that the app's code can see the audio, which must then pass through ADK."""
        self.link = Link(model, request)
        self.turns = Turns()
        self._model = model
        self._request = request
        self._exchanges = exchanges
        self._calls = calls
        self._author = author
        self._is_watched = is_watched
        self._answers_history = answers_history
        self._meter = Meter(exchanges.run, model, request)
        self._was_speaking = False

    async def send_history(self, history: list[types.Content]) -> None:
        history = [with_parts(content, _as_stopped) for content in history]
        await self.link.send_history(history, answer=self._answers_history)

    async def send_content(self, content: types.Content) -> None:
        await self._send_content(content)

    async def _send_content(self, content: types.Content, *, partial: bool = False) -> None:
        for part in content.parts or ():
            if result := part.function_response:
                self.turns.owed.pop(result.id or "", None)
                self._calls.on_result_sent(result, self._author)
        await self.link.send_content(content, partial)

    async def send_realtime(self, blob: types.Blob) -> None:
        await self.link.send_realtime(blob)

    async def send_context_update(self, **update: Any) -> None:
        await self.link.send_context_update(**update)

    async def close(self) -> None:
        await self.link.close()

    async def supersede(self) -> None:
        """The caller has typed over the answer."""
        self.turns.supersede()
        await self._barge_in()

    async def _barge_in(self) -> None:
        self._exchanges.live.barge_in()
        self.link.forget_calls(self._calls.blocking())
        await self._calls.cancel_blocking()

    async def receive(self) -> AsyncGenerator[LlmResponse, None]:
        """ADK has dealt with a response, and stored its event, by the time that it asks for the next."""
        exchanges = self._exchanges
        async with aclosing(self.link.receive()) as received:
            async for arrived in received:
                async with exchanges.turn:
                    for response in self._read(arrived):
                        if await self._begin(response):
                            yield response
                        if ends_exchange(response):
                            await exchanges.end()
                self.link.awaits_tool = any(self.turns.owed.values())

    def _read(self, response: LlmResponse | None) -> list[LlmResponse]:
        if response is None:
            return self.turns.lose_connection()
        if self.link.is_gemini:
            # The counts within one turn are running totals.
            self._meter.read(response)
            if response.turn_complete:
                self._meter = Meter(self._exchanges.run, self._model, self._request)
        elif response.input_transcription and response.partial:
            # ADK's cascade sends guesses that replace each other, and the ledger can only append.
            return []
        elif response.interrupted and not response.turn_complete:
            return [*self.turns.read(response), *self.turns.read(LlmResponse(turn_complete=True))]
        return self.turns.read(response)

    async def _begin(self, response: LlmResponse) -> bool:
        """Tells whether ADK is to get the response. It spends longer on a frame than all the rest does."""
        exchanges = self._exchanges
        self.link.note(response)
        if response.interrupted:
            await self._barge_in()
        parts = (response.content and response.content.parts) or ()
        is_played = bool(parts) and not self._is_watched and all(part.inline_data for part in parts)
        for part in parts if is_played else ():
            play(exchanges, part, self._author)
        for call in response.get_function_calls():
            if call.id:
                tool = self._request.tools_dict.get(call.name or "")
                self.turns.owed[call.id] = waits = not _is_non_blocking_tool(tool)
                self._calls.expect(call.id, waits)
        if is_output(response) and not exchanges.answering.is_set():
            await exchanges.converse()
            exchanges.answering.set()
        elif response.input_transcription:
            await exchanges.converse()
        if is_output(response) and not self._was_speaking:
            await self._calls.store_updates()
        self._was_speaking = self.turns.speaking and (self._was_speaking or is_output(response))
        return not is_played


def play(exchanges: Exchanges, part: types.Part, author: str) -> None:
    if (media := part.inline_data) and media.data:
        exchanges.live.play(media.data, media.mime_type or "application/octet-stream", author=author)
