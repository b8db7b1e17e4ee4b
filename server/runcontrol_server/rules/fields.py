"""Checks that need only the request. Each refusal names its field."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf.duration_pb2 import Duration

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import invalid

# A framework reads these from the same place as its settings, to find the user, the session or a checkpoint.
_RESERVED_SETTING = re.compile(
    r"(user|session|thread|conversation|run|previous_response)_id|tenant|thread_ts|checkpoint_(id|ns|map)"
    r"|__.*|langgraph_auth.*",
    re.DOTALL,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def size(field: str, text: str, limit: int) -> None:
    if len(text) * 4 > limit and (actual := len(text.encode())) > limit:
        raise invalid(field, f"takes {actual} bytes; the limit is {limit}")


def name(field: str, text: str, limit: int = limits.ID) -> None:
    """An id or a label, which may be empty."""
    if text:
        size(field, text, limit)
        if _CONTROL.search(text):
            raise invalid(field, "has a control character")


def required(field: str, text: str) -> None:
    if not text:
        raise invalid(field, "is required")
    name(field, text)


def choice(field: str, value: int, known: Collection[int]) -> None:
    if value not in known:
        raise invalid(field, f"has the unknown value {value}")


def seconds(field: str, duration: Duration, most: int = limits.GRACE_SECONDS) -> float:
    value = duration.seconds + duration.nanos / 1e9
    if not 0 <= value <= most:
        raise invalid(field, f"must be between 0 and {most} seconds")
    return value


def count(field: str, items: Collection[object], most: int) -> None:
    if len(items) > most:
        raise invalid(field, f"has {len(items)} entries; the limit is {most}")


def json(field: str, text: str) -> Any:
    if not text:
        return None
    size(field, text, limits.EVENT)
    try:
        return jsontext.parse(text)
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None


def state(field: str, text: str) -> None:
    if text:
        value = json(field, text)
        if not isinstance(value, dict):
            raise invalid(field, "must be a JSON object")
        count(field, value, limits.STATE_KEYS)
        if any(len(key.encode()) > limits.STATE_KEY for key in value):
            raise invalid(field, f"has a key of over {limits.STATE_KEY} bytes")


def settings(field: str, text: str, native: bool = False) -> None:
    if text:
        size(field, text, limits.SETTINGS)
        value = json(field, text)
        if not isinstance(value, dict):
            raise invalid(field, "must be a JSON object")
        if not native and (key := next(filter(_RESERVED_SETTING.fullmatch, value), None)):
            raise invalid(field, f"cannot set {key!r}, which only the server sets")


def state_fits(field: str, current: Mapping[str, str], text: str) -> None:
    merged = {**current, **jsontext.split(text)}
    if len(merged) > max(limits.STATE_KEYS, len(current)):
        raise invalid(field, f"would take the session's state past {limits.STATE_KEYS} keys")
    if sum(jsontext.member_size(*member) for member in merged.items()) >= limits.STATE:
        raise invalid(field, f"would take the session's state past {limits.STATE // limits.MIB} MiB")


def artifact(file: pb.File, metadata_json: str) -> None:
    required("filename", file.name)
    name("mimeType", file.media_type, limits.MEDIA_TYPE)
    size("customMetadata", metadata_json, limits.ARTIFACT_METADATA)


def labels(values: Mapping[str, str]) -> None:
    count("labels", values, limits.LABELS)
    for key in values:
        required("labels key", key)
        name(f"labels[{key}]", values[key])


def page_size(value: int) -> int:
    return min(value or limits.DEFAULT_PAGE_SIZE, limits.PAGE_SIZE)


_ON_DISCONNECT = frozenset(api.OnDisconnect.values())
_ON_BUSY = frozenset(api.OnBusy.values())
_ON_CRASH = frozenset(api.OnCrash.values())
_STREAMING = frozenset(api.Streaming.values())


def start(request: api.StartRunRequest, native_json: str = "") -> None:
    """A request in a framework's own API follows that API's rules on what an input may combine.

    It may also leave an interrupt open, with an entry that has no status.
    """
    size("The request without its text, files and state", native_json, limits.NATIVE)
    for field in "session_id", "run_id", "agent", "user_id", "replace_run_id":
        name(field, getattr(request, field))
    if not request.session_id and (request.run_id or request.replace_run_id or request.input.proceed):
        raise invalid("session_id", "is required with run_id, replace_run_id or input.proceed")
    choice("on_disconnect", request.on_disconnect, _ON_DISCONNECT)
    choice("on_busy", request.on_busy, _ON_BUSY)
    choice("on_crash", request.on_crash, _ON_CRASH)
    choice("streaming", request.streaming, _STREAMING)
    seconds("disconnect_grace", request.disconnect_grace)
    if request.HasField("limits"):
        run_limits(request.limits, "limits")
    labels(request.labels)
    if not native_json:
        _combination(request.input, bool(request.replace_run_id))
    _input(request.input, bool(native_json))


def run_limits(given: api.Limits, field: str) -> None:
    timeout = seconds(f"{field}.timeout", given.timeout, limits.TIMEOUT_SECONDS)
    if given.HasField("timeout") and not timeout:
        raise invalid(f"{field}.timeout", "must be more than 0")
    if not 0 <= given.max_cost_usd < math.inf:
        raise invalid(f"{field}.max_cost_usd", "must be a finite number that is not negative")


def regenerates(input: pb.Input) -> bool:
    """With `replace_run_id`, an input that has at most settings stands for that of the replaced run."""
    return all(field.name == "settings_json" for field, _ in input.ListFields())


def _combination(input: pb.Input, replacing: bool) -> None:
    message = bool(input.text.strip() or input.files or input.data_json)
    if input.resume and (message or input.text or replacing):
        raise invalid("input.resume", "cannot come with text, files, data_json or replace_run_id")
    if input.proceed and (message or input.text or input.message_id or input.resume or replacing):
        raise invalid("input.proceed", "cannot come with a message, resume or replace_run_id")
    if not (message or input.resume or input.proceed) and not (replacing and regenerates(input)):
        blank = ", and its text is only white space" if input.text else ""
        raise invalid("input", f"needs text, files, data_json, resume or proceed{blank}")


def _input(input: pb.Input, native: bool) -> None:
    size("input.text", input.text, limits.EVENT)
    name("input.message_id", input.message_id)
    state("input.state_json", input.state_json)
    settings("input.settings_json", input.settings_json, native)
    json("input.data_json", input.data_json)
    count("input.files", input.files, limits.FILES)
    for index, file in enumerate(input.files):
        name(f"input.files[{index}].name", file.name)
        name(f"input.files[{index}].media_type", file.media_type, limits.MEDIA_TYPE)
    if input.ByteSize() - sum(file.ByteSize() for file in input.files) > limits.EVENT + 4 * limits.KIB:
        raise invalid("input", f"is over {limits.EVENT // limits.MIB} MiB without its files")
    count("input.tools", input.tools, limits.CLIENT_TOOLS)
    for index, tool in enumerate(input.tools):
        required(f"input.tools[{index}].name", tool.name)
        json(f"input.tools[{index}].parameters_json", tool.parameters_json)
    for index, entry in enumerate(input.resume):
        required(f"input.resume[{index}].interrupt_id", entry.interrupt_id)
        if not native and entry.status not in (pb.RESUME_STATUS_RESOLVED, pb.RESUME_STATUS_CANCELLED):
            raise invalid(f"input.resume[{index}].status", "must be RESOLVED or CANCELLED")


def cancel(request: api.CancelRequest) -> None:
    required("session_id", request.session_id)
    name("run_id", request.run_id)
    name("request_id", request.request_id)
    size("reason", request.reason, limits.REASON)
    seconds("grace", request.grace)


def rewind(request: api.RewindRequest) -> None:
    required("session_id", request.session_id)
    target = request.WhichOneof("target")
    if target is None:
        raise invalid("target", "is required: set before_run_id, to_run_id or undo_run_id")
    required(target, getattr(request, target))
    if request.undo_run_id and request.keep_effects:
        raise invalid("keep_effects", "cannot come with undo_run_id")
    name("request_id", request.request_id)
    size("reason", request.reason, limits.REASON)
