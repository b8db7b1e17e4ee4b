"""Turns Python values into requests."""

import json
import math
import mimetypes
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from google.protobuf.duration_pb2 import Duration

from runcontrol.signals import AbortSignal
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

MAX_REQUEST_BYTES = 32 * 2**20
# In seconds. gRPC takes a deadline that is much further off for one that has passed.
LONGEST_WAIT = 1e9
_LONGEST_GRACE = 3600


class RunOptions(TypedDict, total=False):
    """The keywords of a call that starts a run. Most are the fields of StartRunRequest and its parts.

    Times are in seconds, and None is the same as leaving a keyword out.
    """

    session_id: str | None
    run_id: str | None
    agent: str | None
    user_id: str | None
    labels: Mapping[str, str] | None

    files: Iterable[ledger.File | os.PathLike[str]] | None
    data: Any
    state: Mapping[str, Any] | None
    settings: Mapping[str, Any] | None
    resume: Iterable[ledger.ResumeEntry] | None
    proceed: bool | None
    tools: Iterable[ledger.ClientTool] | None
    message_id: str | None

    streaming: Literal["tokens", "messages"] | None
    on_busy: Literal["reject", "enqueue", "cancel", "rewind", "steer"] | None
    on_crash: Literal["continue", "fail"] | None
    replace_run_id: str | None
    keep_effects: bool | None
    expected_head_run_id: str | None
    after_sequence: int | None

    timeout: float | None
    max_tokens: int | None
    max_tool_calls: int | None
    max_cost_usd: float | None

    on_disconnect: Literal["cancel", "rewind", "continue"] | None
    disconnect_grace: float | None
    reconnect: float | None
    signal: AbortSignal | None
    metadata: Mapping[str, str] | None


def new_id() -> str:
    return os.urandom(12).hex()


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def duration(name: str, seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    if not 0 <= seconds <= LONGEST_WAIT:
        raise ValueError(f"{name} must be from 0 to 1e9 seconds, not {seconds}")
    result = Duration()
    result.FromTimedelta(timedelta(microseconds=math.ceil(seconds * 1e6)))
    return result


def enum_name(name: str, choice: str | None, names: list[str], prefix: str) -> Any:
    """The protobuf name for a lower-case choice."""
    choices = [member.removeprefix(prefix).lower() for member in names[1:]]
    if choice and choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {choice!r}")
    return prefix + choice.upper() if choice else None


def start_request(text: str, options: RunOptions, reconnect: float) -> api.StartRunRequest:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    get = cast(Mapping[str, Any], options).get
    for name in ("run_id", "replace_run_id", "resume", "proceed"):
        if get(name) and not get("session_id"):
            raise ValueError(f"{name} needs session_id")
    for name in ("timeout", "max_tokens", "max_tool_calls", "max_cost_usd"):
        if get(name) == 0:  # On the wire, zero would mean the server's default.
            raise ValueError(f"{name} must be more than 0")

    data, state, settings, grace = get("data"), get("state"), get("settings"), get("disconnect_grace")
    if grace is None and reconnect:
        grace = min(reconnect, _LONGEST_GRACE)
    content = ledger.Input(
        text=text,
        files=[read_file(file) for file in get("files") or ()],
        resume=get("resume"),
        proceed=bool(get("proceed")),
        tools=get("tools"),
        data_json="" if data is None else to_json(data),
        state_json="" if state is None else to_json(dict(state)),
        settings_json="" if settings is None else to_json(dict(settings)),
        message_id=get("message_id") or "",
    )
    request = api.StartRunRequest(
        session_id=get("session_id") or new_id(),
        run_id=get("run_id") or new_id(),
        agent=get("agent") or "",
        user_id=get("user_id") or "",
        labels=get("labels"),
        # With no input at all, `replace_run_id` regenerates.
        input=content if content.ListFields() or not get("replace_run_id") else None,
        streaming=enum_name("streaming", get("streaming"), api.Streaming.keys(), "STREAMING_"),
        on_busy=enum_name("on_busy", get("on_busy"), api.OnBusy.keys(), "ON_BUSY_"),
        on_crash=enum_name("on_crash", get("on_crash"), api.OnCrash.keys(), "ON_CRASH_"),
        on_disconnect=enum_name(
            "on_disconnect", get("on_disconnect"), api.OnDisconnect.keys(), "ON_DISCONNECT_"
        ),
        disconnect_grace=duration("disconnect_grace", grace),
        replace_run_id=get("replace_run_id") or "",
        keep_effects=bool(get("keep_effects")),
        expected_head_run_id=get("expected_head_run_id"),
        after_sequence=get("after_sequence") or 0,
        limits=api.Limits(
            timeout=duration("timeout", get("timeout")),
            max_tokens=get("max_tokens") or 0,
            max_tool_calls=get("max_tool_calls") or 0,
            max_cost_usd=get("max_cost_usd") or 0,
        ),
    )
    check_size(request)
    return request


def check_size(request: api.StartRunRequest | api.CreateSessionRequest) -> None:
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise ValueError(f"the request has {size} bytes, and the limit is 32 MiB")


def read_file(file: ledger.File | os.PathLike[str]) -> ledger.File:
    if isinstance(file, ledger.File):
        return file
    path = Path(file)
    with path.open("rb") as stream:
        data = stream.read(MAX_REQUEST_BYTES + 1)
    if len(data) > MAX_REQUEST_BYTES:
        raise ValueError(f"{path} is larger than the limit of 32 MiB")
    media_type, compression = mimetypes.guess_type(path.name)
    if compression or not media_type:
        media_type = "application/octet-stream"
    return ledger.File(name=path.name, media_type=media_type, data=data)


def client_tool(name: str, description: str, parameters: Mapping[str, Any]) -> ledger.ClientTool:
    """A tool that the caller runs itself. `parameters` is the JSON Schema of its arguments."""
    return ledger.ClientTool(name=name, description=description, parameters_json=to_json(dict(parameters)))


def answer(interrupt: ledger.Interrupt | str, payload: object) -> ledger.ResumeEntry:
    """Answers an interrupt, given as itself or as its id, with a JSON value."""
    entry = decline(interrupt)
    entry.status, entry.payload_json = ledger.RESUME_STATUS_RESOLVED, to_json(payload)
    return entry


def approve(
    interrupt: ledger.Interrupt | str, edited_args: Mapping[str, Any] | None = None
) -> ledger.ResumeEntry:
    """Lets a tool call run, with `edited_args` in place of its arguments if given."""
    edit = {} if edited_args is None else {"editedArgs": dict(edited_args)}
    return answer(interrupt, {"approved": True, **edit})


def deny(interrupt: ledger.Interrupt | str, reason: str = "") -> ledger.ResumeEntry:
    """Refuses a tool call. The agent is told, with the `reason` if one is given, and goes on."""
    why = {"reason": reason} if reason else {}
    return answer(interrupt, {"approved": False, **why})


def decline(interrupt: ledger.Interrupt | str) -> ledger.ResumeEntry:
    """Gives no answer. If every interrupt is declined, the agent is not called."""
    interrupt_id = interrupt if isinstance(interrupt, str) else interrupt.id
    return ledger.ResumeEntry(interrupt_id=interrupt_id, status=ledger.RESUME_STATUS_CANCELLED)
