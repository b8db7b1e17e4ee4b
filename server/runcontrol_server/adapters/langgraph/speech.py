"""Follows a graph through LangChain's callbacks: its models' tokens and usage, and its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, message_chunk_to_message
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_HIDDEN, TAG_NOSTREAM
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.pregel._messages import StreamMessagesHandler

from runcontrol_server.adapters.langgraph import messages, usage
from runcontrol_server.adapters.langgraph.calls import Calls, Pause, running_tool
from runcontrol_server.adapters.langgraph.drafts import Drafts
from runcontrol_server.adapters.langgraph.thread import Aside, Journal, Refused, Said
from runcontrol_server.agent import Run


@dataclass(slots=True)
class _Node:
    ns: str
    author: str
    input: Any
    silent: bool
    # What it and its subgraphs have said, so that returning the same text does not repeat it.
    texts: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Reply:
    ns: str
    author: str
    model: str
    silent: bool = False
    aside: bool = False
    streamed: bool = False
    thinking: bool = False


class Listener(StreamMessagesHandler):
    """Its base class makes models stream, but spares nodes the slow path that any other streaming handler
    puts them on. Tokens go straight to the run rather than through the graph's queue.
    """

    raise_error = True

    def __init__(self, run: Run, journal: Journal, calls: Calls, drafts: Drafts) -> None:
        self.subgraphs = True
        self._run = run
        self._journal = journal
        self._calls = calls
        self._drafts = drafts
        self._nodes: dict[UUID, _Node] = {}
        self._active: dict[str, _Node] = {}
        self._replies: dict[UUID, _Reply] = {}
        self._broken: dict[str, UUID] = {}

    # Models

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: Any,
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        metadata = metadata or {}
        ns = metadata.get("langgraph_checkpoint_ns", "")
        reply = _Reply(ns, self._calls.author(metadata), metadata.get("ls_model_name") or "")
        reply.silent, reply.aside = TAG_NOSTREAM in (tags or ()), bool(running_tool.get())
        if reply.aside:
            reply.author = reply.author or running_tool.get()
            if reply.author not in self._journal.thread.asides:
                self._journal.write(Aside(reply.author))
        # A retry or a fallback: what the failed attempt said is not what a later stop cuts off.
        if broken := self._broken.pop(ns, None):
            self._run.end_message(key=broken)
        self._replies[run_id] = reply

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], **_: Any) -> None:
        """A completion model's text is no message."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        # A node that is a plain `def` streams in a thread, which cancelling the task does not reach.
        self._run.check()
        reply = self._replies.get(run_id)
        if reply is None or reply.silent or chunk is None:
            return
        message = chunk.message
        if type(token) is not str or message.additional_kwargs or reply.thinking:
            self._say(reply, message, run_id)
        elif token:
            reply.streamed = True
            self._run.say(token, author=reply.author, key=run_id)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        reply, message = self._replies.pop(run_id, None), _first_message(response)
        if reply and message:
            if not reply.silent:
                self._finish(reply, message, run_id)
            usage.count(self._run, reply.model, message)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if reply := self._replies.pop(run_id, None):
            self._broken[reply.ns] = run_id
            if message := _first_message(details.get("response")):
                usage.count(self._run, reply.model, message)

    def _say(self, reply: _Reply, message: AIMessage, key: UUID) -> None:
        for text, reasoning in messages.pieces(message):
            if reply.thinking and not reasoning:
                self._run.end_message(key=(key, "reasoning"))
            reply.streamed, reply.thinking = True, reasoning
            self._run.say(
                text, author=reply.author, reasoning=reasoning, key=(key, "reasoning") if reasoning else key
            )

    def _finish(self, reply: _Reply, message: AIMessage, key: UUID) -> None:
        if not reply.streamed:
            self._say(reply, message, key)
        if not reply.aside:
            with self._journal.lock:
                task = reply.ns.partition("|")[0].rpartition(":")[2]
                self._journal.write(Said(task, self._journal.codec.dump(message_chunk_to_message(message))))
        if reply.thinking:
            self._run.end_message(key=(key, "reasoning"))
        if reply.aside or not self._drafts.hold(reply.ns, message, key, reply.author):
            self._run.end_message(key=key)
        ns = reply.ns
        while ns:
            if node := self._active.get(ns):
                node.texts.add(message.text)
            ns = ns.rpartition("|")[0]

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
        if metadata and (ns := metadata.get("langgraph_checkpoint_ns")) and ns not in self._active:
            self._drafts.on_node_start(ns)
            # What a tool's own graph returns reaches the caller as the tool's result.
            silent = bool(running_tool.get()) or TAG_HIDDEN in (tags or ())
            self._nodes[run_id] = self._active[ns] = _Node(ns, self._calls.author(metadata), inputs, silent)

    def on_chain_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:  # type: ignore[override]
        if not (node := self._nodes.pop(run_id, None)):
            return
        node.texts |= self._drafts.on_node_end(node.ns, chain(*map(messages.written, (node.input, response))))
        for message in () if node.silent else messages.written(response):
            if (
                isinstance(message, AIMessage)
                and not self._journal.codec.knows(message)
                and message.text not in node.texts
            ):
                self._finish(_Reply(node.ns, node.author, ""), message, run_id)
        del self._active[node.ns]
        self._calls.forget(node.ns)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if node := self._nodes.pop(run_id, None):
            del self._active[node.ns]
            if isinstance(error, GraphInterrupt):
                self._calls.note(error, Pause(node.ns, node.author, node.input))
            failed = isinstance(error, Exception) and not isinstance(error, GraphBubbleUp)
            if failed and not self._run.signal.aborted and (ids := self._drafts.withdraw(node.ns)):
                self._journal.write(Refused(ids))


def _first_message(response: LLMResult | None) -> AIMessage | None:
    generations = response.generations[0] if response and response.generations else []
    message = getattr(generations[0], "message", None) if generations else None
    return message if isinstance(message, AIMessage) else None
