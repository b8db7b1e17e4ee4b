"""An item is searched as JSON. One that JSON would change also keeps its exact value, like a checkpoint."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

import msgspec
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic_core import to_jsonable_python

from runcontrol_server.agent import MemoryItem, encodable

_serde = JsonPlusSerializer()


def as_json(value: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = to_jsonable_python(
        encodable(dict(value)), bytes_mode="base64", inf_nan_mode="null", fallback=str
    )
    return plain


def _pack(value: Mapping[str, Any]) -> bytes:
    """Raises TypeError for a value that cannot be stored."""
    return msgspec.msgpack.encode(_serde.dumps_typed(encodable(dict(value))))


def _unpack(data: bytes) -> dict[str, Any]:
    value: dict[str, Any] = _serde.loads_typed(msgspec.msgpack.decode(data, type=tuple[str, bytes]))
    return value


def dump(value: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Gives the JSON, and the exact value if that differs."""
    plain = as_json(value)
    return plain, b"" if plain == value else _pack(value)


def load(item: MemoryItem) -> dict[str, Any]:
    return _unpack(item.extra) if item.extra else item.value


def to_text(value: Mapping[str, Any]) -> str:
    return b64encode(_pack(value)).decode()


def from_text(text: str) -> dict[str, Any]:
    return _unpack(b64decode(text))


def digest(value: Mapping[str, Any]) -> str:
    """It is the same for the value as it was given and as a store that keeps JSON gives it back."""
    return hashlib.sha256(msgspec.json.encode(as_json(value), order="sorted")).hexdigest()
