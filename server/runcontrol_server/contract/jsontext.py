"""JSON text, kept exactly as it was written."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import msgspec

from runcontrol_server.contract import limits
from runcontrol_server.contract.unicode import encodable

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def _plain(value: object) -> object:
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return value.real
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")


def _printable(value: object) -> object:
    try:
        return _plain(value)
    except (TypeError, ValueError):
        return str(value)


_exact = msgspec.json.Encoder(enc_hook=_plain)
_lenient = msgspec.json.Encoder(enc_hook=_printable)
_members = msgspec.json.Decoder(dict[str, msgspec.Raw])


def dumps(value: object) -> str:
    """Raises TypeError for a value that JSON cannot hold."""
    return _exact.encode(value).decode()


def describe(value: object) -> str:
    """Like `dumps`, for values that are only shown: what JSON cannot hold becomes its `str`."""
    try:
        try:
            return _lenient.encode(value).decode()
        except UnicodeEncodeError:
            return _lenient.encode(encodable(value)).decode()
    except (TypeError, ValueError, RecursionError):
        return dumps(ascii(value))


def loads(text: str) -> Any:
    """The empty text, which is how protobuf leaves a field out, gives None."""
    return msgspec.json.decode(text) if text else None


def _cause(error: msgspec.DecodeError, data: bytes) -> str:
    """Looking for the other half of a surrogate pair, the decoder can run past the end of a whole text."""
    if "truncated" in str(error):
        try:
            msgspec.json.decode(data + b" " * len(r"\udc00"))
        except msgspec.DecodeError as padded:
            error = padded if "surrogate" in str(padded) else error
    return str(error)


def parse(text: str | bytes) -> Any:
    """`loads` for a caller's text. Raises ValueError with the cause."""
    data = text.encode() if isinstance(text, str) else text
    if data.count(b"[") + data.count(b"{") > limits.JSON_DEPTH:
        steps = memoryview(_STRING.sub(b"", data).translate(_STEPS, _NOT_BRACKETS)).cast("b")
        if max(accumulate(steps), default=0) > limits.JSON_DEPTH:
            raise ValueError(f"it is nested more than {limits.JSON_DEPTH} deep")
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        raise ValueError(_cause(error, data)) from None


def split(text: str) -> dict[str, str]:
    """The text of each member of a JSON object."""
    return {key: bytes(raw).decode() for key, raw in _members.decode(text).items()} if text else {}


def join(members: Mapping[str, str]) -> str:
    return dumps({key: msgspec.Raw(text) for key, text in members.items()})


def member_size(key: str, text: str) -> int:
    """The bytes that one member adds to `join`."""
    return len(_exact.encode(key)) + len(text.encode()) + 2
