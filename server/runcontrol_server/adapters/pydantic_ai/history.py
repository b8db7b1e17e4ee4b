"""The agent's messages in the ledger, and their repair after a run that was cut off."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from runcontrol_server.adapters.common.files import is_history_untried
from runcontrol_server.adapters.common.given import Reply, given_history
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.common.text import prompt_texts
from runcontrol_server.adapters.pydantic_ai import files, results
from runcontrol_server.adapters.pydantic_ai.prompts import drop_claudes_thinking
from runcontrol_server.agent import Copies, Document, Input, encodable, json_text

_OUTCOMES: dict[str, Any] = {"succeeded": "success", "failed": "failed"}


def _serialise(message: ModelMessage) -> str:
    return ModelMessagesTypeAdapter.dump_json([encodable(message)]).decode()


def _parse(text: str) -> ModelMessage:
    return ModelMessagesTypeAdapter.validate_json(text)[0]


def prompt_of(input: Input) -> str | list[UserContent]:
    texts = prompt_texts(input.texts)
    if len(texts) < 2 and not input.files:
        return "".join(texts)
    return [*texts, *map(files.content_of, input.files)]


def _given(entry: Input | Reply) -> list[ModelMessage]:
    if isinstance(entry, Input):
        return [ModelRequest([UserPromptPart(prompt_of(entry))])]
    calls = [ToolCallPart(call.name, call.args, call.id) for call, _ in entry.calls]
    response = ModelResponse([TextPart(entry.text), *calls] if entry.text else calls)
    returns = [
        ToolReturnPart(call.name, result.value, call.id, outcome=_OUTCOMES.get(result.outcome, "interrupted"))
        for call, result in entry.calls
    ]
    return [response, ModelRequest(returns)] if returns else [response]


class History:
    def __init__(self, document: Document) -> None:
        self._run = run = document.run
        self._document = document
        self._repair = Repair.of(self._document)
        self._copies: Copies[str] = Copies(self._document.memo)
        self._client_tools = [
            json_text([tool.name, tool.description, tool.schema]) for tool in run.input.tools
        ]
        # The messages as this run last saved them.
        self.saved: Sequence[ModelMessage] = []

    @property
    def is_empty(self) -> bool:
        return not self._document.value

    def load(self) -> list[ModelMessage]:
        texts, parsed = self._document.value.get("messages", []), self._document.memo
        # What a history processor dropped must not stay in memory.
        for text in parsed.keys() - set(texts):
            del parsed[text]
        messages = [self._copies.load(text, _parse) for text in texts]
        if self._client_tools != self._document.value.get("client_tools", []):
            drop_claudes_thinking(messages)
        return messages

    def save(self, messages: Sequence[ModelMessage], position: dict[str, Any]) -> None:
        self.saved = list(messages)
        texts = [self._copies.dump(message, _serialise) for message in messages]
        self._document.update(messages=texts, client_tools=self._client_tools, position=position)

    async def repaired(self) -> list[ModelMessage]:
        """What comes before a new user message. It adds the results and text that the messages lack."""
        messages = self.load()
        files.leave_out(await self._repair.refused_files(), messages, is_history_untried(self._run))
        if self.is_empty:
            messages = [message for entry in await given_history(self._run) for message in _given(entry)]
        closing = [part for call in open_calls(messages) for part in await self._closing_parts(call)]
        if closing:
            # Providers take a user's content only after all of the results.
            messages.append(ModelRequest(sorted(closing, key=lambda part: isinstance(part, UserPromptPart))))
        last = messages[-1] if messages else None
        texts = self._repair.unfinished_texts(self._run.agent)
        # Older ledgers have a response a moment before its message ends, so a stop can leave it both ways.
        saved = [last_response(messages).text]
        if texts and not (texts == saved and (closing or isinstance(last, ModelResponse))):
            messages.append(ModelResponse([TextPart(text) for text in texts]))
        return messages

    async def missed(self) -> list[ModelMessage]:
        return [ModelRequest([UserPromptPart(prompt_of(input))]) for input in await self._repair.missed()]

    async def _closing_parts(self, call: ToolCallPart) -> list[ModelRequestPart]:
        name, call_id = call.tool_name, call.tool_call_id
        result = await self._repair.stored_result(call_id)
        if result is None:
            problem = await self._repair.result_text(call_id)
            return [ToolReturnPart(name, problem, call_id, outcome="interrupted")]
        notes = self._document.value.get("position", {}).get("notes", {})
        given = results.joined(result.value, notes.get(call_id, {}))
        outcome: Any = _OUTCOMES.get(result.outcome, "interrupted")
        part = ToolReturnPart(name, given.return_value, call_id, metadata=given.metadata, outcome=outcome)
        return [part, UserPromptPart(given.content)] if given.content else [part]


def last_response(messages: Sequence[ModelMessage]) -> ModelResponse:
    """An empty one if there is none."""
    responses = (message for message in reversed(messages) if isinstance(message, ModelResponse))
    return next(responses, ModelResponse([]))


def open_calls(messages: list[ModelMessage]) -> list[ToolCallPart]:
    answered: set[str | None] = set()
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return [call for call in message.tool_calls if call.tool_call_id not in answered]
        answered.update(getattr(part, "tool_call_id", None) for part in message.parts)
    return []
