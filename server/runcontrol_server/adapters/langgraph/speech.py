"""Decides what the run says: the messages that the graph's nodes put in its conversation.

A model's reply is a draft until its node returns. It is withdrawn unless the node wrote it. Even then it
stays open for a while, since a later node may rewrite it, and only the end of a message can replace its text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    message_chunk_to_message,
)

from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.adapters.langgraph.checks import REVIEWERS
from runcontrol_server.adapters.langgraph.records import Drafts, Refused, Said, Unsaid, Unsure, task_of
from runcontrol_server.adapters.langgraph.shape import Shape, path_of
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import Run


@dataclass(eq=False, slots=True)
class Draft:
    """It is also the key of its message in the run."""

    ns: str
    author: str
    # The model is answering the conversation, and not a prompt that the node made up.
    conversing: bool = False
    # It comes from a prebuilt agent's model node, which returns each reply as it is.
    certain: bool = False
    # None until the model has finished.
    message: AIMessage | None = None
    failed: bool = False
    written: bool = False
    # The nodes that have yet to check it.
    checks: set[str] = field(default_factory=set)
    # The pieces of text that the run has been given, or None if it has been given nothing.
    sent: list[str] | None = None
    thinking: bool = False
    # Its reasoning has been sent and ended.
    reasoned: bool = False
    # Its number in the records, and what the latest of them says of it.
    number: int | None = None
    recorded: object = None

    @property
    def is_rewritten(self) -> bool:
        return bool(self.message and self.sent is not None and "".join(self.sent) != self.message.text)

    @property
    def stands(self) -> bool:
        """Whether it belongs to the conversation if the run is cut off now."""
        if self.written:
            return not self.checks
        return self.certain or (self.conversing and self.message is None)


@dataclass(slots=True)
class _Node:
    name: str
    author: str
    input: Any
    # The messages of its input. A node may append to that list, so this is a copy.
    given: list[Any]
    # The drafts that had been written when it started.
    earlier: list[Draft]


class Speech:
    """Nodes run in threads too, so every method but `say` takes the recorder's lock."""

    def __init__(self, run: Run, shape: Shape, recorder: Recorder) -> None:
        self._run = run
        self._shape = shape
        self._recorder = recorder
        self._lock = recorder.lock
        self._nodes: dict[str, _Node] = {}
        self._drafts: list[Draft] = []
        self._numbers = count(max(recorder.thread.progress.drafts, default=0) + 1)
        said = recorder.thread.said if run.answers or run.attempts else []
        # A tool that hands over to another agent returns its own agent's messages again.
        self._written_ids = {recorder.codec.decode(entry.message).id for entry in said}
        self._unsure = False
        # The root graph's messages at its last step.
        self.conversation: list[Any] = []

    def author(self, metadata: Mapping[str, Any], tool: str) -> str:
        """A sub-agent's name, else that of the tool or node with the subgraph. Empty in the root graph."""
        name = metadata.get("lc_agent_name")
        if name and name != self._shape.agent_name:
            return str(name)
        nodes = path_of(metadata.get("langgraph_checkpoint_ns", ""))[:-1]
        return tool or (nodes[-1] if nodes else "")

    # Drafts that outlive their attempt

    def restore(self, is_first: bool) -> None:
        """Takes up the drafts that a pause withheld from the first attempt, or that an earlier one left."""
        thread, decode = self._recorder.thread, self._recorder.codec.decode
        if is_first:
            self._drafts = [Draft(**decode(data), written=True) for data in thread.progress.pause.withheld]
            self.keep_drafts("")
            return
        for number, unsaid in thread.progress.drafts.items():
            draft = Draft(unsaid.ns, unsaid.author, written=unsaid.written, checks=set(unsaid.checks))
            draft.number, draft.reasoned, (draft.message,) = number, unsaid.reasoned, decode(unsaid.message)
            self._drafts.append(draft)
            if draft.stands and self._run.streams_tokens:
                self._say_whole(draft)
        if thread.unsure:
            self._recorder.write(Unsure(False))
        self._note_doubt()

    def keep_drafts(self, ns: str) -> None:
        """The node will not run again, so a later attempt must say its replies if this one does not."""
        codec = self._recorder.codec
        changes: dict[int, Unsaid | None] = {}
        for draft in self._drafts:
            if draft.message and (draft.written or _is_within(draft.ns, ns)):
                checks = sorted(draft.checks)
                if (version := (codec.dump(draft.message), draft.written, checks)) != draft.recorded:
                    draft.number, draft.recorded = draft.number or next(self._numbers), version
                    message = codec.encode([draft.message])
                    changes[draft.number] = Unsaid(
                        draft.ns, draft.author, draft.written, checks, draft.reasoned, message
                    )
        if changes:
            self._recorder.write(Drafts(changes))

    def _settle(self, drafts: list[Draft]) -> None:
        """No later attempt is to say these."""
        if numbers := [draft.number for draft in drafts if draft.number]:
            self._recorder.write(Drafts(dict.fromkeys(numbers)))

    def _reject(self, drafts: list[Draft]) -> None:
        self._withdraw(drafts)
        self._settle(drafts)

    # Models

    def begin_reply(self, ns: str, author: str, prompt: Sequence[BaseMessage]) -> Draft:
        path = path_of(ns)
        checks = self._shape.speakers.get(path[:-1])
        certain = checks is not None and checks.model_node == path[-1] and not checks.in_model_node
        with self._lock:
            # A retry or a fallback takes the place of the attempt that failed.
            self._withdraw([draft for draft in self._drafts if draft.failed and draft.ns == ns])
            conversing = certain or self._has_users_message(ns, prompt)
            draft = Draft(ns, author, conversing, certain and not checks)
            self._drafts.append(draft)
            self._note_doubt()
        return draft

    def _has_users_message(self, ns: str, prompt: Sequence[BaseMessage]) -> bool:
        node = self._nodes.get(ns.partition("|")[0])
        history = reversed(node.given if node and node.given else self.conversation)
        latest = next((message.text for message in history if isinstance(message, HumanMessage)), None)
        return latest is None or any(
            isinstance(message, HumanMessage) and message.text == latest for message in reversed(prompt)
        )

    def say(self, draft: Draft, text: str, reasoning: bool = False) -> None:
        if draft.sent is None:
            draft.sent = []
        if reasoning:
            draft.thinking = True
            self._run.say(text, author=draft.author, reasoning=True, key=(draft, "reasoning"))
            return
        # Reasoning is withdrawn with its reply, so it can end this early only if the reply is certain.
        if draft.thinking and draft.certain:
            draft.thinking, draft.reasoned = False, True
            self._run.end_message(key=(draft, "reasoning"))
        draft.sent.append(text)
        self._run.say(text, author=draft.author, key=draft)

    def end_reply(self, draft: Draft, message: AIMessage) -> None:
        with self._lock:
            draft.message = message
            if message.tool_calls and draft.conversing and not draft.certain:
                calls = AIMessage("", tool_calls=message.tool_calls, id=str(uuid4()))
                self._record(draft.ns, calls, if_called=True)
            self._note_doubt()

    # Nodes

    def begin_node(self, ns: str, author: str, input: Any) -> None:
        path = path_of(ns)
        if path[:-1] not in self._shape.speakers:
            return
        with self._lock:
            earlier = [draft for draft in self._drafts if draft.written]
            self._nodes[ns] = _Node(path[-1], author, input, messages.list_in(input), earlier)
            if not path[-1].endswith(REVIEWERS):
                self._pass([draft for draft in earlier if _graph_of(draft.ns) == _graph_of(ns)])

    def end_node(self, ns: str, output: Any) -> None:
        with self._lock:
            if not (node := self._nodes.pop(ns, None)):
                return
            inside = [draft for draft in self._drafts if _is_within(draft.ns, ns)]
            self._pass(inside)
            returned = list(messages.written(output))
            self._review(ns, node, returned, output)
            replies = [draft for draft in inside if not draft.written]
            # A subgraph returns what its own nodes have written.
            is_subgraph = path_of(ns) in self._shape.speakers
            new = [] if is_subgraph else self._new_drafts(ns, node, returned, replies)
            if "messages" not in self._shape.graph.channels:
                texts = messages.texts_in(output)
                new += [draft for draft in replies if draft.message and draft.message.text in texts]
            self._reject([draft for draft in replies if draft not in new])
            if new:
                self._publish([draft for draft in node.earlier if not draft.checks])
            for draft in dict.fromkeys(new):
                self._write(ns, draft)
            self._note_doubt()

    def fail_node(self, ns: str) -> None:
        """LangGraph drops what the node would have written, though it may try the node again."""
        with self._lock:
            if self._nodes.pop(ns, None):
                inside = [draft for draft in self._drafts if _is_within(draft.ns, ns)]
                self._withdraw([draft for draft in inside if draft.message and not draft.written])
                self._note_doubt()

    def _review(self, ns: str, node: _Node, returned: list[BaseMessage], output: Any) -> None:
        """Applies the node's changes to messages that are still open. It may have changed its input."""
        drafts = [draft for draft in self._drafts if draft.written and draft.message]
        if not drafts:
            return
        versions = {message.id: message for message in (*messages.written(node.input), *returned)}
        retries = isinstance(output, dict) and output.get("jump_to") == "model"
        for draft in drafts:
            assert draft.message
            version = versions.get(draft.message.id) if draft.message.id else None
            checked = node.name in draft.checks and _graph_of(draft.ns) == _graph_of(ns)
            if isinstance(version, RemoveMessage):
                self._recorder.write(Refused([str(version.id)]))
                self._reject([draft])
                continue
            changed = isinstance(version, AIMessage) and version.text != draft.message.text
            if isinstance(version, AIMessage):
                draft.message = version
            if checked:
                draft.checks.remove(node.name)
            if checked and retries and not draft.message.tool_calls:
                self._reject([draft])
            elif (checked or changed) and not draft.checks:
                self._record(draft.ns, draft.message)

    def _new_drafts(
        self, ns: str, node: _Node, returned: list[BaseMessage], replies: list[Draft]
    ) -> list[Draft]:
        """One for each answer that the node adds: the reply that it came from, or else a new one."""
        finished = {draft: draft.message for draft in replies if draft.message}
        by_id = {reply.id: draft for draft, reply in finished.items() if reply.id}
        answers = [message for message in returned if messages.is_answer(message)]
        if any(message.id not in by_id for message in answers):
            old = {getattr(message, "id", None) for message in (*self.conversation, *node.given)}
            old |= self._written_ids
            answers = [
                message
                for message in answers
                if (message.id not in old if message.id else not self._recorder.codec.knows(message))
            ]
        ids = {message.id for message in answers}
        # A node may return a reply's text in a message of its own.
        by_text = {
            reply.text: draft for draft, reply in finished.items() if not reply.id or reply.id not in ids
        }
        new = []
        for message in answers:
            draft = by_id.pop(message.id or "", None) or by_text.pop(message.text, None)
            if isinstance(message, AIMessage):
                draft = draft or Draft(ns, node.author)
                draft.message = message
            if draft:
                new.append(draft)
        return new

    def _write(self, ns: str, draft: Draft) -> None:
        assert draft.message
        if draft not in self._drafts:
            self._drafts.append(draft)
        path = path_of(ns)
        checks = self._shape.speakers[path[:-1]]
        draft.ns, draft.written = ns, True
        if path[-1] == checks.model_node:
            # A reply with calls is not the agent's last, so `after_agent` is not about it.
            is_last = not draft.message.tool_calls
            draft.checks = {name for name in checks.nodes if is_last or not name.endswith(".after_agent")}
        self._written_ids.add(draft.message.id)
        if not draft.checks:
            self._record(ns, draft.message)
            if self._run.streams_tokens:
                self._say_whole(draft)

    def _pass(self, drafts: list[Draft]) -> None:
        """Their graph has gone on, or ended, without the checks that were left."""
        for draft in drafts:
            if draft.checks and draft.message:
                draft.checks.clear()
                self._record(draft.ns, draft.message)

    # Endings

    def before_call(self) -> None:
        """What has been written comes before a tool call in the transcript."""
        with self._lock:
            self._publish([draft for draft in self._drafts if draft.written and not draft.checks])
            self._note_doubt()

    def finish(self, paused: bool) -> list[bytes]:
        """The graph has ended or paused. Gives the drafts whose checks must wait for the resume."""
        with self._lock:
            withheld = [
                {"ns": draft.ns, "author": draft.author, "message": draft.message, "checks": draft.checks}
                for draft in self._drafts
                if paused and draft.checks
            ]
            self._publish(
                [draft for draft in self._drafts if draft.written and not (paused and draft.checks)]
            )
            self._withdraw(self._drafts)
            self._note_doubt()
            return [self._recorder.codec.dump(draft) for draft in withheld]

    def cut_off(self, raised: bool) -> None:
        """The run is stopping, or the graph has `raised`. What this leaves open ends as incomplete."""
        with self._lock:
            # An error that is not a model's may be how a node refused the reply that it was given.
            refused = raised and not any(draft.failed for draft in self._drafts)
            # After a hand-over, the next node can still rewrite a reply that nobody has seen.
            moves = self._run.signal.reason == "shutdown"
            withheld = (refused or moves) and not self._run.streams_tokens
            self._withdraw([draft for draft in self._drafts if withheld or not draft.stands])
            self.before_call()

    def _say_whole(self, draft: Draft) -> None:
        if draft.sent is None and draft.message:
            for text, reasoning in messages.pieces(draft.message):
                if not (reasoning and draft.reasoned):
                    self.say(draft, text, reasoning)

    def _publish(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if draft.message and draft in self._drafts:
                with self._run.together():
                    self._end(draft, draft.message.text)
                    self._settle([draft])
                self._drafts.remove(draft)

    def _end(self, draft: Draft, text: str) -> None:
        self._say_whole(draft)
        self._run.end_message(key=(draft, "reasoning"))
        if not draft.is_rewritten:
            self._run.end_message(key=draft)
        elif text:
            self._run.end_message(text, author=draft.author, key=draft)
        else:
            self._run.withdraw_message(key=draft)

    def _withdraw(self, drafts: list[Draft]) -> None:
        for draft in list(drafts):
            self._run.withdraw_message(key=(draft, "reasoning"))
            self._run.withdraw_message(key=draft)
            self._drafts.remove(draft)

    def _record(self, ns: str, message: AIMessage, if_called: bool = False) -> None:
        task = task_of(ns.partition("|")[0])
        # A node that streams its model may return the sum of the chunks.
        data = self._recorder.codec.dump(message_chunk_to_message(message))
        self._recorder.write(Said(task, data, if_called))

    def _note_doubt(self) -> None:
        """A crash leaves no time to withdraw anything, so the next run must know what to leave out."""
        unsure = self._run.streams_tokens and any(
            draft.is_rewritten or not draft.stands for draft in self._drafts
        )
        if unsure != self._unsure:
            self._unsure = unsure
            self._recorder.write(Unsure(unsure))


def _graph_of(ns: str) -> str:
    return ns.rpartition("|")[0]


def _is_within(ns: str, node_ns: str) -> bool:
    return f"{ns}|".startswith(f"{node_ns}|")
