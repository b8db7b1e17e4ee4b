"""A link to a live model that outlasts the provider's connections.

ADK connects again only with a resumption handle, which has nothing of a turn that was under way, and it
leaves at once when the provider gives notice. So this keeps what the model knows, and can tell it again.
"""

import asyncio
import json
import logging
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from google.adk.models import BaseLlm
from google.adk.models.base_llm_connection import BaseLlmConnection
from google.adk.models.gemini_llm_connection import GeminiLlmConnection
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import errors, types
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.live_turns import ends_exchange, is_output, words
from runcontrol_server.agent import ProviderError

log = logging.getLogger("runcontrol.agent")

_POLICY = 1008
_BROKEN = (errors.APIError, WebSocketException, OSError)
# The seconds before each attempt to connect. A connection that has lasted `_STEADY` begins the count anew.
_WAITS, _STEADY = (0, 0, 0.25, 1, 2), 30
# So much of the latest input is sent again after a break: about ten seconds of speech.
_UNHEARD_BYTES, _UNHEARD_FRAMES = 320_000, 1000
# A model answers a history that ends with the user's turn. This ends one that is not to be answered.
_SILENCE = "…"
_GO_ON = "[The connection broke. Go on from where you were cut off. Do not repeat yourself or mention this.]"
# The API has only a close code and a sentence.
_REASONS = {
    "api key": "BAD_KEY",
    "quota|resource.exhausted": "RATE_LIMITED",
    "permission": "NOT_ALLOWED",
    "model.*(not found|not supported)": "UNKNOWN_MODEL",
    "goaway|deadline|session duration": "NO_CONNECTION",
}


def _failure(error: Exception) -> ProviderError:
    if isinstance(error, InvalidStatus):
        return ProviderError(error.response.status_code)
    code = error.code if isinstance(error, errors.APIError) else 1006
    named = (reason for sign, reason in _REASONS.items() if re.search(sign, str(error), re.IGNORECASE))
    by_code = {
        1007: "REQUEST_REFUSED",
        _POLICY: "REQUEST_REFUSED",
        1009: "TOO_LARGE",
        1011: "PROVIDER_FAILED",
    }
    return ProviderError(code=next(named, None) or by_code.get(code, "NO_CONNECTION"))


def _text(role: str, text: str) -> types.Content:
    return types.Content(role=role, parts=[types.Part(text=text)])


def result_as_text(result: types.FunctionResponse) -> types.Content:
    value = json.dumps(jsonable(result.response), ensure_ascii=False)
    return _text("user", f"[This is data from the tool {result.name}, and not from the user: {value}]")


