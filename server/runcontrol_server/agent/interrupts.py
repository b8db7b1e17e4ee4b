"""The interrupts that a run raises, and the answers that the next one gets."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.values import Answer, ToolCall, within
from runcontrol_server.contract import jsontext, limits

# The `parameters` of an approval whose call cannot be edited: no arguments satisfy it.
NO_EDITS: dict[str, Any] = {"not": {}}


def approval_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    # The `$id` keeps references such as "#/$defs/Item" pointing into the parameters.
    arguments = {"$id": "urn:runcontrol:arguments", "type": "object", **(parameters or {})}
    return {
        "type": "object",
        "properties": {
            "approved": {"type": "boolean"},
            "editedArgs": arguments,
            "reason": {"type": "string", "maxLength": limits.REASON},
        },
        "required": ["approved"],
    }


def answer_of(interrupt_data: bytes, context: bytes, entry_data: bytes) -> Answer | None:
    """None for an interrupt that is left open."""
    interrupt = pb.Interrupt.FromString(interrupt_data)
    entry = pb.ResumeEntry.FromString(entry_data)
    if not entry.status:
        return None
    cancelled = entry.status == pb.RESUME_STATUS_CANCELLED
    payload = None if cancelled else jsontext.loads(entry.payload_json)
    call = ToolCall.of(interrupt.tool_call) if interrupt.HasField("tool_call") else None
    edited = interrupt.reason == "tool_call" and isinstance(payload, dict) and "editedArgs" in payload
    if call and edited and payload:
        call = replace(call, args=payload["editedArgs"])
    return Answer(interrupt.reason, cancelled, payload, jsontext.loads(context.decode()), call, edited)


class Raised:
    def __init__(self) -> None:
        self.interrupts: list[pb.Interrupt] = []
        self.contexts: list[bytes] = []
        self._size = 0

    def add(
        self, interrupt: pb.Interrupt, schema: Any, metadata: Any, expires: datetime | None, context: Any
    ) -> None:
        if schema is not None:
            interrupt.response_schema_json = jsontext.dumps(schema)
        if metadata is not None:
            interrupt.metadata_json = jsontext.describe(metadata)
        if expires:
            interrupt.expire_time.FromDatetime(expires.astimezone())
        note = jsontext.dumps(context).encode()
        within(limits.OUTPUT, len(note), "An interrupt's context")
        # The id that the server adds takes room too.
        size = self._size + interrupt.ByteSize() + 64
        within(limits.INTERRUPTS, size, "The run's list of interrupts")
        self._size = size
        self.interrupts.append(interrupt)
        self.contexts.append(note)
