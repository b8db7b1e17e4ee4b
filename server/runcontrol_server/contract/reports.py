"""What a running agent tells the control plane. Fields of bytes hold serialised protobuf messages."""

from enum import Enum, auto
from typing import Self

from msgspec import Struct

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.stored.v1 import stored_pb2 as stored

CLIENT_TOOL = "runcontrol:client_tool"
DECLINED = "The user declined this call, so it did not run."
DECLINED_INSIDE = "The user declined a step of this call, so it stopped there. Its earlier steps stand."
NOT_BEGUN = "The run ended before this call began, so it did not run."
CUT_OFF = "This call was cut off before it returned. It may or may not have had its effect."
# The answer to `Admit` while the run is to stop at its next step boundary.
NOT_NOW = b"\0"


class Report(Struct, tag=True, array_like=True, gc=False):
    pass


class Text(Report):
    """Consecutive deltas of one message."""

    message_id: str
    author: str
    reasoning: bool
    pieces: list[str]


class Emit(Report):
    """A MessageEnded, ToolResult or Custom event."""

    event: bytes


class SetState(Report):
    """JSON text by key; None removes the key."""

    values: dict[str, str | None]


class SetSecret(Report):
    name: str
    value: str


class SetArtifact(Report):
    """An Artifact; None deletes it."""

    name: str
    artifact: bytes | None


class Spent(Report):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    model: str
    # False for a model call that reported no usage.
    known: bool = True


class DeferredWrite(Report):
    """An Effect that is no tool call of the conversation."""

    effect: bytes


class Shielded(Report):
    active: bool


class AtBoundary(Report):
    """The run was told to pause. No step is under way now, and another waits to begin."""


class BoundToWorker(Report):
    """A step has deferred an action, which would be lost if the run went on in another process."""


class LeftBehind(Report):
    """These calls were inside steps that no attempt will take again, so no later call stands for one."""

    call_ids: list[str]


class Stay(Report):
    """The run needs one of its secrets, which no other server has."""


class Done(Struct, array_like=True, gc=False):
    """The run's code has ended. `outcome` is a Run with its failure, interrupts and output."""

    outcome: bytes = b""
    contexts: list[bytes] = []
    # A StopMethod, once the run was told to stop.
    method: int = 0
    # Something that lasts in the worker has the session's folder as its own, so no other session may use it.
    ties_worker: bool = False
    # It has left a file of that folder open, so the worker is to end if the run is rewound.
    left_a_file_open: bool = False


def lost(code: str, message: str, method: int = 0) -> Done:
    """How a run ends whose agent could not say so itself."""
    return Done(pb.Run(failure=pb.Failure(code=code, message=message)).SerializeToString(), method=method)


class Question(Report):
    """A report that gets an answer once all that came before it is durable. None is a refusal."""

    id: int


class Admit(Question):
    """May this ToolCall start?"""

    call: bytes
    # It is part of a step that is under way, and so may start while the run is pausing.
    nested: bool


class AddUndo(Question):
    """Stores an UndoAction. The answer is empty, or the limit that it passes."""

    action: bytes


class SetFiles(Question):
    """Stores a FilesReport."""

    report: bytes


class Seal(Question):
    """May the run count as completed, whatever stop comes from now on?"""


class Chore(Struct, array_like=True, gc=False):
    """A call of the function with this "module:name"."""

    function: str
    args_json: str


class FolderJob(Enum):
    # Puts the folder right, runs the agent in it and takes its files.
    RUN = auto()
    # Makes it the current folder, having brought it up to date if another disk has had the session.
    UNDO = auto()
    # Takes the files of an attempt that has just stopped.
    TAKE = auto()
    # The same for one that was lost with its server, at a time that only the folder can tell.
    TAKE_LATE = auto()
    REWIND = auto()
    # Tells what REWIND would do.
    PREVIEW = auto()


class FolderRules(Struct, array_like=True, gc=False):
    """What the operator has chosen for all workspaces."""

    template: str
    ignore: list[str]
    most_files: int
    most_bytes: int
    # A digest of where the ledger is.
    ledger: str = ""


class FolderOrder(Struct, array_like=True, gc=False):
    job: FolderJob
    home: str
    rules: FolderRules
    # The session's Workspace, and the active run's RunFiles.
    workspace: bytes
    files: bytes


class Start(Struct, tag=True, array_like=True, gc=False):
    """All that a worker needs to begin a run."""

    session_key: int
    record: bytes
    accepted: bytes
    state: dict[str, str]
    artifacts: dict[str, bytes]
    # The results that closed earlier calls as the run began: Messages.
    opening: list[bytes]
    # For a resume: each Interrupt, the agent's note on it, and its ResumeEntry with any secret.
    answers: list[tuple[bytes, bytes, bytes]]
    secrets: dict[str, str]
    tenant: str
    # The worker's name for the run.
    ticket: int = 0
    # If set, the worker does this for the run, and does not call the agent.
    chore: Chore | None = None
    # With workspaces: what is to be done with the session's folder first. Only RUN calls the agent.
    folder: FolderOrder | None = None
    # If set, the worker puts this to the agent's `inquire`, and gives the answer as `Done.contexts`.
    inquiry: bytes = b""

    @classmethod
    def of_chore(cls, session_key: int, tenant: str, session_id: str, run_id: str = "") -> Self:
        """It still needs its `chore` or its `folder`."""
        named = stored.RunRecord(run=pb.Run(session_id=session_id, run_id=run_id))
        return cls(session_key, named.SerializeToString(), b"", {}, {}, [], [], {}, tenant)
