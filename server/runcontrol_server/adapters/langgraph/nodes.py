"""Makes each node of a graph, and each `@task`, a step that ends when its writes are recorded."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_NS
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.pregel._loop import PregelLoop
from langgraph.types import PregelExecutableTask

from runcontrol_server.adapters.langgraph.checks import REVIEWERS
from runcontrol_server.adapters.langgraph.position import Position
from runcontrol_server.adapters.langgraph.saver import Halted, LedgerSaver
from runcontrol_server.adapters.langgraph.speech import Speech
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import AgentError, Run, Step

current_nodes: ContextVar["Nodes | None"] = ContextVar("runcontrol_langgraph_nodes", default=None)
current_node: ContextVar["Node | None"] = ContextVar("runcontrol_langgraph_node", default=None)
running_tool: ContextVar[str] = ContextVar("runcontrol_langgraph_tool", default="")


@dataclass(eq=False, slots=True)
class Node:
    ns: str
    parent: "Node | None"
    # The namespace of the node that runs again if this one is cut off. That is an outer node's, if this
    # one's graph keeps no checkpoints in the ledger.
    home: str
    # The namespaces of its subgraphs that keep each step in the session's thread.
    graphs: set[str] = field(default_factory=set)
    # None if it is part of an outer step, or if only its tool calls are steps.
    step: Step | None = None
    # Whether the nodes inside it are steps of their own, and those of them that have not ended.
    divides: bool = False
    inner: set["Node"] = field(default_factory=set)
    # What it returned, after what any inner node returned to it as a `Command`, each with its namespace.
    outputs: list[tuple[str, Any]] = field(default_factory=list)


class Nodes:
    def __init__(self, run: Run, recorder: Recorder, saver: LedgerSaver, speech: Speech) -> None:
        self.position = Position(run, recorder, saver)
        self._saver = saver
        self._run = run
        self._recorder = recorder
        self._speech = speech
        self._scope = run.step().steps.scope
        self._open: dict[str, Node] = {}
        self._lock = threading.RLock()
        self._failure: Exception | None = None

    def starting(self, loop: PregelLoop) -> AbstractContextManager[None]:
        """In the block, a graph or a subgraph that has loaded its checkpoint takes its input, or resumes."""
        given = loop.config["configurable"]
        if loop.checkpointer is not self._saver or given["thread_id"] != self._run.session_id:
            return nullcontext()
        if (node := current_node.get()) and loop.durability != "exit":
            node.graphs.add(given.get(CONFIG_KEY_CHECKPOINT_NS, ""))
        return self._going_on(loop) if self._run.attempts else nullcontext()

    @contextmanager
    def _going_on(self, loop: PregelLoop) -> Iterator[None]:
        try:
            with self.position.going_on(loop):
                yield
        except AgentError as error:
            # The node around a subgraph may catch it.
            self._failure = self._failure or error
            raise

    @contextmanager
    def running(self, task: PregelExecutableTask) -> Iterator[Step | None]:
        """Gives the step that the caller must start, if the node has to wait for a pause."""
        self.check()
        node = self._begin(task)
        token = current_node.set(node)
        # The checks of a reply belong to the model's step, and the input is taken even in a pause.
        follows = task.name == START or task.name.endswith(REVIEWERS)
        try:
            if follows and node.step:
                node.step.enter()
            yield None if follows else node.step
        except BaseException as error:
            if isinstance(error, ParentCommand) and node.parent:
                node.parent.outputs += node.outputs
            self._end(node)
            if self._scope.stopping and not isinstance(error, GraphBubbleUp | Halted):
                raise Halted from error
            raise
        finally:
            current_node.reset(token)

    def _begin(self, task: PregelExecutableTask) -> Node:
        ns, parent = task.config["configurable"][CONFIG_KEY_CHECKPOINT_NS], current_node.get()
        # The path of an `@task` ends so. Its result goes to the checkpoint of the node that called it.
        is_task = task.path[-1] is True
        is_kept = not parent or (
            parent.home == parent.ns and (is_task or ns.rpartition("|")[0] in parent.graphs)
        )
        node = self._open[ns] = Node(ns, parent, parent.home if parent and not is_kept else ns)
        if parent and not (is_kept and parent.divides and not running_tool.get()):
            return node
        node.divides = True
        # Its calls wait by themselves, which lets a steered run show that they did not run.
        if not isinstance(getattr(task.proc, "steps", [None])[0], ToolNode):
            node.step = self._run.step()
        if parent:
            with self._lock:
                parent.inner.add(node)
                if parent.step:
                    parent.step.end()
        return node

    def _end(self, node: Node) -> None:
        """The node around it is a step again, until it ends or comes to its next inner node."""
        with self._lock:
            if self._open.get(node.ns) is node:
                del self._open[node.ns]
            step, node.step = node.step, None
            if (parent := node.parent) and node in parent.inner:
                parent.inner.remove(node)
                if parent.step and not parent.inner:
                    parent.step.enter()
            if step:
                step.end()

    def returned(self, ns: str, output: Any) -> None:
        """What a node says counts only once its writes are recorded, since until then it may run again."""
        if node := self._open.get(ns):
            node.outputs.append((ns, output))
        else:
            self._speech.end_node(ns, output)

    @contextmanager
    def storing(self, task: PregelExecutableTask, cached: Sequence[tuple[str, Any]] | None) -> Iterator[None]:
        """The block records the task's writes. `cached` has them, if they come from the graph's cache."""
        ns = task.config["configurable"][CONFIG_KEY_CHECKPOINT_NS]
        node = self._open.get(ns)
        with self._recorder.lock, self._run.together():
            with self._keeping_failure():
                if cached is not None:
                    self._speech.begin_node(ns, self._speech.author(task.config["metadata"], ""), None)
                    self._speech.end_node(ns, dict(cached))
                for inner_ns, output in node.outputs if node else ():
                    self._speech.end_node(inner_ns, output)
            yield
            if not node or node.home == ns:
                with self._keeping_failure():
                    self._speech.keep_drafts(ns)
        if node:
            self._end(node)

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        """LangGraph stores writes in a future's callback, where an error would only be logged."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def check(self) -> None:
        if self._failure:
            raise self._failure
