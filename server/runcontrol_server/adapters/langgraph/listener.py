"""Follows a graph through LangChain's callbacks: its models' replies and usage, and its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolCallChunk
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_HIDDEN, TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.pregel._messages import StreamMessagesHandler

from runcontrol_server.adapters.langgraph import messages, replies, usage
from runcontrol_server.adapters.langgraph.calls import Calls, Pause
from runcontrol_server.adapters.langgraph.nodes import Nodes, running_tool
from runcontrol_server.adapters.langgraph.speech import Draft, Speech
from runcontrol_server.agent import Run

# The second is the tag's earlier spelling, which many graphs still have.
_SILENT_TAGS = {TAG_NOSTREAM, "langsmith:nostream"}


@dataclass(slots=True)
class _ModelCall:
    model: usage.Model
    author: str = ""
    prompt: list[BaseMessage] = field(default_factory=list)
    structured: bool = False
    # None for a call that is known to be private. Its node can still return the reply.
    draft: Draft | None = None
    call_chunks: list[ToolCallChunk] = field(default_factory=list)


class Listener(BaseCallbackHandler):
    """Models do not stream for this one."""

    raise_error = True
    run_inline = True

    def __init__(self, run: Run, speech: Speech, calls: Calls, steps: Nodes) -> None:
        self._run = run
        self._speech = speech
        self._calls = calls
        self._steps = steps
        # Each running node, as the pause that it would be if it raised an interrupt.
        self._nodes: dict[UUID, Pause] = {}
        self._namespaces: set[str] = set()
        self._model_calls: dict[UUID, _ModelCall] = {}
        # What a model's client raised at a kind of file that its provider does not take.
        self.file_refusal: BaseException | None = None

    # Models

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **details: Any,
    ) -> None:
        metadata = metadata or {}
        call = _ModelCall(usage.Model.of(serialized, metadata), self._calls.author(metadata), messages[0])
        call.structured = "ls_structured_output_format" in (details.get("options") or {})
        if not (call.structured or running_tool.get() or _SILENT_TAGS.intersection(tags or ())):
            ns = metadata.get("langgraph_checkpoint_ns", "")
            call.draft = self._speech.begin_reply(ns, call.author, call.prompt)
        self._model_calls[run_id] = call

    def on_llm_start(
        self,
        serialized: dict[str, Any],
        prompts: list[str],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """A completion model's text is no message, but its usage counts."""
        self._model_calls[run_id] = _ModelCall(usage.Model.of(serialized, metadata or {}))

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        # A node that is a plain `def` streams in a thread, which cancelling the task does not reach.
        self._run.check()
        call, message = self._model_calls.get(run_id), getattr(chunk, "message", None)
        if call is None or message is None:
            return
        call.call_chunks += getattr(message, "tool_call_chunks", ())
        if call.draft is None or not self._run.streams_tokens:
            return
        if type(message.content) is not str or message.additional_kwargs:
            for text, reasoning in messages.pieces(message):
                self._speech.say(call.draft, text, reasoning)
        elif message.content:
            self._speech.say(call.draft, message.content)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if not (call := self._model_calls.pop(run_id, None)):
            return
        if message := _first_message(response):
            replies.mend(message, call.call_chunks, call.prompt, self._calls.earlier_ids)
            if not call.structured:
                self._calls.malformed += [(each, call.author) for each in message.invalid_tool_calls]
            if call.draft:
                self._speech.end_reply(call.draft, message)
        usage.count(self._run, call.model, message, response.llm_output)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if call := self._model_calls.pop(run_id, None):
            if type(error) is ValueError and any(map(messages.has_file, call.prompt)):
                self.file_refusal = error
            if call.draft:
                call.draft.failed = True
            if (message := _first_message(details.get("response"))) and message.usage_metadata:
                usage.count(self._run, call.model, message, None)

    # Nodes

    def on_chain_start(
        self,
        serialized: dict[str, Any],
        inputs: Any,
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        # The first runnable in a namespace is the node, and the rest are its parts.
        if metadata and (ns := metadata.get("langgraph_checkpoint_ns")) and ns not in self._namespaces:
            self._namespaces.add(ns)
            node = self._nodes[run_id] = Pause(ns, self._calls.author(metadata), inputs)
            if not running_tool.get() and TAG_HIDDEN not in (tags or ()):
                self._speech.begin_node(ns, node.author, inputs)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        if node := self._nodes.pop(run_id, None):
            self._namespaces.remove(node.ns)
            self._steps.returned(node.ns, outputs)
            self._calls.forget(node.ns)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, ParentCommand):
            self.on_chain_end(error.args[0], run_id=run_id)
        elif node := self._nodes.pop(run_id, None):
            self._namespaces.remove(node.ns)
            if isinstance(error, GraphInterrupt):
                self._calls.note(error, node)
            elif isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
                self._speech.fail_node(node.ns)


class TokenListener(Listener, StreamMessagesHandler):  # type: ignore[misc]
    """Its second base class makes models stream, but spares nodes the slow path that any other streaming
    handler puts them on. Tokens go straight to the run rather than through the graph's queue.
    """

    subgraphs = True


def _first_message(response: LLMResult | None) -> AIMessage | None:
    generations = response.generations[0] if response and response.generations else []
    message = getattr(generations[0], "message", None) if generations else None
    return message if isinstance(message, AIMessage) else None
