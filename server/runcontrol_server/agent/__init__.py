"""The public agent API. An agent is a function of a `Run`; adapters are built on this and nothing else."""

from runcontrol_server.agent.copies import Copies, clone
from runcontrol_server.agent.document import Document
from runcontrol_server.agent.importing import import_source
from runcontrol_server.agent.interrupts import NO_EDITS, approval_schema
from runcontrol_server.agent.live import Exchange, Live, live_function_of, with_live
from runcontrol_server.agent.marks import (
    Safety,
    is_replayable,
    read_only,
    replayable,
    safe_to_repeat,
    safety_of,
)
from runcontrol_server.agent.memory.items import MemoryItem, MemoryWrite, Seeds
from runcontrol_server.agent.memory.store import Memory
from runcontrol_server.agent.provider_errors import ProviderError
from runcontrol_server.agent.run import Agent, Run, current_run
from runcontrol_server.agent.scope import RunStopped, shared
from runcontrol_server.agent.steps import Step
from runcontrol_server.agent.tools import ToolUse
from runcontrol_server.agent.values import (
    AgentError,
    Answer,
    Artifact,
    Blob,
    ClientTool,
    Failure,
    File,
    Input,
    LimitExceeded,
    Message,
    Outcome,
    PastRun,
    ToolCall,
    ToolFailed,
    ToolResult,
)
from runcontrol_server.contract.adk_ids import adk_id
from runcontrol_server.contract.jsontext import describe as json_text
from runcontrol_server.contract.live import Frame
from runcontrol_server.contract.reports import DECLINED, NOT_BEGUN
from runcontrol_server.contract.unicode import encodable
from runcontrol_server.stored.v1.stored_pb2 import FinishedRun

__all__ = [
    "DECLINED",
    "NOT_BEGUN",
    "NO_EDITS",
    "Agent",
    "AgentError",
    "Answer",
    "Artifact",
    "Blob",
    "ClientTool",
    "Copies",
    "Document",
    "Exchange",
    "Failure",
    "File",
    "FinishedRun",
    "Frame",
    "Input",
    "LimitExceeded",
    "Live",
    "Memory",
    "MemoryItem",
    "MemoryWrite",
    "Message",
    "Outcome",
    "PastRun",
    "ProviderError",
    "Run",
    "RunStopped",
    "Safety",
    "Seeds",
    "Step",
    "ToolCall",
    "ToolFailed",
    "ToolResult",
    "ToolUse",
    "adk_id",
    "approval_schema",
    "clone",
    "current_run",
    "encodable",
    "import_source",
    "is_replayable",
    "json_text",
    "live_function_of",
    "read_only",
    "replayable",
    "safe_to_repeat",
    "safety_of",
    "shared",
    "with_live",
]
