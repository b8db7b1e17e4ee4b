"""The earlier messages that `create_session` takes."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from runcontrol.inputs import read_file, to_json
from runcontrol.v1 import ledger_pb2 as ledger

_ROLES = ("user", "assistant", "tool", "reasoning")


def user_message(text: str = "", files: Iterable[ledger.File | os.PathLike[str]] = ()) -> ledger.Message:
    """An earlier message of the user's. Each begins a turn."""
    blobs = [
        ledger.Blob(name=file.name, media_type=file.media_type, data=file.data)
        for file in map(read_file, files)
    ]
    return ledger.Message(role=ledger.ROLE_USER, text=text, files=blobs)


def assistant_message(
    text: str = "", calls: Iterable[tuple[str, str, Mapping[str, Any]]] = ()
) -> ledger.Message:
    """An earlier reply. Each call is its id, the tool's name and the arguments."""
    made = [
        ledger.ToolCall(tool_call_id=call_id, name=name, args_json=to_json(dict(args)))
        for call_id, name, args in calls
    ]
    return ledger.Message(role=ledger.ROLE_ASSISTANT, text=text, tool_calls=made)


def tool_message(call_id: str, value: object, *, failed: bool = False) -> ledger.Message:
    """The result of an earlier call, as a JSON value."""
    outcome = ledger.TOOL_OUTCOME_FAILED if failed else ledger.TOOL_OUTCOME_SUCCEEDED
    result = ledger.ToolResult(tool_call_id=call_id, outcome=outcome, result_json=to_json(value))
    return ledger.Message(role=ledger.ROLE_TOOL, tool_result=result)


def message_of(index: int, given: ledger.Message | Mapping[str, Any]) -> ledger.Message:
    """A mapping is a Message in JSON. It may also have a role such as "user", and `content` for `text`."""
    if isinstance(given, ledger.Message):
        return given
    # Few programs need it, and it is slow to import.
    from google.protobuf import json_format

    if not isinstance(given, Mapping):
        raise ValueError(f"messages[{index}] must be a Message or a mapping, not {type(given).__name__}")
    fields = dict(given)
    role = str(fields.get("role")).lower().removeprefix("role_")
    if role not in _ROLES:
        raise ValueError(
            f"messages[{index}].role must be one of {', '.join(_ROLES)}, not {fields.get('role')!r}. "
            "A system message belongs in the agent's instructions"
        )
    fields["role"] = f"ROLE_{role.upper()}"
    if "content" in fields and "text" not in fields:
        fields["text"] = fields.pop("content")
    try:
        return json_format.ParseDict(fields, ledger.Message())
    except json_format.ParseError as error:
        problem = str(error).partition("\n")[0]
        raise ValueError(f"messages[{index}] is not a Message: {problem}") from None
