"""A workflow's latest checkpoint, kept in the run's document."""

from dataclasses import replace

from agent_framework import AgentExecutor, Workflow, WorkflowCheckpoint, WorkflowExecutor

from runcontrol_server.adapters.agent_framework.attributes import ATTRIBUTES
from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.adapters.agent_framework.pickles import Pickles
from runcontrol_server.adapters.agent_framework.progress import enclosing
from runcontrol_server.adapters.agent_framework.state import PublicState
from runcontrol_server.agent import AgentError

_EXECUTORS = "_executor_state"
_EDGES = "_edge_state"
_INNER = "sub_workflow_checkpoint"


def _encoded(checkpoint: WorkflowCheckpoint) -> Json:
    state = dict(checkpoint.state)
    state[_EXECUTORS] = {
        name: {**saved, _INNER: _encoded(saved[_INNER])} if _INNER in saved else saved
        for name, saved in state.get(_EXECUTORS, {}).items()
    }
    return {
        "graph": checkpoint.graph_signature_hash,
        "state": state,
        "requests": checkpoint.pending_request_info_events,
        "iteration": checkpoint.iteration_count,
    }


def _decoded(stored: Json, workflow: Workflow, resuming: bool) -> WorkflowCheckpoint:
    """For a new turn, nothing stays of an earlier turn but its state, even if the graph has changed."""
    if resuming and stored["graph"] != workflow.graph_signature_hash:
        raise AgentError("The workflow's graph has changed since its turn began, so that cannot go on")
    state = stored.get("state", {})
    executors = {
        name: saved for name, saved in state.get(_EXECUTORS, {}).items() if name in workflow.executors
    }
    for name, saved in list(executors.items()):
        executor = workflow.executors[name]
        if isinstance(executor, WorkflowExecutor) and _INNER in saved:
            saved[_INNER] = _decoded(saved[_INNER], executor.workflow, resuming)
        elif isinstance(executor, AgentExecutor) and saved.get("pending_agent_requests") and not resuming:
            saved.update(
                cache=[], pending_agent_requests={}, pending_responses_to_agent=[], pending_request_order=[]
            )
        elif not resuming and (ATTRIBUTES in saved or type(executor).__name__ == "MagenticOrchestrator"):
            # Attributes last for a turn, and that orchestrator takes one task in its life.
            del executors[name]
    checkpoint = WorkflowCheckpoint(
        workflow.name, workflow.graph_signature_hash, state={**state, _EXECUTORS: executors}
    )
    if resuming:
        checkpoint.pending_request_info_events = stored["requests"]
        checkpoint.iteration_count = stored["iteration"]
    else:
        checkpoint.state.pop(_EDGES, None)
    return checkpoint


class Checkpoints:
    """A `CheckpointStorage`. Earlier checkpoints are reached by rewinding the session."""

    def __init__(self, hosting: Hosting, workflow: Workflow, pickles: Pickles) -> None:
        self._hosting = hosting
        self._pickles = pickles
        self._loaded: set[str] = set()
        self._public = PublicState(hosting.run)
        self._work = enclosing.get()
        # They are None until one of the task's supersteps has been stored.
        in_flight = hosting.progress.value.get("in_flight") if hosting.is_continued else None
        self.is_midway = in_flight is not None
        stored = pickles.decode(hosting.document.value.get("checkpoint", {}), self._loaded)
        self.latest = _decoded(stored, workflow, resuming=self.is_midway or bool(hosting.run.answers))
        self.latest.messages = pickles.decode(in_flight or {}, self._loaded)
        self.latest.state.update(self._public.values())
        # A checkpoint from before the first superstep has nothing that the run's input does not give again.
        self.stores = False
        # The framework only logs an error in saving.
        self._error: Exception | None = None

    async def save(self, checkpoint: WorkflowCheckpoint) -> str:
        try:
            if self.stores:
                self._store(checkpoint)
        except Exception as error:
            self._error = error
            raise
        self.latest = checkpoint
        return checkpoint.checkpoint_id

    def _store(self, checkpoint: WorkflowCheckpoint) -> None:
        hosting = self._hosting
        in_flight = self._pickles.try_encode(checkpoint.messages)
        if in_flight is None:
            hosting.defer_pauses()
            return
        private = replace(checkpoint, state=self._public.private(checkpoint.state))
        encoded = self._pickles.encode(_encoded(private), self._loaded)
        with hosting.document.together():
            self._public.store(checkpoint.state)
            hosting.document.update(checkpoint=encoded)
            hosting.progress.update(in_flight=in_flight)
            self._work.clear()
        hosting.allow_pauses()

    def check(self, iteration: int | None) -> None:
        if self.latest.iteration_count != iteration:
            if isinstance(self._error, AgentError):
                raise self._error
            raise AgentError("The workflow's state could not be checkpointed. The server's log has the cause")

    async def load(self, checkpoint_id: str) -> WorkflowCheckpoint:
        return self.latest

    async def get_latest(self, *, workflow_name: str) -> WorkflowCheckpoint:
        return self.latest

    async def list_checkpoints(self, *, workflow_name: str) -> list[WorkflowCheckpoint]:
        return [self.latest]

    async def list_checkpoint_ids(self, *, workflow_name: str) -> list[str]:
        return [self.latest.checkpoint_id]

    async def delete(self, checkpoint_id: str) -> bool:
        return False