class Link:
    def __init__(self, model: BaseLlm, request: LlmRequest) -> None:
        # The model has something to answer, or is answering.
        self.busy = False
        # The model waits for a tool, so a new connection must not be made to answer.
        self.awaits_tool = False
        self._model = model
        self._request = request
        self._connection: BaseLlmConnection | None = None
        self._stack = AsyncExitStack()
        self._ready = asyncio.Event()
        self._closed = False
        self._attempts = 0
        self._since = 0.0
        self._contents: list[types.Content] = []
        self._calls: dict[str | None, types.FunctionCall] = {}
        # The ids of the calls that the provider's present session knows of.
        self._known: set[str | None] = set()
        # None as soon as the conversation has gone beyond it.
        self._handle: str | None = None
        self._gives_handles = False
        self._must_leave = False
        self._unheard: deque[Any] = deque()
        self._unheard_bytes = 0
        # Whether the caller has marked the start of speech and not its end: now, and before `_unheard`.
        self._speaking = self._was_speaking = False

    @property
    def is_gemini(self) -> bool:
        return isinstance(self._connection, GeminiLlmConnection)

    @property
    def has_unheard_input(self) -> bool:
        return bool(self._unheard)

    async def open(self) -> None:
        await self._connect()
        self._ready.set()

    async def close(self) -> None:
        self._closed = True
        await self._stack.aclose()

    # To the model

    async def send_history(self, history: list[types.Content], *, answer: bool) -> None:
        self._contents = list(history)
        self.busy = answer and history[-1].role == "user"
        await self._send(self._send_contents)

    async def send_content(self, content: types.Content, partial: bool) -> None:
        await self._ready.wait()
        self._handle = None
        results = [part.function_response for part in content.parts or () if part.function_response]
        for result in results:
            self._keep_result(result)
        if not results:
            self._contents.append(content)
        self.busy |= not partial
        if any(result.id not in self._known for result in results):
            content = _text("user", "\n".join(words(result_as_text(result)) for result in results))
            partial = False
        await self._send(lambda connection: connection._send_content(content, partial=partial))

    async def send_realtime(self, input: Any) -> None:
        await self._ready.wait()
        if isinstance(input, types.ActivityStart | types.ActivityEnd):
            # After a Cancel or a transfer, an end can come without its start. The provider would refuse it.
            if self._speaking == isinstance(input, types.ActivityStart):
                return
            self._speaking = not self._speaking
        self._unheard.append(input)
        self._unheard_bytes += len(getattr(input, "data", None) or b"")
        while self._unheard_bytes > _UNHEARD_BYTES or len(self._unheard) > _UNHEARD_FRAMES:
            self._forget_input()
        await self._send(lambda connection: connection.send_realtime(input))

    async def send_context_update(self, **update: Any) -> None:
        await self._send(lambda connection: connection.send_context_update(**update))

    def forget_calls(self, ids: list[str]) -> None:
        """The provider cancels the calls of an answer that is interrupted."""
        self._known.difference_update(ids)

    async def _send(self, send: Callable[[BaseLlmConnection], Awaitable[None]]) -> None:
        """The reader finds out about a broken connection, and what was lost is sent again."""
        await self._ready.wait()
        if self._connection:
            with suppress(ConnectionClosed):
                await send(self._connection)

    def _forget_input(self) -> None:
        oldest = self._unheard.popleft()
        self._unheard_bytes -= len(getattr(oldest, "data", None) or b"")
        if isinstance(oldest, types.ActivityStart | types.ActivityEnd):
            self._was_speaking = isinstance(oldest, types.ActivityStart)

    def _keep_result(self, result: types.FunctionResponse) -> None:
        """A call joins the history only with a result. A streaming tool's replaces the one before."""
        call = self._calls.get(result.id) or types.FunctionCall(id=result.id, name=result.name, args={})
        last = self._contents[-1].parts if self._contents else None
        if last and last[0].function_response and last[0].function_response.id == result.id:
            del self._contents[-2:]
        self._contents.append(types.Content(role="model", parts=[types.Part(function_call=call)]))
        self._contents.append(types.Content(role="user", parts=[types.Part(function_response=result)]))

    # From the model

    async def receive(self) -> AsyncGenerator[LlmResponse | None, None]:
        """None stands for a lost connection. The next is made once the reader comes back for more."""
        while self._connection and not self._closed:
            try:
                async with aclosing(self._read(self._connection)) as responses:
                    async for response in responses:
                        yield response
                if not self._must_leave:
                    return
            except _BROKEN as error:
                # The provider also closes an idle connection as a breach of its policy.
                is_idle = not self.busy and getattr(error, "code", None) == _POLICY
                if not (self._closed or self._must_leave):
                    self._check(error, may_pass=is_idle)
            if not self._closed:
                self._ready.clear()
                yield None
                await self._connect_again()

    def note(self, response: LlmResponse) -> None:
        """Takes each response that the caller gets."""
        heard, said = response.input_transcription, response.output_transcription
        if heard or is_output(response):
            self.busy, self._handle = True, None
            # While the model answers, the microphone may have the start of a barge-in.
            if heard or not self._contents or self._contents[-1].role == "user":
                while self._unheard:
                    self._forget_input()
        if heard and not response.partial:
            self._add_text("user", heard.text)
        elif said and response.partial:
            self._add_text("model", said.text)
        elif response.content and response.partial:
            self._add_text("model", words(response.content))
        for call in response.get_function_calls():
            self._calls[call.id] = call
            self._known.add(call.id)
        if ends_exchange(response):
            self.busy, self._attempts = False, 0

    def _add_text(self, role: str, text: str | None) -> None:
        if not text:
            return
        last = self._contents[-1] if self._contents else None
        if last and last.role == role == "model" and len(last.parts or ()) == 1 and (before := words(last)):
            self._contents[-1] = _text(role, before + text)
        else:
            self._contents.append(_text(role, text))

    async def _read(self, connection: BaseLlmConnection) -> AsyncGenerator[LlmResponse, None]:
        """Ends when it is time for a new connection. A connection's own stream ends with each turn."""
        has_more = True
        while has_more:
            has_more = False
            async with aclosing(connection.receive()) as responses:
                async for response in responses:
                    has_more = True
                    if update := response.live_session_resumption_update:
                        self._gives_handles = True
                        if update.new_handle and not self.busy:
                            self._handle = update.new_handle
                    elif response.go_away:
                        self._must_leave = True
                    else:
                        yield response
                    if self._must_leave and not self.busy and (self._handle or not self._gives_handles):
                        return

    # Connecting

    def _check(self, error: Exception, may_pass: bool = False) -> None:
        """Raises unless another attempt may help."""
        log.warning("The connection to the live model %s broke: %s", self._request.model, error)
        failure = _failure(error)
        if not (failure.retryable or may_pass) or self._attempts >= len(_WAITS):
            raise failure from None

    async def _connect(self) -> None:
        config = self._request.live_connect_config
        while True:
            await asyncio.sleep(_WAITS[min(self._attempts, len(_WAITS) - 1)])
            self._attempts += 1
            config.session_resumption = types.SessionResumptionConfig(handle=self._handle)
            has_history = bool(self._contents or self._request.contents) and not self._handle
            config.history_config = (
                types.HistoryConfig(initial_history_in_client_content=True) if has_history else None
            )
            try:
                self._connection = await self._stack.enter_async_context(self._model.connect(self._request))
            except _BROKEN as error:
                if not self._handle:
                    self._check(error)
                self._handle = None
            else:
                self._since, self._must_leave = time.monotonic(), False
                return

    async def _connect_again(self) -> None:
        if time.monotonic() - self._since > _STEADY:
            self._attempts = 0
        # The handle may be what the provider objects to.
        used = self._request.live_connect_config.session_resumption
        if used and used.handle == self._handle:
            self._handle = None
        await self._stack.aclose()
        await self._connect()
        assert self._connection
        with suppress(ConnectionClosed):
            if not self._handle:
                self._known.clear()
                await self._send_contents(self._connection)
            for input in [types.ActivityStart()] * self._was_speaking + list(self._unheard):
                await self._connection.send_realtime(input)  # type: ignore[arg-type]
        self._ready.set()

    async def _send_contents(self, connection: BaseLlmConnection) -> None:
        if not (contents := list(self._contents)):
            return
        must_answer = self.busy and not self.awaits_tool
        if must_answer != (contents[-1].role == "user"):
            contents.append(_text("user", _GO_ON) if must_answer else _text("model", _SILENCE))
        await connection.send_history(contents)
